//! The activation of the vision tower, in its two forms.

use candle_core::{Result, Tensor};

use crate::{Backend, math, op};

/// How `gelu(u) = u·Φ(u)` takes the normal distribution `Φ`. The two differ by up to 5e-4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gelu {
    /// `(1 + tanh(√(2/π)·(u + 0.044715·u³))) / 2`
    Tanh,
    /// `(1 + erf(u/√2)) / 2`
    Erf,
}

impl Backend {
    /// `gelu(u)` for each value of `x`.
    pub fn gelu(&self, x: &Tensor, form: Gelu) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.gelu(x, form);
        }
        op::apply("gelu", x, x.dim(1)?, |x, out| {
            self.each_row(
                out,
                x.width,
                #[inline(always)]
                |row, out| match form {
                    Gelu::Tanh => {
                        for (out, &u) in out.iter_mut().zip(x.row(row)) {
                            *out = u * normal_by_tanh(u);
                        }
                    }
                    Gelu::Erf => {
                        for (out, &u) in out.iter_mut().zip(x.row(row)) {
                            *out = u * normal(u);
                        }
                    }
                },
            );
            Ok(())
        })
    }
}

/// `(1 + tanh(a)) / 2` is `σ(2a)`, which keeps the lower tail accurate.
#[inline(always)]
pub(crate) fn normal_by_tanh(u: f32) -> f32 {
    math::sigmoid(u * (u * u).mul_add(0.071_354_814, 1.595_769_2))
}

/// By Abramowitz and Stegun's formula 7.1.26, whose error in `erf` is below 1.5e-7.
#[inline(always)]
pub(crate) fn normal(u: f32) -> f32 {
    let t = 1.0 / u.abs().mul_add(0.231_641_89, 1.0);
    let mut series = 1.061_405_4_f32;
    for term in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.mul_add(t, term);
    }
    let tail = 0.5 * series * t * math::exp(-0.5 * u * u);
    if u < 0.0 { tail } else { 1.0 - tail }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::{FRAC_2_PI, SQRT_2};

    use super::*;

    #[test]
    fn both_forms_are_within_rounding_of_their_formulas() {
        for u in (-12_000..12_000).map(|step| step as f32 * 0.001_003).chain([-1e30, 1e30]) {
            let exact = f64::from(u);
            let inner = FRAC_2_PI.sqrt() * (exact + 0.044715 * exact.powi(3));
            for (ours, right) in
                [(normal(u), libm::erf(exact / SQRT_2)), (normal_by_tanh(u), inner.tanh())]
            {
                assert!((f64::from(ours) - (1.0 + right) / 2.0).abs() < 4e-7, "{u}: {ours}");
            }
        }
    }
}
