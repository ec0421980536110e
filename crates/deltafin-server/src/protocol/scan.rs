//! One pass over JSON text that builds nothing. It bounds what a parser may then allocate.

use crate::core::error::ApiError;

const MAX_DEPTH: usize = 64;
/// Room for a prompt of ids that fills K3's context twice.
const MAX_VALUES: usize = 1 << 21;

/// The bytes of a text that stand outside its string literals.
struct Outside<'a>(&'a [u8]);

impl Iterator for Outside<'_> {
    type Item = u8;

    fn next(&mut self) -> Option<u8> {
        let mut is_inside = false;
        loop {
            if is_inside {
                self.0 = &self.0[memchr::memchr2(b'"', b'\\', self.0)?..];
            }
            match *self.0.split_off_first()? {
                b'"' => is_inside = !is_inside,
                _ if is_inside => _ = self.0.split_off_first(),
                byte => return Some(byte),
            }
        }
    }
}

/// Refuses text that is nested too deeply or has too many values. Its syntax is left to the parser.
pub(super) fn check_shape(text: &str) -> Result<(), ApiError> {
    let (mut depth, mut values) = (0usize, 0);
    for byte in Outside(text.as_bytes()) {
        match byte {
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => continue,
        }
        if depth > MAX_DEPTH {
            return Err(ApiError::invalid(format!(
                "the body has more than {MAX_DEPTH} levels of nesting; flatten it"
            )));
        }
        if values > MAX_VALUES {
            return Err(ApiError::invalid(format!(
                "the body has more than {MAX_VALUES} values; send less"
            )));
        }
    }
    Ok(())
}
