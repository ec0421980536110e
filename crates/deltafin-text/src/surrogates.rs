//! JavaScript cuts strings inside an emoji, and then writes the half that is left as an escape.

use std::borrow::Cow;

/// `json` with `\ufffd` in place of each escape of a surrogate that has no partner.
pub fn replace_unpaired(mut json: Cow<'_, str>) -> Cow<'_, str> {
    const ESCAPE: usize = r"\ufffd".len();
    let mut at = 0;
    while let Some(rest) = json.as_bytes().get(at..)
        && let Some(skipped) = rest.iter().position(|&byte| byte == b'\\')
    {
        at += skipped;
        at += match (code_unit(&json, at), code_unit(&json, at + ESCAPE)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => 2 * ESCAPE,
            (Some(0xD800..=0xDFFF), _) => {
                json.to_mut().replace_range(at..at + ESCAPE, r"\ufffd");
                ESCAPE
            }
            // What is escaped may be a backslash.
            _ => 2,
        };
    }
    json
}

/// The value of the `\u` escape at this offset, if there is one.
fn code_unit(json: &str, at: usize) -> Option<u16> {
    u16::from_str_radix(json.get(at..)?.strip_prefix(r"\u")?.get(..4)?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_escapes_without_a_partner_change() {
        for (json, expected) in [
            (r"a\ud83c", r"a\ufffd"),
            (r"\uDF89é\ud83c\udf89", r"\ufffdé\ud83c\udf89"),
            (r"\ud83c\ud83c\udf89\udf89\n", r"\ufffd\ud83c\udf89\ufffd\n"),
            (r"\\ud83c\\\ud83c", r"\\ud83c\\\ufffd"),
            (r"\é\ud8é\u00e9\", r"\é\ud8é\u00e9\"),
        ] {
            assert_eq!(replace_unpaired(json.into()), expected);
        }
    }
}
