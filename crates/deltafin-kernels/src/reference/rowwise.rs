use proptest::prelude::*;

use super::{Draw, assert_same_bits, cases, dot, tensor};
use crate::Gelu;
use crate::gelu::{normal, normal_by_tanh};
use crate::math::{sigmoid, softmax};

const EPS: f32 = 1e-5;

fn inverse_rms(x: &[f32]) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + EPS).sqrt()
}

fn table(rows: usize, width: usize, value: impl Fn(usize, usize) -> f32) -> Vec<Vec<f32>> {
    (0..rows).map(|row| (0..width).map(|col| value(row, col)).collect()).collect()
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn norms_gates_and_rotations_equal_their_references(seed: u64, rows in 1..30usize, heads in 1..4usize, half in 1..50usize) {
        let (mut draw, dim) = (Draw::new(seed), 2 * half);
        let (x, gate, weight) = (draw.rows(rows, heads * dim), draw.rows(rows, heads * dim), draw.values(dim));

        let expected = table(rows, heads * dim, |row, col| {
            weight[col % dim] * (x[row][col] * inverse_rms(&x[row][col / dim * dim..][..dim]))
        });
        assert_same_bits(&expected, |backend| backend.rms_norm(&tensor(&x), &weight.clone().into(), EPS));

        let expected = table(rows, heads * dim, |row, col| x[row][col] * sigmoid(gate[row][col]));
        assert_same_bits(&expected, |backend| backend.sigmoid_gate(&tensor(&x), &tensor(&gate)));

        let expected = table(rows, heads * dim, |row, col| x[row][col] + gate[row][col]);
        assert_same_bits(&expected, |backend| backend.add(&tensor(&x), &tensor(&gate)));

        for (form, share) in [(Gelu::Tanh, normal_by_tanh as fn(f32) -> f32), (Gelu::Erf, normal)] {
            let expected = table(rows, heads * dim, |row, col| x[row][col] * share(x[row][col]));
            assert_same_bits(&expected, |backend| backend.gelu(&tensor(&x), form));
        }

        let positions: Vec<_> = (1000..1000 + rows).collect();
        let expected = table(rows, heads * dim, |row, col| {
            let speed = 1.0 / libm::powf(1e4, (2 * (col % half)) as f32 / dim as f32);
            let ((sin, cos), x) = (libm::sincosf(positions[row] as f32 * speed), &x[row]);
            if col % dim < half { x[col] * cos - x[col + half] * sin } else { x[col - half] * sin + x[col] * cos }
        });
        assert_same_bits(&expected, |backend| backend.rotate(&tensor(&x), &backend.rotations(&positions, dim, 1e4)?));
    }

    #[test]
    fn turning_adjacent_pairs_equals_its_reference(
        seed: u64, rows in 1..30usize, heads in 1..4usize, plain in 0..20usize, pairs in 1..40usize,
    ) {
        let (mut draw, head) = (Draw::new(seed), plain + 2 * pairs);
        let (x, speeds) = (draw.rows(rows, heads * head), draw.values(pairs));
        let positions: Vec<_> = (1000..1000 + rows).collect();
        let expected = table(rows, heads * head, |row, col| {
            let Some(at) = (col % head).checked_sub(plain) else { return x[row][col] };
            let ((sin, cos), x) = (libm::sincosf(positions[row] as f32 * speeds[at / 2]), &x[row]);
            if at % 2 == 0 { x[col] * cos - x[col + 1] * sin } else { x[col - 1] * sin + x[col] * cos }
        });
        assert_same_bits(&expected, |backend| backend.rotate_pairs(&tensor(&x), &backend.rotations_by(&positions, &speeds)?, head));
    }

    #[test]
    fn the_residual_mix_equals_its_reference(seed: u64, rows in 1..9usize, width in 1..70usize, blocks in 0..9usize) {
        let mut draw = Draw::new(seed);
        let inputs: Vec<_> = (0..=blocks).map(|_| draw.rows(rows, width)).collect();
        let query = draw.values(width);
        let expected = table(rows, width, |row, col| {
            let mut shares: Vec<_> = inputs.iter().map(|v| dot(&v[row], &query) * inverse_rms(&v[row])).collect();
            softmax(&mut shares);
            shares.iter().zip(&inputs).fold(0.0, |sum, (share, v)| share.mul_add(v[row][col], sum))
        });
        let inputs: Vec<_> = inputs.iter().map(|rows| tensor(rows)).collect();
        assert_same_bits(&expected, |backend| backend.residual_mix(&inputs[..blocks], &inputs[blocks], &query.clone().into(), EPS));
    }
}
