//! Scalar functions whose bits are the same on every platform, unlike the system's `expf`.
//!
//! They are free of branches and always inlined, so loops over them vectorise.

pub(crate) const LANES: usize = 16;

/// How a gated MLP joins its two branches.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Activation {
    /// `g·σ(g) · u`
    Silu,
    /// `β₁·tanh(g/β₁)·σ(g) · β₂·tanh(u/β₂)`
    Situ {
        /// β₁
        gate_cap: f32,
        /// β₂
        up_cap: f32,
    },
}

impl Activation {
    /// Replaces each gate value by the joined one.
    #[inline(always)]
    pub(crate) fn join(self, gate: &mut [f32], up: &[f32]) {
        match self {
            Self::Silu => {
                for (g, u) in gate.iter_mut().zip(up) {
                    *g = silu(*g) * u;
                }
            }
            Self::Situ { gate_cap, up_cap } => {
                for (g, u) in gate.iter_mut().zip(up) {
                    let capped = gate_cap * tanh(*g / gate_cap);
                    *g = capped * sigmoid(*g) * (up_cap * tanh(u / up_cap));
                }
            }
        }
    }
}

/// `(2ⁿ, eʳ − 1)` where `x = n·ln 2 + r`, for `x` from −87 to 88.
#[inline(always)]
fn split_exp(x: f32) -> (f32, f32) {
    // Adding 1.5·2²³ rounds to an integer and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = -2.121_944_4e-4;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUND);
    let n = shifted - ROUND;
    let r = n.mul_add(-LN2_LOW, n.mul_add(-LN2_HIGH, x));
    let mut series = 1.0f32 / 5040.0;
    for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5] {
        series = series.mul_add(r, term);
    }
    (f32::from_bits(shifted.to_bits().wrapping_add(127) << 23), series.mul_add(r * r, r))
}

/// `eˣ`: zero below −87, and no larger than e⁸⁸.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    let (power, rest) = split_exp(x.clamp(-87.0, 88.0));
    if x < -87.0 { 0.0 } else { power.mul_add(rest, power) }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// Built on `e²ˣ − 1`, which keeps small values accurate.
#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let (power, rest) = split_exp((2.0 * x.abs()).clamp(0.0, 40.0));
    let grown = power.mul_add(rest, power - 1.0);
    (grown / (grown + 2.0)).copysign(x)
}

/// Adds the upper half of the lanes to the lower until one is left.
#[inline(always)]
pub(crate) fn fold(mut lanes: [f32; LANES]) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

/// Element `i` goes to lane `i mod 16`.
#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0f32; LANES];
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = a[lane].mul_add(b[lane], lanes[lane]);
        }
    }
    for ((sum, a), b) in lanes.iter_mut().zip(a_tail).zip(b_tail) {
        *sum = a.mul_add(*b, *sum);
    }
    fold(lanes)
}

/// `1 / sqrt(mean(x²) + eps)`
#[inline(always)]
pub(crate) fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + eps).sqrt()
}

/// Turns a few scores into their softmax.
pub(crate) fn softmax(scores: &mut [f32]) {
    let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = exp(*score - top));
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_within_a_few_units_in_the_last_place() {
        let wide = (-8600..8700).map(|step| step as f32 * 0.010_003);
        for x in wide.chain((1..30).map(|power| 0.3f32.powi(power))) {
            let exact = f64::from(x);
            let logistic = 1.0 / (1.0 + (-exact).exp());
            for (ours, right) in
                [(exp(x), exact.exp()), (tanh(x), exact.tanh()), (sigmoid(x), logistic)]
            {
                assert!(
                    (f64::from(ours) - right).abs() <= 3e-7 * right.abs(),
                    "{x}: {ours} {right}"
                );
            }
        }
    }

    #[test]
    fn extremes_saturate_and_nan_is_not_hidden() {
        assert_eq!((exp(f32::NEG_INFINITY), exp(0.0)), (0.0, 1.0));
        assert_eq!((tanh(1e30), tanh(-1e30), sigmoid(1e30)), (1.0, -1.0, 1.0));
        assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
    }
}
