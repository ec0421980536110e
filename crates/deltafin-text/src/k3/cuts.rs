//! Moonshot's tokenizer cuts long input before it encodes. The cuts change the ids, so we make the
//! same ones.

const BLOCK_CHARS: usize = 400_000;
const RUN_CHARS: usize = 25_000;

/// Cuts `text` into blocks, and within a block cuts long runs of whitespace or of anything else.
pub(crate) fn cut(text: &str) -> Vec<&str> {
    let mut slices = Vec::new();
    let (mut start, mut run, mut run_is_space) = (0, 0, false);
    for (count, (at, c)) in text.char_indices().enumerate() {
        if is_space(c) != run_is_space {
            (run, run_is_space) = (0, !run_is_space);
        }
        if run == RUN_CHARS || (count > 0 && count % BLOCK_CHARS == 0) {
            slices.push(&text[start..at]);
            (start, run) = (at, 0);
        }
        run += 1;
    }
    slices.push(&text[start..]);
    slices
}

/// Python's `str.isspace`, which adds the four separator controls to Unicode's list.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\u{1C}'..='\u{1F}').contains(&c)
}
