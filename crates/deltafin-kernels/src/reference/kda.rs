use candle_core::Tensor;
use proptest::prelude::*;

use super::{Draw, assert_same_bits, cases, dot, tensor};
use crate::kda::L2_EPS;
use crate::math::{exp, sigmoid, silu};
use crate::{KdaInput, KdaState, KdaWeights};

struct Case {
    weights: KdaWeights,
    conv: [Vec<f32>; 3],
    qkv: [Vec<Vec<f32>>; 3],
    decay: Vec<Vec<f32>>,
    beta: Vec<Vec<f32>>,
}

impl Case {
    fn convolved(&self, part: usize, row: usize, head: usize) -> Vec<f32> {
        let KdaWeights { dim, taps, .. } = self.weights;
        let channel = |channel: usize| {
            silu((0..taps).fold(0.0, |sum, tap| {
                let input =
                    (row + tap + 1).checked_sub(taps).map_or(0.0, |at| self.qkv[part][at][channel]);
                self.conv[part][channel * taps + tap].mul_add(input, sum)
            }))
        };
        (head * dim..(head + 1) * dim).map(channel).collect()
    }

    fn head(&self, head: usize) -> Vec<Vec<f32>> {
        let (weights, dim) = (&self.weights, self.weights.dim);
        let unit = |x: Vec<f32>, length: f32| {
            let factor = length / (dot(&x, &x) + L2_EPS).sqrt();
            x.iter().map(|x| x * factor).collect::<Vec<_>>()
        };
        let mut columns = vec![vec![0.0f32; dim]; dim];
        let token = |row| {
            let q = unit(self.convolved(0, row, head), 1.0 / (dim as f32).sqrt());
            let (k, v) = (unit(self.convolved(1, row, head), 1.0), self.convolved(2, row, head));
            let column = |(s, v): (&mut Vec<f32>, f32)| {
                let along = |s: &[f32], x: &[f32]| {
                    s.iter().zip(x).fold(0.0, |sum, (s, x)| x.mul_add(*s, sum))
                };
                for (s, channel) in s.iter_mut().zip(head * dim..) {
                    let z = self.decay[row][channel] + weights.dt_bias[channel];
                    *s *= exp(weights.lower_bound * sigmoid(weights.rates[head] * z));
                }
                let delta = sigmoid(self.beta[row][head]) * (v - along(s, &k));
                s.iter_mut().zip(&k).for_each(|(s, k)| *s = k.mul_add(delta, *s));
                along(s, &q)
            };
            columns.iter_mut().zip(v).map(column).collect()
        };
        (0..self.decay.len()).map(token).collect()
    }
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn kda_equals_the_reference_however_the_rows_are_cut(
        seed: u64, heads in 1..4usize, dim in 1..100usize, taps in 1..6usize, rows in 1..9usize, step in 1..9usize,
    ) {
        let (mut draw, channels) = (Draw::new(seed), heads * dim);
        let conv = [(); 3].map(|()| draw.values(channels * taps));
        let weights = KdaWeights::new([&conv[0], &conv[1], &conv[2]], draw.values(channels), &draw.values(heads), -5.0).unwrap();
        let qkv = [(); 3].map(|()| draw.rows(rows, channels));
        let case = Case { weights, conv, qkv, decay: draw.rows(rows, channels), beta: draw.rows(rows, heads) };

        let by_head: Vec<_> = (0..heads).map(|head| case.head(head)).collect();
        let expected: Vec<_> = (0..rows).map(|row| by_head.iter().flat_map(|head| head[row].clone()).collect()).collect();
        let qkv = case.qkv.each_ref().map(|rows| tensor(rows));
        let input = KdaInput { qkv, decay: tensor(&case.decay), beta: tensor(&case.beta) };
        assert_same_bits(&expected, |backend| {
            let (mut state, mut outs) = (KdaState::default(), Vec::new());
            for start in (0..rows).step_by(step) {
                let part = input.map(|all| all.narrow(0, start, step.min(rows - start)))?;
                outs.push(backend.kda(&part, &case.weights, &mut state)?);
            }
            Tensor::cat(&outs, 0)
        });
    }
}
