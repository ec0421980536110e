use proptest::prelude::*;
use rand::Rng;

use super::{Draw, assert_same_bits, cases, lane_sum, tensor};
use crate::Matrix;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Bf16,
    Int8,
    Mxfp4,
}

pub(crate) fn kinds() -> impl Strategy<Value = Kind> {
    prop_oneof![Just(Kind::Bf16), Just(Kind::Int8), Just(Kind::Mxfp4)]
}

/// A random matrix. Its bytes start at an odd address.
pub(crate) struct Weights {
    kind: Kind,
    rows: usize,
    cols: usize,
    bytes: Vec<u8>,
    pub(crate) row_scales: Vec<f32>,
    group_scales: Vec<u8>,
}

impl Weights {
    pub(crate) fn new(draw: &mut Draw, kind: Kind, rows: usize, cols: usize) -> Self {
        let mut bytes = vec![0];
        match kind {
            Kind::Bf16 => bytes.extend(
                draw.values(rows * cols).iter().flat_map(|v| v.to_le_bytes().into_iter().skip(2)),
            ),
            Kind::Int8 => bytes.extend((0..rows * cols).map(|_| draw.0.random::<u8>())),
            Kind::Mxfp4 => bytes.extend((0..rows * cols / 2).map(|_| draw.0.random::<u8>())),
        }
        let scale = |value: f32| if kind == Kind::Int8 { value / 100.0 } else { 1.0 };
        let row_scales = draw.values(rows).into_iter().map(scale).collect();
        let mut group_scales = vec![0; rows * cols / 32];
        for scales in group_scales.chunks_mut((cols / 32).max(1)) {
            let span = [2, 3, 3, 3, 4, 7, 8, 20][draw.0.random_range(0..8)];
            scales.fill_with(|| 125 - draw.0.random_range(0..=span));
        }
        Self { kind, rows, cols, bytes, row_scales, group_scales }
    }

    /// Rows of the largest magnitudes and of zeros, and MXFP4 rows of any exponents.
    pub(crate) fn extreme(draw: &mut Draw, kind: Kind, rows: usize, cols: usize) -> Self {
        let mut weights = Self::new(draw, kind, rows, cols);
        let (row_bytes, blocks) = ((weights.bytes.len() - 1) / rows, (cols / 32).max(1));
        for row in weights.bytes[1..].chunks_mut(row_bytes) {
            if let Some(&byte) = [0x80, 0x7f, 0x77, 0xff, 0].get(draw.0.random_range(0..8)) {
                row.fill(byte);
            }
        }
        for scales in weights.group_scales.chunks_mut(blocks) {
            let top = [0, 5, 127, 127, 140, 254, 255][draw.0.random_range(0..7)];
            let span = [0, 0, 3, 7, 40, 255][draw.0.random_range(0..6)].min(top);
            scales.fill_with(|| top - draw.0.random_range(0..=span));
        }
        weights
    }

    /// One row of the most negative weights, at the top of their band.
    pub(crate) fn largest(draw: &mut Draw, kind: Kind, cols: usize) -> Self {
        let mut weights = Self::new(draw, kind, 1, cols);
        weights.bytes.fill(if kind == Kind::Int8 { 0x80 } else { 0xff });
        weights.group_scales.fill(127);
        weights
    }

    /// With exponents that one byte holds, as nearly all of K3's are.
    pub(crate) fn narrowed(mut self) -> Self {
        self.group_scales.iter_mut().for_each(|scale| *scale = 122 + *scale % 4);
        self
    }

    /// A row of all the MXFP4 codes for each scale byte below `scales`.
    pub(crate) fn every_code(scales: u8) -> Self {
        let mut weights = Self::new(&mut Draw::new(0), Kind::Mxfp4, scales.into(), 32);
        weights.group_scales = (0..scales).collect();
        for (index, byte) in weights.bytes[1..].iter_mut().enumerate() {
            *byte = (index as u8 % 16) << 4 | (15 - index as u8 % 16);
        }
        weights
    }

