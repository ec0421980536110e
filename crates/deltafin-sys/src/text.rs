//! Turning bytes into text. It is UTF-8, unless a byte order mark says that it is UTF-16.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, UTF_8};

use crate::size;

/// Why there is no text. Each message continues a sentence that names the source.
#[derive(Debug, thiserror::Error)]
pub enum TextError {
    /// The system refused.
    #[error("cannot be read ({0})")]
    Io(#[from] io::Error),
    /// It has more bytes than this.
    #[error("is larger than the limit of {}", size::binary(*.0))]
    TooLong(u64),
    /// It is not valid in this encoding.
    #[error("is not valid {0}; it must be UTF-8, or UTF-16 with a byte order mark")]
    Malformed(&'static str),
    /// It has the character U+0000.
    #[error(
        "holds NUL bytes, as binary data and UTF-16 without a byte order mark do; it must be \
         text in UTF-8, or in UTF-16 with the mark"
    )]
    Nul,
}

/// The text in `bytes`, without its byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err(TextError::Nul);
    }
    if is_malformed {
        return Err(TextError::Malformed(encoding.name()));
    }
    Ok(text)
}

/// The text of a regular file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<String, TextError> {
    // Opening a named pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file").into());
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(TextError::TooLong(limit));
    }
    Ok(decode(&bytes)?.into_owned())
}

/// The lines of a file or a pipe. Whatever ended a line, it ends in `\n` here, unless it is the
/// last and had no end.
///
/// A line is returned as soon as it has arrived, since a program may be waiting for the answer to it.
pub struct Lines<R> {
    source: R,
    /// `None` once the source has ended.
    decoder: Option<Decoder>,
    decoded: String,
    /// How much of `decoded` has been returned.
    taken: usize,
    /// Whether bytes that cannot be decoded follow `decoded`.
    is_malformed: bool,
    after_return: bool,
    limit: u64,
}

impl<R: BufRead> Lines<R> {
    /// Lines of at most `limit` bytes each.
    pub fn new(source: R, limit: u64) -> Self {
        Self {
            source,
            decoder: Some(UTF_8.new_decoder()),
            decoded: String::new(),
            taken: 0,
            is_malformed: false,
            after_return: false,
            limit,
        }
    }

    /// The next line, or `None` at the end.
    pub fn read_line(&mut self) -> Result<Option<String>, TextError> {
        let mut line = String::new();
        while !line.ends_with('\n') {
            let rest = &self.decoded[self.taken..];
            if rest.is_empty() {
                if self.decode_more()? {
                    continue;
                }
                break;
            }
            if std::mem::take(&mut self.after_return) && rest.starts_with('\n') {
                self.taken += 1;
                continue;
            }
            let end = rest.find(['\r', '\n', '\0']).unwrap_or(rest.len());
            line += &rest[..end];
            self.taken += end;
            if line.len() as u64 > self.limit {
                return Err(TextError::TooLong(self.limit));
            }
            match rest.as_bytes().get(end) {
                None => {}
                Some(0) => return Err(TextError::Nul),
                Some(&byte) => {
                    line.push('\n');
                    self.taken += 1;
                    self.after_return = byte == b'\r';
                }
            }
        }
        Ok(if line.is_empty() { None } else { Some(line) })
    }

    /// Returns false once the source has ended.
    fn decode_more(&mut self) -> Result<bool, TextError> {
        let Some(decoder) = &mut self.decoder else { return Ok(false) };
        if self.is_malformed {
            return Err(TextError::Malformed(decoder.encoding().name()));
        }
        let bytes = match self.source.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(true),
            result => result?,
        };
        let is_last = bytes.is_empty();
        self.decoded.clear();
        self.taken = 0;
        // UTF-8 is at most half as long again as UTF-16, and a few bytes may be held over.
        self.decoded.reserve(2 * bytes.len() + 16);
        let (result, used) =
            decoder.decode_to_string_without_replacement(bytes, &mut self.decoded, is_last);
        self.source.consume(used);
        self.is_malformed = matches!(result, DecoderResult::Malformed(..));
        if is_last && !self.is_malformed {
            self.decoder = None;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads as from a pipe that delivers a byte at a time.
    fn by_lines(bytes: &[u8]) -> Result<String, TextError> {
        let mut lines = Lines::new(io::BufReader::with_capacity(1, bytes), 20);
        std::iter::from_fn(|| lines.read_line().transpose()).collect()
    }

    #[test]
    fn every_way_of_saving_a_text_reads_as_the_text() {
        let text = "café\n\n🦀 上\nend";
        for end in ["\n", "\r\n", "\r"] {
            let plain = text.replace('\n', end);
            let marked = format!("\u{FEFF}{plain}");
            let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
            let utf8 = [plain.clone().into_bytes(), marked.clone().into_bytes()];
            for bytes in utf8.into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)])
            {
                assert_eq!(decode(&bytes).unwrap(), plain);
                assert_eq!(by_lines(&bytes).unwrap(), text);
            }
        }
    }

    #[test]
    fn anything_else_is_an_error_that_names_the_cause() {
        for (bytes, cause) in [
            (&b"ok\ncaf\xe9"[..], "not valid UTF-8"),
            (b"\xff\xfe\0\0a\0\0\0", "NUL"),
            (b"a\0b\0", "NUL"),
            (b"\xff\xfea\0b", "not valid UTF-16LE"),
        ] {
            assert!(decode(bytes).unwrap_err().to_string().contains(cause), "{bytes:?}");
            assert!(by_lines(bytes).unwrap_err().to_string().contains(cause), "{bytes:?}");
        }
        assert!(matches!(by_lines(&[b'a'; 21]), Err(TextError::TooLong(20))));
    }
}
