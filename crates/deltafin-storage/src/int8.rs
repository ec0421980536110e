//! Row-int8, the lossy form of the spine.
//!
//! For each row, in `f32`: `s = max|w| / 127`, or 1 for a row of zeros, and
//! `q = clamp(round_half_even(w / s), -127, 127)`. Only then is `s` rounded to `f16`.

use half::f16;

/// The BF16 magnitude from which on a value is infinite or not a number.
const NON_FINITE: u16 = 0x7f80;
/// Adding 1.5 x 2^23 rounds half to even, and leaves the integer in the low bits. Unlike a
/// cast, that compiles to vector instructions on every target.
const ROUNDER: f32 = 12_582_912.0;

/// Quantises whole rows of `cols` BF16 values into `out`, and appends their scales.
///
/// `None` means that a weight or a scale is not finite.
pub(crate) fn quantise(
    bf16: &[u8],
    cols: usize,
    out: &mut [u8],
    scales: &mut Vec<f16>,
) -> Option<()> {
    assert_eq!(bf16.len(), 2 * out.len());
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: this CPU has AVX2.
        return unsafe { rows_avx2(bf16, cols, out, scales) };
    }
    rows(bf16, cols, out, scales)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn rows_avx2(bf16: &[u8], cols: usize, out: &mut [u8], scales: &mut Vec<f16>) -> Option<()> {
    rows(bf16, cols, out, scales)
}

/// Inlined, so that each caller vectorises it for its own instruction set.
#[inline(always)]
fn rows(bf16: &[u8], cols: usize, out: &mut [u8], scales: &mut Vec<f16>) -> Option<()> {
    for (row, out) in bf16.as_chunks::<2>().0.chunks_exact(cols).zip(out.chunks_exact_mut(cols)) {
        // Magnitudes are ordered as their bits are.
        let mut largest = 0;
        for &weight in row {
            largest = largest.max(u16::from_le_bytes(weight) & 0x7fff);
        }
        let scale = if largest == 0 { 1.0 } else { widen(largest.to_le_bytes()) / 127.0 };
        let stored = f16::from_f32(scale);
        if largest >= NON_FINITE || stored.is_infinite() {
            return None;
        }
        for (out, &weight) in out.iter_mut().zip(row) {
            *out = ((widen(weight) / scale).clamp(-127.0, 127.0) + ROUNDER).to_bits() as u8;
        }
        scales.push(stored);
    }
    Some(())
}

/// A little-endian BF16 value as `f32`.
#[inline(always)]
pub fn widen(bf16: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bf16)) << 16)
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn plain(row: &[f32]) -> (Vec<u8>, f16) {
        let largest = row.iter().fold(0f32, |largest, w| largest.max(w.abs()));
        let scale = if largest == 0.0 { 1.0 } else { largest / 127.0 };
        let quantised = |w: &f32| (w / scale).round_ties_even().clamp(-127.0, 127.0) as i8 as u8;
        (row.iter().map(quantised).collect(), f16::from_f32(scale))
    }

    fn fast(row: &[f32]) -> Option<(Vec<u8>, f16)> {
        let bytes: Vec<u8> = row.iter().flat_map(|&w| bf16::from_f32(w).to_le_bytes()).collect();
        let (mut out, mut scales) = (vec![0; row.len()], Vec::new());
        quantise(&bytes, row.len(), &mut out, &mut scales)?;
        Some((out, scales[0]))
    }

    #[test]
    fn ties_round_to_even() {
        let (out, scale) = fast(&[127.0, 0.5, 1.5, 2.5, -0.5, -1.5, -127.0]).unwrap();
        assert_eq!(out, [127, 0, 2, 2, 0, -2, -127].map(|q: i8| q as u8));
        assert_eq!(scale, f16::ONE);
    }

    #[test]
    fn a_row_of_zeros_has_scale_one() {
        assert_eq!(fast(&[0.0, -0.0]), Some((vec![0, 0], f16::ONE)));
    }

    #[test]
    fn weights_without_a_finite_scale_are_refused() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e7] {
            assert_eq!(fast(&[1.0, bad]), None, "{bad}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn the_vector_code_equals_the_definition(
            largest in 0..0x4a00u16,
            weights in prop::collection::vec((0..0x500u16, any::<bool>()), 1..300),
        ) {
            let value = |&(less, negative): &(u16, bool)| {
                bf16::from_bits(largest.saturating_sub(less) | u16::from(negative) << 15).to_f32()
            };
            let row: Vec<f32> = weights.iter().map(value).collect();
            prop_assert_eq!(fast(&row), Some(plain(&row)));
        }
    }
}