    pub(crate) fn matrix(&self) -> Matrix<'_> {
        match self.kind {
            Kind::Bf16 => Matrix::bf16(&self.bytes[1..], self.cols),
            Kind::Int8 => Matrix::int8(&self.bytes[1..], &self.row_scales, self.cols),
            Kind::Mxfp4 => Matrix::mxfp4(&self.bytes[1..], &self.group_scales, self.cols),
        }
        .unwrap()
    }

    /// Without the row's scale.
    pub(crate) fn at(&self, row: usize, col: usize) -> f32 {
        let (bytes, index) = (&self.bytes[1..], row * self.cols + col);
        match self.kind {
            Kind::Bf16 => f32::from_le_bytes([0, 0, bytes[2 * index], bytes[2 * index + 1]]),
            Kind::Int8 => f32::from(bytes[index] as i8),
            Kind::Mxfp4 => {
                let code = usize::from(bytes[index / 2] >> (index % 2 * 4) & 15);
                let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8];
                let value = magnitude * 2f64.powi(i32::from(self.group_scales[index / 32]) - 127);
                (if code < 8 { value } else { -value }) as f32
            }
        }
    }

    fn row_times(&self, row: usize, x: &[f32]) -> f32 {
        if self.kind != Kind::Bf16 {
            return self.exact_row_times(row, x);
        }
        lane_sum((0..self.cols.next_multiple_of(32)).map(|term| {
            let col = term / 32 * 32 + term % 16 * 2 + term % 32 / 16;
            if col < self.cols { (self.at(row, col), x[col]) } else { (0.0, 0.0) }
        }))
    }

    /// The definition of the exact product, in `i64`.
    fn exact_row_times(&self, row: usize, x: &[f32]) -> f32 {
        let largest = x.iter().fold(0.0, |most, x| x.abs().max(most));
        let unit = 2f64.powi(libm::ilogbf(largest).max(-95) - 21);
        let integer = |col: usize| (f64::from(x[col]) / unit).round_ties_even() as i64;
        if !x.iter().all(|x| x.is_finite()) {
            return f32::NAN;
        }
        if self.kind == Kind::Int8 {
            let sum: i64 = (0..self.cols).map(|col| self.at(row, col) as i64 * integer(col)).sum();
            return sum as f32 * self.row_scales[row] * unit as f32;
        }
        let scales = &self.group_scales[row * self.cols / 32..][..self.cols / 32];
        let (top, mut bands) = (*scales.iter().max().unwrap(), [0i64; 32]);
        for col in 0..self.cols {
            let index = row * self.cols + col;
            let code = usize::from(self.bytes[1 + index / 2] >> (index % 2 * 4) & 15);
            let doubled = [0, 1, 2, 3, 4, 6, 8, 12][code % 8] * if code < 8 { 1 } else { -1 };
            let below = usize::from(top - scales[col / 32]);
            bands[below / 8] += (doubled << (7 - below % 8)) * integer(col);
        }
        let scaled = |(band, sum): (i32, i64)| {
            (f64::from(sum as f32) * 2f64.powi(i32::from(top) - 8 * band - 7 - 128) * unit) as f32
        };
        if top == 255 {
            f32::NAN
        } else {
            (0..).zip(bands).map(scaled).fold(0.0, |all, band| all + band)
        }
    }

    pub(crate) fn times(&self, x: &[f32]) -> Vec<f32> {
        (0..self.rows).map(|row| self.row_times(row, x)).collect()
    }
}

pub(crate) fn exact_kinds() -> impl Strategy<Value = Kind> {
    prop_oneof![Just(Kind::Int8), Just(Kind::Mxfp4)]
}

