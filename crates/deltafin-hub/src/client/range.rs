//! Byte ranges that are checked, and that carry on from where a connection broke.

use std::fmt;
use std::io::Read;
use std::ops::Range;

use ureq::BodyReader;
use url::Url;

use super::retry::{Backoff, Failure};
use super::{describe, network, text};
use crate::file::check_file_name;
use crate::{Error, Hub, Repo, Result};

impl Repo {
    /// Reads `range` of the file `name`, which has `size` bytes, over as many connections as it
    /// takes.
    ///
    /// The position and length of every answer are checked. The content is not, since the hub
    /// publishes hashes of whole files only.
    pub fn range(&self, name: &str, size: u64, range: Range<u64>) -> Result<RangeReader> {
        check_file_name(name)?;
        let what = self.describe(name);
        if range.start > range.end || range.end > size {
            return Err(Error::Invalid(format!("{what} has {size} bytes, and so no {range:?}")));
        }
        Ok(RangeReader {
            hub: self.hub.clone(),
            url: self.address_of(name)?,
            backoff: self.hub.backoff(),
            what,
            file_size: size,
            left: range,
            body: None,
        })
    }

    /// Fills `buffer` from `offset` of a file, as [`range`](Self::range) would.
    pub fn read_at(&self, name: &str, size: u64, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut reader =
            self.range(name, size, offset..offset.saturating_add(buffer.len() as u64))?;
        let mut filled = 0;
        while filled < buffer.len() {
            filled += reader.read(&mut buffer[filled..])?;
        }
        Ok(())
    }
}

/// A range of a remote file being read; see [`Repo::range`].
pub struct RangeReader {
    hub: Hub,
    url: Url,
    backoff: Backoff,
    what: String,
    file_size: u64,
    left: Range<u64>,
    body: Option<BodyReader<'static>>,
}

impl RangeReader {
    /// Reads the next bytes, and returns how many. That is 0 only at the range's end, or for an
    /// empty buffer.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let wanted = (self.left.end - self.left.start).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        loop {
            match self.read_once(&mut buffer[..wanted]) {
                Ok(count) => {
                    self.backoff.progressed();
                    return Ok(count);
                }
                Err(failure) => self.hub.wait(&mut self.backoff, failure)?,
            }
        }
    }

    fn read_once(&mut self, buffer: &mut [u8]) -> std::result::Result<usize, Failure> {
        let mut body = match self.body.take() {
            Some(body) => body,
            None => self.connect()?,
        };
        let reason = match body.read(buffer) {
            Ok(0) => "the connection was cut".into(),
            Err(error) => describe(&error.into()),
            Ok(count) => {
                self.left.start += count as u64;
                if self.left.is_empty() {
                    // Meeting the body's end is what returns the connection to the pool.
                    let _ = body.read(&mut [0]);
                } else {
                    self.body = Some(body);
                }
                return Ok(count);
            }
        };
        Err(Failure::Passing(network(&self.what, &self.url, reason), None))
    }

    fn connect(&self) -> std::result::Result<BodyReader<'static>, Failure> {
        let response = self.hub.get(&self.what, &self.url, Some(&self.left))?;
        let wrong = |reason| Err(Failure::Wrong(Error::Answer { what: self.what.clone(), reason }));
        let Range { start, end } = self.left;
        if response.status() == 206 {
            let expected = format!("bytes {start}-{}/{}", end - 1, self.file_size);
            let found = text(&response, "content-range").unwrap_or_default();
            if found != expected {
                return wrong(format!("it holds {found:?} instead of {expected:?}"));
            }
        } else if self.left != (0..self.file_size) {
            return wrong("the server ignores byte ranges".into());
        }
        // ureq undoes gzip itself and removes this header, so only other encodings are seen here.
        if text(&response, "content-encoding").is_some_and(|encoding| encoding != "identity") {
            return wrong("it is compressed".into());
        }
        match response.body().content_length() {
            Some(length) if length != end - start => {
                wrong(format!("it has {length} bytes instead of {}", end - start))
            }
            _ => Ok(response.into_body().into_reader()),
        }
    }
}

impl fmt::Debug for RangeReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("RangeReader");
        out.field("file", &self.what).field("left", &self.left).finish_non_exhaustive()
    }
}
