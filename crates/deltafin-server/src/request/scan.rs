//! One pass over JSON text that builds nothing. It bounds what a parser may then allocate.

use crate::refusal::Refusal;

const MAX_DEPTH: usize = 64;
/// Room for a prompt of ids that fills K3's context twice.
const MAX_VALUES: usize = 1 << 21;

/// The string literals of a text, and each byte that stands outside them.
struct Pieces<'a> {
    text: &'a str,
    at: usize,
}

enum Piece<'a> {
    Literal(&'a str),
    Byte(u8),
}

impl<'a> Iterator for Pieces<'a> {
    type Item = Piece<'a>;

    fn next(&mut self) -> Option<Piece<'a>> {
        let (bytes, start) = (self.text.as_bytes(), self.at);
        let first = *bytes.get(start)?;
        self.at += 1;
        if first != b'"' {
            return Some(Piece::Byte(first));
        }
        loop {
            let found = self.at + memchr::memchr2(b'"', b'\\', bytes.get(self.at..)?)?;
            if bytes[found] == b'"' {
                self.at = found + 1;
                return Some(Piece::Literal(&self.text[start..self.at]));
            }
            self.at = found + 2;
        }
    }
}

/// Refuses text that is nested too deeply or has too many values. Its syntax is left to the parser.
pub(super) fn check_shape(text: &str) -> Result<(), Refusal> {
    let (mut depth, mut values) = (0usize, 0);
    for piece in (Pieces { text, at: 0 }) {
        match piece {
            Piece::Byte(b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            Piece::Byte(b']' | b'}') => depth = depth.saturating_sub(1),
            Piece::Byte(b',') => values += 1,
            _ => continue,
        }
        if depth > MAX_DEPTH {
            return Err(Refusal::invalid(format!(
                "the body has more than {MAX_DEPTH} levels of nesting; flatten it"
            )));
        }
        if values > MAX_VALUES {
            return Err(Refusal::invalid(format!(
                "the body has more than {MAX_VALUES} values; send less"
            )));
        }
    }
    Ok(())
}

/// Every string in some JSON, keys included.
pub(crate) fn strings(text: &str) -> impl Iterator<Item = String> {
    Pieces { text, at: 0 }.filter_map(|piece| match piece {
        Piece::Literal(literal) => serde_json::from_str(literal).ok(),
        Piece::Byte(_) => None,
    })
}