/// Rows of zeros, of the largest digits, of any size, and with an outlier or a value that is not finite.
pub(crate) fn extreme_rows(draw: &mut Draw, count: usize, cols: usize) -> Vec<Vec<f32>> {
    let digits =
        [0.0, 4_194_303.8, -4_194_303.8, -4_161_664.0, 4_161_407.0, -4_192_256.0, 4_192_255.0];
    let mut rows = draw.rows(count, cols);
    for row in &mut rows {
        let (place, pick) = (draw.0.random_range(0..cols), draw.0.random_range(0..16));
        match pick {
            0..7 => row.fill(digits[pick]),
            7..11 => row.iter_mut().for_each(|x| *x *= [1e-41, 1e-30, 1e20, 1e38][pick - 7]),
            11..15 => row[place] = [1e4, f32::NAN, f32::INFINITY, f32::NEG_INFINITY][pick - 11],
            _ => {}
        }
    }
    rows
}

fn check(seed: u64, kind: Kind, rows: usize, cols: usize, count: usize) {
    let cols = if kind == Kind::Mxfp4 { cols.next_multiple_of(32) } else { cols };
    let mut draw = Draw::new(seed);
    let (weights, x) = (Weights::new(&mut draw, kind, rows, cols), draw.rows(count, cols));
    let expected: Vec<_> = x.iter().map(|x| weights.times(x)).collect();
    assert_same_bits(&expected, |backend| backend.linear(&tensor(&x), weights.matrix()));
}

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn matmuls_of_a_few_rows_equal_the_reference(
        seed: u64, kind in kinds(), rows in 1..150usize, cols in 1..1200usize, count in 1..5usize,
    ) {
        check(seed, kind, rows, cols, count);
    }

    #[test]
    fn matmuls_of_many_rows_equal_the_reference(
        seed: u64, kind in kinds(), rows in 1..60usize, cols in 1..1200usize, count in 5..20usize,
    ) {
        check(seed, kind, rows, cols, count);
    }

    #[test]
    fn exact_products_of_extreme_values_equal_the_reference(
        seed: u64, kind in exact_kinds(), rows in 1..40usize, cols in prop_oneof![1..300usize, 4000..9000usize],
        count in prop_oneof![1..5usize, 5..14usize],
    ) {
        let (mut draw, cols) = (Draw::new(seed), if kind == Kind::Mxfp4 { cols.next_multiple_of(32) } else { cols });
        let (weights, x) = (Weights::extreme(&mut draw, kind, rows, cols), extreme_rows(&mut draw, count, cols));
        let expected: Vec<_> = x.iter().map(|x| weights.times(x)).collect();
        assert_same_bits(&expected, |backend| backend.linear(&tensor(&x), weights.matrix()));
    }

    #[test]
    fn matmuls_by_head_equal_the_reference(
        seed: u64, int8: bool, heads in 1..4usize, (keys, values, extra) in (1..40usize, 1..20usize, 0..9usize),
        cols in 1..90usize, count in 1..9usize,
    ) {
        let (mut draw, share) = (Draw::new(seed), keys + values);
        let w = &Weights::new(&mut draw, if int8 { Kind::Int8 } else { Kind::Bf16 }, heads * share, cols);

        let x = draw.rows(count, heads * cols);
        let forward = |(head, x)| (keys..share).map(move |row| w.row_times(head * share + row, x));
        let expected: Vec<_> = x.iter().map(|x| x.chunks(cols).enumerate().flat_map(forward).collect()).collect();
        assert_same_bits(&expected, |backend| backend.head_linear(&tensor(&x), w.matrix(), heads, keys..share));

        let x = draw.rows(count, heads * (keys + extra));
        let absorb = |(head, x): (usize, &[f32])| {
            let column = |col| (0..keys).fold(0.0, |sum, key| {
                (x[key] * w.row_scales[head * share + key]).mul_add(w.at(head * share + key, col), sum)
            });
            [(0..cols).map(column).collect(), x[keys..].to_vec()].concat()
        };
        let expected: Vec<_> = x.iter().map(|x| x.chunks(keys + extra).enumerate().flat_map(absorb).collect()).collect();
        assert_same_bits(&expected, |backend| backend.head_absorb(&tensor(&x), w.matrix(), heads, keys));
    }
}

