//! Keeps a client's text from spelling a control token on its way through a template.
//!
//! A template renders one string, in which its own `<|end_of_text|>` and a user's look alike. So the
//! user's is broken by a mark after its first character, the rendered string is cut at the spellings
//! that remain, and the marks are taken out again. Other text passes unchanged, and therefore
//! encodes exactly as it does elsewhere.

use crate::vocabulary::Vocabulary;

/// A Unicode noncharacter. Where a client sends one all the same, it travels doubled.
pub(super) const MARK: char = '\u{FDD0}';

pub(super) fn escape(vocabulary: &Vocabulary, text: &str) -> String {
    let text = text.replace(MARK, &format!("{MARK}{MARK}"));
    let after_first_char = |at: usize| text.ceil_char_boundary(at + 1);

    let mut marks = Vec::new();
    let mut from = 0;
    while let Some(at) = vocabulary.find_control(&text[from..]) {
        from = after_first_char(from + at);
        marks.push(from);
    }
    // A spelling that is only begun could be finished by whatever the template puts next.
    let trimmed = text.trim_end();
    for (_, spelling) in vocabulary.controls() {
        let beginnings = spelling.char_indices().skip(1).map(|(end, _)| &spelling[..end]);
        let begun = beginnings.filter(|beginning| trimmed.ends_with(beginning));
        marks.extend(begun.map(|beginning| after_first_char(trimmed.len() - beginning.len())));
    }
    marks.sort_unstable();
    marks.dedup();

    let mut covered = String::with_capacity(text.len() + marks.len() * MARK.len_utf8());
    let mut done = 0;
    for at in marks {
        covered.push_str(&text[done..at]);
        covered.push(MARK);
        done = at;
    }
    covered + &text[done..]
}

pub(super) fn unescape(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        if c != MARK || chars.next_if_eq(&MARK).is_some() {
            plain.push(c);
        }
    }
    plain
}
