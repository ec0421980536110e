//! The lines of a router trace, each a JSON object.

use std::fmt::Display;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use deltafin_sys::text::Lines;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

const MAX_LINE_BYTES: u64 = 16 << 20;

pub struct Trace<'a> {
    path: &'a Path,
    lines: Lines<BufReader<File>>,
    number: u64,
}

impl<'a> Trace<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io("open", path))?;
        Ok(Self { path, lines: Lines::new(BufReader::new(file), MAX_LINE_BYTES), number: 0 })
    }

    /// The next record. A last line that a killed run left unfinished is passed over.
    pub fn read<R: DeserializeOwned>(&mut self) -> Result<Option<R>> {
        loop {
            self.number += 1;
            let line = self.lines.read_line().map_err(|error| self.refuse_line(error))?;
            let Some(line) = line else { return Ok(None) };
            // Traces that were joined may have a byte order mark on any line.
            let text = line.trim_start_matches('\u{feff}').trim();
            let problem = match serde_json::from_str(text) {
                Ok(record) => return Ok(Some(record)),
                Err(error) if error.is_eof() && !line.ends_with('\n') => return Ok(None),
                Err(_) if text.is_empty() => continue,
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
    pub fn misfit(&self) -> Error {
        self.refuse_line("does not fit this model's layers and experts")
    }

    fn refuse_line(&self, problem: impl Display) -> Error {
        self.refuse(format_args!("is not usable: line {} {problem}", self.number))
    }

    pub fn refuse(&self, problem: impl Display) -> Error {
        Error::Invalid(format!(
            "the router trace {} {problem}; record one for this model with `deltafin run --router-trace FILE`",
            self.path.display()
        ))
    }
}
