//! An image in a prompt, and the digest that tells it from others of its size.

use std::num::NonZero;
use std::ops::Range;

use lru::LruCache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::ScaledImage;
use crate::Result;

/// A conversation sends all its images again with every turn.
const REMEMBERED_FILES: NonZero<usize> = NonZero::new(4096).unwrap();

/// An image in a prompt. The ids at its positions are placeholders, the same for any image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PromptImage {
    start: usize,
    scaled: ScaledImage,
    digest: [u8; 32],
}

impl PromptImage {
    /// Where the tower's rows take the place of embeddings.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.scaled.tokens()
    }

    /// The image.
    pub fn scaled(&self) -> &ScaledImage {
        &self.scaled
    }

    /// A SHA-256 of its canvas, which is all that the tower sees.
    pub fn digest(&self) -> &[u8; 32] {
        &self.digest
    }
}

/// The digests of recent canvases, by those of their files and sizes.
pub(crate) struct Digests {
    known: Mutex<LruCache<[u8; 32], [u8; 32]>>,
    /// Held while a file is decoded, so that many requests take the memory of one image.
    decoding: Mutex<()>,
}

impl Default for Digests {
    fn default() -> Self {
        Self { known: Mutex::new(LruCache::new(REMEMBERED_FILES)), decoding: Mutex::new(()) }
    }
}

impl Digests {
    /// Decodes a file that is new, which also finds any damage. Only the file is kept, since a small
    /// one can stand for a large canvas.
    pub(crate) fn place(&self, start: usize, scaled: ScaledImage) -> Result<PromptImage> {
        let file = digest(scaled.size, scaled.image.bytes());
        let known = self.known.lock().get(&file).copied();
        let digest = match known {
            Some(digest) => digest,
            None => {
                let _alone = self.decoding.lock();
                let canvas = scaled.canvas()?;
                digest(canvas.size, canvas.pixels.as_flattened())
            }
        };
        self.known.lock().put(file, digest);
        Ok(PromptImage { start, scaled, digest })
    }
}

fn digest([width, height]: [usize; 2], bytes: &[u8]) -> [u8; 32] {
    Sha256::new_with_prefix(format!("image {width}x{height}\n"))
        .chain_update(bytes)
        .finalize()
        .into()
}
