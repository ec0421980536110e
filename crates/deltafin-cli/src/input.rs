//! Reads the user's text files and pipes, however an editor or a shell has saved them.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    mem,
    path::Path,
};

use anyhow::{Result, anyhow, bail};

/// For a line, and for a text that is read whole. It is over ten times what K3's context holds.
const MAX_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Utf8,
    Utf16Le,
    Utf16Be,
}

/// The lines of UTF-8 or UTF-16 text, without its byte order mark. Whatever ended a line, it ends
/// in `\n` here, unless it is the last and had no end.
pub(crate) struct Lines {
    /// How messages refer to the source.
    name: String,
    source: Box<dyn BufRead>,
    encoding: Encoding,
    number: u64,
    after_return: bool,
}

impl Lines {
    pub(crate) fn stdin() -> Self {
        Self::new("standard input".into(), io::stdin().lock())
    }

    /// Opens a file, or standard input for `-`.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        if path.as_os_str() == "-" {
            return Ok(Self::stdin());
        }
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| unreadable(&name, &error))?;
        Ok(Self::new(name, BufReader::new(file)))
    }

    fn new(name: String, source: impl BufRead + 'static) -> Self {
        let source = Box::new(source);
        Self { name, source, encoding: Encoding::Utf8, number: 0, after_return: false }
    }

    pub(crate) fn read_all(mut self) -> Result<String> {
        let mut text = String::new();
        while let Some(line) = self.read_line()? {
            text += &line;
            if text.len() > MAX_BYTES {
                bail!("{} is larger than the limit of 64 MiB; use a shorter text", self.name);
            }
        }
        Ok(text)
    }

    fn read_line(&mut self) -> Result<Option<String>> {
        self.number += 1;
        let units = self.read_units().map_err(|error| unreadable(&self.name, &error))?;
        let fault = |problem: &str| anyhow!("line {} of {} {problem}", self.number, self.name);
        if units.contains(&0) {
            return Err(fault(
                "holds NUL bytes, as binary data, UTF-32 and unmarked UTF-16 do; save it as UTF-8",
            ));
        }
        if units.len() > MAX_BYTES {
            return Err(fault("is longer than the limit of 64 MiB; use a shorter text"));
        }
        let mut line = if self.encoding == Encoding::Utf8 {
            String::from_utf8(units.into_iter().map(|unit| unit as u8).collect()).map_err(|_| {
                fault("is not UTF-8 (it may be Windows-1252 or Latin-1); save it as UTF-8")
            })?
        } else {
            String::from_utf16(&units).map_err(|_| fault("is broken UTF-16; save it as UTF-8"))?
        };
        if self.number == 1 && line.starts_with('\u{FEFF}') {
            line.remove(0);
        }
        Ok((!line.is_empty()).then_some(line))
    }

    /// Reads no further than the line's end, since a program may be waiting for our answer to it.
    fn read_units(&mut self) -> io::Result<Vec<u16>> {
        if self.number == 1 {
            self.detect_encoding()?;
        }
        let mut units = Vec::new();
        while units.len() <= MAX_BYTES
            && let Some(unit) = self.read_unit()?
        {
            match (unit, mem::replace(&mut self.after_return, unit == 0x0D)) {
                (0x0A, true) => {}
                (0x0A | 0x0D, _) => {
                    units.push(0x0A);
                    break;
                }
                _ => units.push(unit),
            }
        }
        Ok(units)
    }

    fn detect_encoding(&mut self) -> io::Result<()> {
        let mut start = Vec::new();
        self.source.by_ref().take(2).read_to_end(&mut start)?;
        self.encoding = match start[..] {
            [0xFF, 0xFE] | [1..0x80, 0] => Encoding::Utf16Le,
            [0xFE, 0xFF] | [0, 1..0x80] => Encoding::Utf16Be,
            _ => Encoding::Utf8,
        };
        let rest = mem::replace(&mut self.source, Box::new(io::empty()));
        self.source = Box::new(io::Cursor::new(start).chain(rest));
        Ok(())
    }

    fn read_unit(&mut self) -> io::Result<Option<u16>> {
        /// Half a surrogate pair, so that a unit which was cut in two fails to decode.
        const BROKEN: u16 = 0xD800;
        let mut bytes = self.source.by_ref().bytes();
        let Some(first) = bytes.next().transpose()? else { return Ok(None) };
        let join = match self.encoding {
            Encoding::Utf8 => return Ok(Some(first.into())),
            Encoding::Utf16Le => u16::from_le_bytes,
            Encoding::Utf16Be => u16::from_be_bytes,
        };
        Ok(Some(bytes.next().transpose()?.map_or(BROKEN, |second| join([first, second]))))
    }
}

impl Iterator for Lines {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_line().transpose()
    }
}

/// A model's `config.json`, for a glance at it. Opening the model says what is wrong with one.
pub(crate) fn model_config(meta_dir: &Path) -> Option<serde_json::Value> {
    let path = Some(meta_dir.join("config.json")).filter(|path| path.is_file())?;
    serde_json::from_str(&Lines::open(&path).ok()?.read_all().ok()?).ok()
}

fn unreadable(name: &str, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot read {name}: {error}; check that it is a readable text file")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: impl IntoIterator<Item = u8>) -> Result<String> {
        Lines::new("it".into(), io::Cursor::new(Vec::from_iter(bytes))).read_all()
    }

    #[test]
    fn every_way_of_saving_a_text_reads_as_the_text() {
        let text = "café\n\n🦀 上\nend";
        for mark in ["", "\u{FEFF}"] {
            for end in ["\n", "\r\n", "\r"] {
                let saved = format!("{mark}{}", text.replace('\n', end));
                assert_eq!(read(saved.bytes()).unwrap(), text);
                assert_eq!(read(saved.encode_utf16().flat_map(u16::to_le_bytes)).unwrap(), text);
                assert_eq!(read(saved.encode_utf16().flat_map(u16::to_be_bytes)).unwrap(), text);
            }
        }
    }

    #[test]
    fn other_encodings_are_named() {
        for (bytes, name) in [
            (&b"ok\ncaf\xe9"[..], "line 2 of it is not UTF-8"),
            (b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
            (b"\xff\xfea\0b", "broken UTF-16"),
        ] {
            let message = read(bytes.iter().copied()).unwrap_err().to_string();
            assert!(message.contains(name), "{message}");
        }
    }
}
