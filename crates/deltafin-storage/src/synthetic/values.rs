//! The values of the spine's tensors.

use crate::random::Random;

/// The range from which a tensor's values are drawn evenly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    middle: f32,
    pub(super) reach: f32,
    is_f32: bool,
}

impl Spread {
    /// Matrices keep the variance of their input, and norms are ones. `dtype` is `F32` or `BF16`.
    pub fn of(name: &str, dtype: &str, shape: &[usize]) -> Self {
        let inputs = shape.last().map_or(1.0, |&inputs| inputs as f32);
        let (middle, reach) = match name {
            _ if name.ends_with("norm.weight") => (1.0, 0.0),
            _ if name.contains("embed_tokens") => (0.0, 3f32.sqrt()),
            _ if name.contains("correction_bias") => (1e-3, 0.0),
            _ => (0.0, (3.0 / inputs).sqrt()),
        };
        Self { middle, reach, is_f32: dtype == "F32" }
    }

    /// Fills `bytes` with the values that follow from `seed`.
    pub fn fill(&self, seed: u64, bytes: &mut [u8]) {
        let mut random = Random::apart(seed);
        let mut value = || (self.middle + self.reach * random.unit()).to_bits();
        if self.is_f32 {
            for to in bytes.as_chunks_mut().0 {
                *to = value().to_le_bytes();
            }
        } else {
            for to in bytes.as_chunks_mut().0 {
                *to = ((value() >> 16) as u16).to_le_bytes();
            }
        }
    }
}
