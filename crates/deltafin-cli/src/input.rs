//! The user's text files and pipes.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use deltafin_sys::text::{self, TextError};

/// For a line, and for a text that is read whole. It is over ten times what K3's context holds.
const MAX_BYTES: u64 = 64 << 20;

/// The [lines](text::Lines) of a source, with errors that name it.
pub(crate) struct Lines {
    name: String,
    lines: text::Lines<Box<dyn BufRead>>,
    number: u64,
    limit: u64,
}

impl Lines {
    pub(crate) fn stdin() -> Self {
        Self::stdin_within(MAX_BYTES)
    }

    fn stdin_within(limit: u64) -> Self {
        Self::new("standard input".into(), Box::new(io::stdin().lock()), limit)
    }

    /// Opens a file, or standard input for `-`.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::open_within(path, MAX_BYTES)
    }

    /// The same with another limit, which is a whole number of MiB.
    pub(crate) fn open_within(path: &Path, limit: u64) -> Result<Self> {
        if path.as_os_str() == "-" {
            return Ok(Self::stdin_within(limit));
        }
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| unreadable(&name, &error))?;
        Ok(Self::new(name, Box::new(BufReader::new(file)), limit))
    }

    fn new(name: String, source: Box<dyn BufRead>, limit: u64) -> Self {
        Self { name, lines: text::Lines::new(source, limit), number: 0, limit }
    }

    pub(crate) fn read_all(mut self) -> Result<String> {
        let mut text = String::new();
        while let Some(line) = self.next() {
            text += &line?;
            ensure!(
                text.len() as u64 <= self.limit,
                "{} is larger than the limit of {} MiB; use a shorter text",
                self.name,
                self.limit >> 20
            );
        }
        Ok(text)
    }
}

impl Iterator for Lines {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.number += 1;
        let Self { name, lines, number, .. } = self;
        let line = lines.read_line().map_err(|error| match error {
            TextError::Io(error) => unreadable(name, &error),
            TextError::TooLong(_) => anyhow!("line {number} of {name} {error}; use a shorter text"),
            _ => anyhow!("line {number} of {name} {error}"),
        });
        line.transpose()
    }
}

fn unreadable(name: &str, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot read {name}: {error}; check that it is a readable text file")
}