#[test]
fn matmuls_that_span_several_blocks_equal_the_reference() {
    for kind in [Kind::Bf16, Kind::Int8, Kind::Mxfp4] {
        check(1, kind, 7, 2100, 205);
        check(2, kind, 101, 70, 97);
        check(3, kind, 1100, 40, 3);
        check(4, kind, 300, 40, 290);
    }
}

#[test]
fn the_longest_sums_of_the_largest_digits_do_not_overflow() {
    let (mut draw, cols) = (Draw::new(1), Matrix::MOST_COLUMNS - 32);
    for (kind, count) in [(Kind::Int8, 2), (Kind::Int8, 6), (Kind::Mxfp4, 2), (Kind::Mxfp4, 6)] {
        let w = Weights::largest(&mut draw, kind, cols).narrowed();
        let x: Vec<_> =
            (0..count).map(|row| vec![[-4_161_664.0, -4_192_256.0][row % 2]; cols]).collect();
        let expected: Vec<_> = x.iter().map(|x| w.times(x)).collect();
        assert_same_bits(&expected, |backend| backend.linear(&tensor(&x), w.matrix()));
    }
}

#[test]
fn exact_products_are_within_a_millionth_of_the_true_ones() {
    let mut draw = Draw::new(1);
    for kind in [Kind::Int8, Kind::Mxfp4] {
        let (w, x) = (Weights::new(&mut draw, kind, 64, 7168), draw.values(7168));
        let (mut error, mut size) = (0.0, 0.0);
        for (row, found) in w.times(&x).into_iter().enumerate() {
            let terms =
                x.iter().enumerate().map(|(col, &x)| f64::from(w.at(row, col)) * f64::from(x));
            let right = terms.sum::<f64>() * f64::from(w.row_scales[row]);
            (error, size) = (error + (f64::from(found) - right).powi(2), size + right * right);
        }
        assert!((error / size).sqrt() < 1e-6, "{kind:?}: {}", (error / size).sqrt());
    }
}

#[test]
fn every_mxfp4_code_decodes_exactly_under_every_finite_scale() {
    let weights = Weights::every_code(253);
    let unit = |one| (0..32).map(|col| f32::from(col == one)).collect();
    let x: Vec<Vec<f32>> = (0..32).map(unit).collect();
    let column = |col| (0..253).map(|row| weights.at(row, col) + 0.0).collect();
    let expected: Vec<_> = (0..32).map(column).collect();
    assert_same_bits(&expected, |backend| backend.linear(&tensor(&x), weights.matrix()));
}

#[test]
fn a_row_of_the_released_checkpoint_decodes_to_its_published_values() {
    let mut weights = Weights::new(&mut Draw::new(0), Kind::Mxfp4, 1, 32);
    weights.bytes[1..5].copy_from_slice(&[0x16, 0xb9, 0xce, 0x23]);
    weights.group_scales[0] = 121;
    let x: Vec<Vec<f32>> =
        (0..8).map(|one| (0..32).map(|col| f32::from(col == one)).collect()).collect();
    let expected = [8.0, 1.0, -1.0, -3.0, -8.0, -4.0, 3.0, 2.0].map(|value| vec![value / 128.0]);
    assert_same_bits(&expected, |backend| backend.linear(&tensor(&x), weights.matrix()));
}

#[test]
fn shapes_that_do_not_agree_are_errors() {
    assert!(Matrix::bf16(&[0; 10], 4).is_err() && Matrix::bf16(&[0; 10], 0).is_err());
    assert!(Matrix::int8(&[0; 8], &[1.0], 4).is_err());
    assert!(Matrix::mxfp4(&[0; 16], &[127], 16).is_err());
    let wide = vec![0; Matrix::MOST_COLUMNS];
    assert!(
        Matrix::int8(&wide, &[1.0], wide.len()).is_err()
            && Matrix::bf16(&wide, wide.len() / 2).is_ok()
    );
    let matrix = Matrix::bf16(&[0; 16], 4).unwrap();
    assert!(super::BACKENDS[0].linear(&tensor(&[vec![0.0; 5]]), matrix).is_err());
}
