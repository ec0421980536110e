//! How long a pass takes, by its rows.
//!
//! Rows share the spine and some of their experts, so each doubling of the rows multiplies the time
//! by between 1 and 2, depending on the model, the cache and the drives. A Kalman filter tracks
//! `log₂(seconds)` as a level, which drifts as the cache warms or the machine gets busy, plus a
//! slope for each doubling. One pass of any length thus teaches something about all lengths.

use std::time::Duration;

/// From 1 row to 256.
const DOUBLINGS: usize = 8;
const STATES: usize = 1 + DOUBLINGS;

/// In K3's real routes, 8 rows read 4.7 times the experts of one (a slope of 0.74) and 64 rows 15
/// times. The spine is shared, which flattens that a little.
const FIRST_SLOPE: f64 = 0.62;
/// Standard deviations, in `log₂`.
const SLOPE_DOUBT: f64 = 0.2;
const PASS_NOISE: f64 = 0.18;
/// The first pass fills buffers and the cache, and is often a third slower. If it had a draft and
/// were believed, rows would look so dear that no later pass had enough of them to correct it.
const FIRST_PASS_NOISE: f64 = 2.0 * PASS_NOISE;
const LEVEL_DRIFT: f64 = 0.05;
const SLOPE_DRIFT: f64 = 0.005;
/// How alike neighbouring slopes are.
const SLOPE_KINSHIP: f64 = 0.7;
/// A length whose cost is in doubt gets this many standard deviations of credit, so it gets tried.
const OPTIMISM: f64 = 0.25;
/// A pass that is further off than this many standard deviations was probably disturbed.
const OUTLIER: f64 = 3.0;

type Vector = [f64; STATES];

/// What passes have cost on one model.
#[derive(Clone, Debug)]
pub struct PassCosts {
    /// The level, then the slopes.
    mean: Vector,
    covariance: [Vector; STATES],
    measured: bool,
}

impl Default for PassCosts {
    fn default() -> Self {
        let mut covariance = [[0.0; STATES]; STATES];
        for (i, row) in covariance.iter_mut().enumerate().skip(1) {
            for (j, entry) in row.iter_mut().enumerate().skip(1) {
                *entry = SLOPE_DOUBT.powi(2) * SLOPE_KINSHIP.powi(i.abs_diff(j) as i32);
            }
        }
        covariance[0][0] = 1e4;
        Self { mean: [FIRST_SLOPE; STATES], covariance, measured: false }
    }
}

impl PassCosts {
    /// Learns from a decoding pass.
    pub fn record(&mut self, rows: usize, took: Duration) {
        for (index, row) in self.covariance.iter_mut().enumerate() {
            row[index] += if index == 0 { LEVEL_DRIFT } else { SLOPE_DRIFT }.powi(2);
        }
        let terms = terms(rows);
        let pull = self.covariance.map(|row| dot(&row, &terms));
        let noise = if self.measured { PASS_NOISE } else { FIRST_PASS_NOISE };
        let variance = dot(&pull, &terms) + noise.powi(2);
        let bound = OUTLIER * variance.sqrt();
        let seen = took.as_secs_f64().max(1e-9).log2();
        let surprise = (seen - dot(&self.mean, &terms)).clamp(-bound, bound);
        for ((mean, row), own) in self.mean.iter_mut().zip(&mut self.covariance).zip(pull) {
            *mean += own / variance * surprise;
            row.iter_mut().zip(pull).for_each(|(entry, other)| *entry -= own * other / variance);
        }
        self.measured = true;
    }

    /// The seconds for one row, once any pass has been recorded.
    pub(crate) fn one_row(&self) -> Option<f64> {
        self.measured.then(|| self.mean[0].exp2())
    }

    /// Whether so few passes have had a second row that its cost is mostly unknown.
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.covariance[1][1].sqrt() > 0.7 * SLOPE_DOUBT
    }

    /// The time for `rows`, in passes of one row.
    pub(crate) fn relative(&self, rows: usize) -> f64 {
        let mut terms = terms(rows);
        terms[0] = 0.0;
        let doubt = dot(&self.covariance.map(|row| dot(&row, &terms)), &terms).max(0.0).sqrt();
        let slopes = self.mean.map(|slope| slope.max(0.02));
        (dot(&slopes, &terms) - OPTIMISM * doubt).max(0.0).exp2()
    }
}

/// How much of the level and of each slope is in the cost of `rows`.
fn terms(rows: usize) -> Vector {
    let doublings = (rows.max(1) as f64).log2();
    std::array::from_fn(|index| (doublings + 1.0 - index as f64).clamp(0.0, 1.0))
}

fn dot(a: &Vector, b: &Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shape_is_learned_while_the_machine_slows_down_and_hiccups() {
        let shapes: [fn(f64) -> f64; 2] = [|rows| rows.powf(0.25), |rows| 0.3 + 0.7 * rows];
        for shape in shapes {
            let mut costs = PassCosts::default();
            for (pass, rows) in [1, 2, 1, 5, 1, 16].into_iter().cycle().take(60).enumerate() {
                let hiccup = if pass == 31 { 100.0 } else { 1.0 };
                let seconds = 0.1 * (1.0 + pass as f64 / 60.0) * shape(rows as f64) * hiccup;
                costs.record(rows, Duration::from_secs_f64(seconds));
            }
            assert!((costs.one_row().unwrap() / 0.2 - 1.0).abs() < 0.12);
            for rows in [2, 4, 8, 16] {
                let error = costs.relative(rows) / shape(rows as f64) - 1.0;
                assert!(error.abs() < 0.15, "{rows} rows are off by {error}");
            }
        }
    }
}
