//! Ends a streamed text just before the first of some strings.

use aho_corasick::{AhoCorasick, MatchKind};

use crate::{Error, Result};

/// Filters text as it arrives, holding back whatever may be the start of a stop string.
#[derive(Clone, Debug)]
pub struct StopStrings {
    strings: Vec<String>,
    searcher: AhoCorasick,
    held: String,
    /// Which of the strings has come.
    found: Option<usize>,
}

impl StopStrings {
    /// The most strings.
    pub const MAX_COUNT: usize = 64;
    /// The longest string, in bytes.
    pub const MAX_BYTES: usize = 1024;

    /// Without any string, all text passes at once.
    pub fn new(strings: &[impl AsRef<str>]) -> Result<Self> {
        let is_sound = |string: &str| (1..=Self::MAX_BYTES).contains(&string.len());
        if strings.len() > Self::MAX_COUNT || !strings.iter().all(|s| is_sound(s.as_ref())) {
            return Err(Error::request(format!(
                "a stop string is empty, or there is too much; give at most {} of 1 to {} bytes",
                Self::MAX_COUNT,
                Self::MAX_BYTES
            )));
        }
        let strings: Vec<String> = strings.iter().map(|string| string.as_ref().into()).collect();
        // The string that ends first wins, so the cut does not depend on how the text was split.
        let searcher = AhoCorasick::builder().match_kind(MatchKind::Standard).build(&strings);
        let searcher = searcher.map_err(|error| Error::request(error.to_string()))?;
        Ok(Self { strings, searcher, held: String::new(), found: None })
    }

    /// Takes more text, and returns what is now known to come before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        if self.has_stopped() {
            return String::new();
        }
        let mut text = std::mem::take(&mut self.held) + text;
        if let Some(found) = self.searcher.find(&text) {
            self.found = Some(found.pattern().as_usize());
            text.truncate(found.start());
            return text;
        }
        let may_stop = |&at: &usize| self.strings.iter().any(|stop| stop.starts_with(&text[at..]));
        if let Some(at) = text.char_indices().map(|(at, _)| at).find(may_stop) {
            self.held = text.split_off(at);
        }
        text
    }

    /// Whether a stop string has come.
    pub fn has_stopped(&self) -> bool {
        self.found.is_some()
    }

    /// The stop string that has come.
    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| self.strings[index].as_str())
    }

    /// What was held back in vain, once the text has ended.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_is_cut_at_the_same_place_however_it_arrives() {
        for (text, expected) in
            [("añaab!c", "aña"), ("x世界y", "x"), ("1abcd", "1a"), ("a世a", "a世a")]
        {
            let chars: Vec<_> = text.chars().collect();
            for size in 1..=chars.len() {
                let mut stops = StopStrings::new(&["ab!", "世界", "abcd", "bc"]).unwrap();
                let pieces = chars.chunks(size).map(|piece| stops.push(&String::from_iter(piece)));
                assert_eq!(pieces.collect::<String>() + &stops.finish(), expected);
                assert_eq!(stops.has_stopped(), text != expected);
            }
        }
    }

    #[test]
    fn empty_or_too_many_strings_are_refused() {
        assert!(StopStrings::new(&[""]).is_err() && StopStrings::new(&["a"; 65]).is_err());
    }
}
