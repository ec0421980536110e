//! What the drafter has written, as the target's tokens.

use deltafin_model::Result;
use deltafin_model::text::{Controls, Tokenizer};

use crate::DraftToken;

/// Only bytes that the drafter generated: never its copy of the history, which it may have altered.
#[derive(Default)]
pub(super) struct Continuation {
    bytes: Vec<u8>,
    /// Where each of the drafter's tokens starts, and its probability.
    pieces: Vec<(usize, f32)>,
}

impl Continuation {
    pub(super) fn push(&mut self, bytes: &[u8], probability: f32) {
        self.pieces.push((self.bytes.len(), probability));
        self.bytes.extend(bytes);
    }

    /// The whole characters, encoded on their own since the target's last token cannot change, and
    /// as plain text.
    pub(super) fn drafted(&self, target: &Tokenizer) -> Result<Vec<DraftToken>> {
        let text = self.bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let (mut drafted, mut end) = (Vec::new(), 0);
        let mut pieces = self.pieces.iter().peekable();
        for id in target.encode_with(text, Controls::AsText)? {
            end += target.text_bytes(id).map_or(0, <[u8]>::len);
            // A piece's risk belongs to the first token that depends on it.
            let own = std::iter::from_fn(|| pieces.next_if(|(start, _)| *start < end));
            drafted.push(DraftToken { id, confidence: own.map(|(_, chance)| chance).product() });
        }
        Ok(drafted)
    }

    /// The same for a text that may go on. The last draft token stands for its last word or sign, whose
    /// tokens could still change, and is not to be used.
    pub(super) fn drafted_so_far(&self, target: &Tokenizer) -> Result<Vec<DraftToken>> {
        let mut drafted = self.drafted(target)?;
        let bytes = |proposal: &DraftToken| target.text_bytes(proposal.id).unwrap_or_default();
        while let [.., before, last] = &mut drafted[..]
            && bytes(before).last().is_some_and(u8::is_ascii_alphabetic)
            && bytes(last).first().is_some_and(u8::is_ascii_lowercase)
        {
            before.confidence *= last.confidence;
            drafted.pop();
        }
        Ok(drafted)
    }
}
