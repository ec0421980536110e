//! How large an image may be before it is scaled down.

use std::path::Path;

use serde_json::{Value, json};

use super::canvas::{PATCH, TOKEN_SIDE, tokens};
use super::{Image, ScaledImage, file};
use crate::{Error, Result, files};

const FILE: &str = "preprocessor_config.json";

/// The size to which a model's images are scaled. The default is Kimi K3's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageLimits {
    /// Before padding, which may add some.
    patches: usize,
    side_patches: usize,
    tokens: usize,
}

impl Default for ImageLimits {
    fn default() -> Self {
        Self { patches: 65_536, side_patches: 512, tokens: usize::MAX }
    }
}

impl ImageLimits {
    /// Those of the model in `dir`. Installs that lack the file have the released model's.
    pub(crate) fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        if !path.exists() {
            return Ok(Self::default());
        }
        let config = &files::read_json::<Value>(&path)?["media_proc_cfg"];
        let background = json!({
            "pattern": "chessboard",
            "chessboard_square_size": 8,
            "chessboard_square_on_top_left": true,
            "chessboard_white_value": 255,
            "chessboard_gray_value": 180,
        });
        for (key, only) in [
            ("patch_size", json!(PATCH)),
            ("merge_kernel_size", json!(2)),
            ("image_mean", json!([0.5, 0.5, 0.5])),
            ("image_std", json!([0.5, 0.5, 0.5])),
            ("fixed_output_tokens", Value::Null),
            ("transparent_bg_fill_stage", json!("after_resize")),
            ("transparent_bg_config", background),
        ] {
            if config[key] != only {
                return Err(Error::damaged(&path, format_args!("`{key}` is not {only}")));
            }
        }
        let count = |key: &str, most: u64| match config[key].as_u64() {
            Some(count) if (1..=most).contains(&count) => Ok(count as usize),
            _ => Err(Error::damaged(&path, format_args!("`{key}` is not from 1 to {most}"))),
        };
        Ok(Self {
            patches: count("in_patch_limit", 1 << 18)?,
            side_patches: count("patch_limit_on_one_side", 1 << 11)?,
            ..Self::default()
        })
    }

    /// Also scales an image down until it takes at most this many tokens, or one.
    #[must_use]
    pub fn tokens(self, tokens: usize) -> Self {
        Self { tokens: tokens.clamp(1, self.tokens), ..self }
    }

    /// Checks the header of `image`, and chooses its size.
    pub fn fit(&self, image: &Image) -> Result<ScaledImage> {
        let header = file::header(image)?;
        Ok(ScaledImage { image: image.clone(), header, size: self.scale(header.size) })
    }

    /// The width and height to which an image of this size is scaled.
    pub fn scale(&self, size: [usize; 2]) -> [usize; 2] {
        let usual = scale(size, self.patches, self.side_patches);
        if tokens(usual) <= self.tokens {
            return usual;
        }
        // The model's own rule, with the most patches that keep within the tokens. With one patch the
        // short side takes one token, so that always does.
        let side_patches = self.side_patches.min(self.tokens * (TOKEN_SIDE / PATCH));
        let (mut fits, mut exceeds) = (1, self.patches + 1);
        while exceeds - fits > 1 {
            let middle = fits.midpoint(exceeds);
            if tokens(scale(size, middle, side_patches)) <= self.tokens {
                fits = middle;
            } else {
                exceeds = middle;
            }
        }
        scale(size, fits, side_patches)
    }
}

/// Moonshot's rule. The order of its operations decides the rounding.
fn scale(size: [usize; 2], patches: usize, side_patches: usize) -> [usize; 2] {
    let [across, down] = size.map(|side| (side / PATCH).max(1) as f64);
    let longest = PATCH * side_patches;
    let by_side = size.map(|side| longest as f64 / side as f64);
    let factor = (patches as f64 / (across * down)).sqrt().min(by_side[0]).min(by_side[1]).min(1.0);
    size.map(|side| ((side as f64 * factor) as usize).clamp(1, longest))
}
