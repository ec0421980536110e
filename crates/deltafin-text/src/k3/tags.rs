//! The tag between `<|open|>` or `<|close|>` and `<|sep|>`.

/// An attribute's value as it stands in a tag.
pub(crate) fn escape(value: &str) -> String {
    let mut escaped = String::with_capacity(value.len() + 5 * value.matches(['&', '"']).count());
    for c in value.chars() {
        match c {
            '&' => escaped.push_str("&amp;"),
            '"' => escaped.push_str("&quot;"),
            c => escaped.push(c),
        }
    }
    escaped
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Open,
    Close,
}

pub(super) struct Tag<'a> {
    pub(super) side: Side,
    pub(super) name: &'a str,
    attributes: &'a str,
}

impl<'a> Tag<'a> {
    pub(super) fn new(side: Side, text: &'a str) -> Self {
        let text = text.trim_start();
        let (name, attributes) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        Self { side, name, attributes }
    }

    pub(super) fn attribute(&self, wanted: &str) -> Option<String> {
        let mut rest = self.attributes;
        loop {
            let (before, after) = rest.split_once("=\"")?;
            let (value, after) = after.split_once('"')?;
            if before.split_whitespace().next_back() == Some(wanted) {
                return Some(value.replace("&quot;", "\"").replace("&amp;", "&"));
            }
            rest = after;
        }
    }
}
