//! How K3's format frames an image:
//! `<|media_begin|>image 640x480<|media_content|>`, a `<|media_pad|>` for each token, `<|media_end|>`.

use crate::ScaledImage;
use crate::vocabulary::Vocabulary;

#[derive(Clone, Copy, Debug)]
pub(crate) struct MediaMarkers {
    pub(super) begin: u32,
    pub(super) content: u32,
    pub(super) end: u32,
    pad: u32,
}

impl MediaMarkers {
    pub(super) fn of(vocabulary: &Vocabulary) -> Option<Self> {
        Some(Self {
            begin: vocabulary.control_id("<|media_begin|>")?,
            content: vocabulary.control_id("<|media_content|>")?,
            end: vocabulary.control_id("<|media_end|>")?,
            pad: vocabulary.control_id("<|media_pad|>")?,
        })
    }

    /// Fills the frames in `ids`, one for each image, with pads. Also returns where each one's start.
    pub(crate) fn pad(&self, ids: &[u32], images: &[ScaledImage]) -> (Vec<u32>, Vec<usize>) {
        let (mut padded, mut starts) = (Vec::new(), Vec::new());
        for (index, run) in ids.split_inclusive(|&id| id == self.content).enumerate() {
            padded.extend(run);
            if let Some(image) = images.get(index) {
                starts.push(padded.len());
                padded.resize(padded.len() + image.tokens(), self.pad);
            }
        }
        (padded, starts)
    }
}
