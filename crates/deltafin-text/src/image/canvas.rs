//! An image as the vision tower reads it: scaled, laid over a chessboard, and padded.

use image::GenericImageView;

use super::file::{self, Header};
use super::resample::{self, Pixel};
use crate::{Image, Result};

/// Pixels on the side of a patch.
pub(super) const PATCH: usize = 14;
/// A token stands for two patches by two.
pub(super) const TOKEN_SIDE: usize = 2 * PATCH;
/// Pixels on the side of a square of the chessboard.
const SQUARE: usize = 8;

/// An image whose header is sound, and the size at which the model is to see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScaledImage {
    pub(super) image: Image,
    pub(super) header: Header,
    pub(super) size: [usize; 2],
}

/// Opaque pixels. Each side is a whole number of tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Canvas {
    /// The width and the height.
    pub size: [usize; 2],
    /// Red, green and blue, row by row.
    pub pixels: Vec<[u8; 3]>,
}

impl Canvas {
    /// Pixels on the side of a patch.
    pub const PATCH: usize = PATCH;
}

pub(super) fn tokens([width, height]: [usize; 2]) -> usize {
    width.div_ceil(TOKEN_SIDE) * height.div_ceil(TOKEN_SIDE)
}

impl ScaledImage {
    /// The file.
    pub fn image(&self) -> &Image {
        &self.image
    }

    /// The file's width and height, when upright.
    pub fn original_size(&self) -> [usize; 2] {
        self.header.size
    }

    /// The width and height after scaling.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// The positions that its pixels take in a prompt. About ten more frame them.
    pub fn tokens(&self) -> usize {
        tokens(self.size)
    }

    /// About the most memory that [`canvas`](Self::canvas) takes: the file, the pixels three times, as
    /// a progressive JPEG needs, the scaled ones, and the result.
    pub fn decoding_bytes(&self) -> u64 {
        let scaled = self.size[0] * (self.header.size[1] + self.size[1]) * size_of::<Pixel>();
        let canvas = self.tokens() * TOKEN_SIDE * TOKEN_SIDE * 3;
        3 * self.header.bytes + (self.image.bytes().len() + scaled + canvas) as u64
    }

    /// Decodes the file.
    pub fn canvas(&self) -> Result<Canvas> {
        let decoded = file::pixels(&self.image, self.header)?;
        let pixel = |x: usize, y: usize| decoded.get_pixel(x as u32, y as u32).0;
        if self.size == self.header.size {
            return Ok(paint(self.size, pixel));
        }
        let scaled = resample::shrink(self.header.size, self.size, pixel);
        Ok(paint(self.size, |x, y| scaled[y * self.size[0] + x]))
    }
}

/// The padding, on the right and below, is black.
fn paint([width, height]: [usize; 2], pixel: impl Fn(usize, usize) -> Pixel) -> Canvas {
    let size = [width, height].map(|side| side.next_multiple_of(TOKEN_SIDE));
    let mut pixels = vec![[0; 3]; size[0] * size[1]];
    for (y, row) in pixels.chunks_mut(size[0]).take(height).enumerate() {
        for (x, to) in row[..width].iter_mut().enumerate() {
            let is_white = (x / SQUARE + y / SQUARE).is_multiple_of(2);
            *to = blend(pixel(x, y), if is_white { 255.0 } else { 180.0 });
        }
    }
    Canvas { size, pixels }
}

/// Each step rounds to `f32`, as in Moonshot's code. A fused multiply-add would change some bytes.
fn blend([red, green, blue, alpha]: Pixel, background: f32) -> [u8; 3] {
    if alpha == 255 {
        return [red, green, blue];
    }
    let share = f32::from(alpha) / 255.0;
    [red, green, blue].map(|value| (share * f32::from(value) + (1.0 - share) * background) as u8)
}
