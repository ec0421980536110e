//! The lines of a router trace, each a JSON object.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

const MAX_LINE_BYTES: u64 = 16 << 20;

pub(crate) struct Trace<'a> {
    path: &'a Path,
    reader: BufReader<File>,
    line: Vec<u8>,
    number: u64,
}

impl<'a> Trace<'a> {
    pub(crate) fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io("open", path))?;
        Ok(Self { path, reader: BufReader::new(file), line: Vec::new(), number: 0 })
    }

    /// The next record. A last line that a killed run left unfinished is passed over.
    pub(crate) fn read<R: DeserializeOwned>(&mut self) -> Result<Option<R>> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line);
            let len = read.map_err(Error::io("read", self.path))? as u64;
            let is_whole = self.line.ends_with(b"\n");
            // Traces that were joined may have a byte order mark on any line.
            let text = self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line);
            let text = text.trim_ascii();
            let problem = match serde_json::from_slice(text) {
                _ if len == MAX_LINE_BYTES && !is_whole => "is longer than 16 MiB".into(),
                Ok(record) => return Ok(Some(record)),
                Err(error) if error.is_eof() && !is_whole => return Ok(None),
                Err(_) if text.is_empty() => continue,
                Err(_) if text.contains(&0) => "is UTF-16 or binary, and must be UTF-8".into(),
                Err(_) if text.contains(&b'\r') => "must end in LF or CR LF, not CR alone".into(),
                Err(error) => {
                    let place = format!(" at line 1 column {}", error.column());
                    let cause = error.to_string().replace(&place, "");
                    format!("is not a route ({cause} at column {})", error.column())
                }
            };
            return Err(self.refuse_line(problem));
        }
    }

    /// For a record that is well formed, but has a layer or experts that the model has not.
    pub(crate) fn misfit(&self) -> Error {
        self.refuse_line("does not fit this model's layers and experts")
    }

    fn refuse_line(&self, problem: impl Display) -> Error {
        self.refuse(format_args!("is not usable: line {} {problem}", self.number))
    }

    pub(crate) fn refuse(&self, problem: impl Display) -> Error {
        Error::Invalid(format!(
            "the router trace {} {problem}; record one for this model with `--router-trace`",
            self.path.display()
        ))
    }
}
