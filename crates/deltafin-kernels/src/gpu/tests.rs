//! The kernels on every [tested](Target::tested) GPU: against their reference, the CPU and themselves.
#![cfg(any(
    feature = "cuda",
    feature = "host-run",
    all(target_os = "macos", target_arch = "aarch64")
))]

use candle_core::Tensor;
use proptest::prelude::*;

use super::catalog::{BF16, INT8, MXFP4, SEGMENT};
use super::check::Check;
use super::{Gpu, Target, VramSlots};
use crate::reference::matmul::{Kind, Weights, kinds};
use crate::reference::{Draw, cases};
use crate::{KvCache, Matrix};

fn gpus() -> impl Iterator<Item = Gpu> {
    Target::tested().into_iter().map(|target| Gpu::open(target).unwrap())
}

/// The kernels are the same whichever way memory is reached, so one GPU is enough.
fn check(seed: u64, run: impl Fn(&Check) -> candle_core::Result<()>) {
    gpus().take(1).for_each(|gpu| gpu.take_turn(|| run(&Check::new(&gpu, seed).unwrap())).unwrap());
}

fn formats() -> impl Strategy<Value = usize> {
    prop_oneof![Just(BF16), Just(INT8), Just(MXFP4)]
}

/// Whole segments, which the fast kernels take, or any length.
fn lengths(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![2 => (1..=most / SEGMENT).prop_map(|n| n * SEGMENT), 1 => 1..most]
}

fn assert_reference(w: &Weights, x: &[Vec<f32>]) {
    let output = |x: &[f32], row| {
        let segment = |start: usize| {
            (start..x.len().min(start + SEGMENT))
                .fold(0.0, |sum, col| w.at(row, col).mul_add(x[col], sum))
        };
        (0..x.len()).step_by(SEGMENT).fold(0.0, |sum, start| sum + segment(start))
            * w.row_scales[row]
    };
    let rows = w.matrix().rows();
    let expected = x.iter().flat_map(|x| (0..rows).map(|row| output(x, row).to_bits()));
    let expected: Vec<_> = expected.collect();
    check(0, |check| {
        let x = Tensor::from_vec(x.concat(), (x.len(), ()), check.gpu.device())?;
        let found = check.gpu.linear(&x, w.matrix())?.flatten_all()?.to_vec1::<f32>()?;
        // Metal may turn a subnormal result into zero.
        let same = |(found, &expected): (&f32, &u32)| {
            let flushed = *found == 0.0 && f32::from_bits(expected).is_subnormal();
            found.to_bits() == expected || flushed && check.gpu.device().is_metal()
        };
        assert!(found.len() == expected.len() && found.iter().zip(&expected).all(same));
        Ok(())
    });
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn matmuls_equal_their_reference_bit_for_bit(
        seed: u64, kind in kinds(), rows in 1..300usize, cols in lengths(600), count in prop_oneof![1..5usize, 13..90usize],
    ) {
        let (mut draw, cols) = (Draw::new(seed), if kind == Kind::Mxfp4 { cols.next_multiple_of(32) } else { cols });
        assert_reference(&Weights::new(&mut draw, kind, rows, cols), &draw.rows(count, cols));
    }

    #[test]
    fn matmuls_by_head_match_the_cpu(
        seed: u64, int8: bool, heads in 1..4usize, shape in (lengths(96), 1..40usize, prop_oneof![Just(8), 0..9usize]),
        cols in lengths(200), rows in 1..20usize,
    ) {
        check(seed, |check| check.heads(if int8 { INT8 } else { BF16 }, heads, shape, cols, rows));
    }

    #[test]
    fn mixtures_match_the_cpu_in_any_order_of_arrival(
        seed: u64, format in formats(), width in 1..4usize, inner in 1..3usize, experts in 3..40usize, rows in 1..24usize,
    ) {
        check(seed, |check| check.mixture(format, (32 * width, 32 * inner), (experts, experts / 3 + 1), rows));
    }

    #[test]
    fn attention_matches_the_cpu(
        seed: u64, latent: bool, groups in 1..4usize, sharing in 1..4usize, widths in (lengths(96), lengths(64)),
        past in prop_oneof![1..70usize, 500..515usize, 1020..1100usize], rows in 1..16usize,
    ) {
        let cache = if latent { KvCache::latent(widths.0, widths.1) } else { KvCache::grouped(groups, widths.0) };
        check(seed, |check| check.attention(cache.clone(), groups * sharing, past, rows));
    }

    #[test]
    fn kda_matches_the_cpu(seed: u64, heads in 1..4usize, dim in prop_oneof![Just(128), 2..128usize], taps in 1..6usize, rows in 1..9usize) {
        check(seed, |check| check.kda(heads, dim, taps, rows));
    }

    #[test]
    fn rowwise_operations_match_the_cpu(seed: u64, rows in 1..4usize, half in prop_oneof![1..200usize, 2000..4000usize], blocks in 0..16usize) {
        check(seed, |check| check.rowwise(rows, 2 * half, blocks));
    }

    #[test]
    fn routes_equal_the_cpus_ties_included(seed: u64, rows in 1..5usize, experts in 1..1000usize, top_k in 1..40usize) {
        check(seed, |check| check.routes(rows, experts, top_k.min(experts)));
    }
}

#[test]
fn matmuls_at_k3s_widths_equal_their_reference() {
    let mut draw = Draw::new(1);
    for (kind, cols) in
        [(Kind::Int8, 7168), (Kind::Int8, 12288), (Kind::Bf16, 33792), (Kind::Mxfp4, 3584)]
    {
        let w = Weights::new(&mut draw, kind, 150, cols);
        [1, 13].into_iter().for_each(|count| assert_reference(&w, &draw.rows(count, cols)));
    }
}

#[test]
fn every_mxfp4_code_decodes_exactly_under_every_scale_up_to_240() {
    let w = Weights::every_code(241);
    let x: Vec<Vec<f32>> =
        (0..32).map(|one| (0..32).map(|col| f32::from(col == one)).collect()).collect();
    assert_reference(&w, &x);
    x.chunks(8).for_each(|x| assert_reference(&w, x));
}

#[test]
fn registered_weights_give_the_bits_of_copied_ones_at_any_alignment() {
    let on = |gpu: &Gpu| {
        let check = Check::new(gpu, 1).unwrap();
        let sample = check.sample(MXFP4, 20, 64);
        let x = Tensor::from_vec(check.values(64), (1, 64), check.gpu.device()).unwrap();
        let run = |w| check.gpu.linear(&x, w).unwrap().to_vec2::<f32>().unwrap();
        let (packed, expected) = (sample.matrix().unwrap().bytes, run(sample.matrix().unwrap()));
        let crate::matrix::Encoding::Mxfp4(scales) = sample.matrix().unwrap().encoding else {
            panic!()
        };
        for lead in [0, 1, 8] {
            let bytes = [&vec![0; lead], packed, scales].concat();
            let (packed, scales) = bytes[lead..].split_at(packed.len());
            // SAFETY: `bytes` outlives both, unchanged.
            let placed = unsafe {
                let registered = gpu.register(&bytes).unwrap();
                (
                    gpu.place(&[Matrix::mxfp4(packed, scales, 64).unwrap()], Some(&registered))
                        .unwrap(),
                    registered,
                )
            };
            assert_eq!(
                check.gpu.linear(&x, placed.0.matrix(0)).unwrap().to_vec2::<f32>().unwrap(),
                expected
            );
        }
    };
    gpus().for_each(|gpu| gpu.take_turn(|| on(&gpu)));
}

#[test]
fn slots_are_refilled_in_turn_within_their_limit_and_give_the_bits_of_copies() {
    check(1, |check| {
        let gpu = check.gpu.gpu().unwrap();
        let slots = VramSlots::new(gpu, VramSlots::slot_bytes(2 * 20 * 68, 2) as usize, 2);
        slots.set_limit(5);
        let x = Tensor::from_vec(check.values(64), (1, 64), check.gpu.device())?;
        let (mut numbers, mut results) = (Vec::new(), Vec::new());
        for _ in 0..7 {
            let (slot, samples) = (slots.take(9)?, [(); 2].map(|()| check.sample(INT8, 20, 64)));
            for sample in &samples {
                // SAFETY: the sample outlives the result.
                let placed = unsafe { slot.place(&[sample.matrix()?]) }?;
                let run = |matrix| check.gpu.linear(&x, matrix);
                results.push([run(placed.matrix(0))?, run(sample.matrix()?)?]);
            }
            numbers.push(slot.number());
        }
        assert_eq!(numbers, [0, 2, 3, 1, 0, 2, 3]);
        for [found, expected] in results {
            assert_eq!(found.to_vec2::<f32>()?, expected.to_vec2::<f32>()?);
        }
        Ok(())
    });
}

#[cfg(feature = "host-run")]
mod faults {
    use std::sync::Arc;

    use super::super::catalog::KERNELS;
    use super::super::host::Host;
    use super::super::{Gpu, check};

    #[test]
    fn the_start_up_check_notices_any_one_kernel_that_does_nothing() {
        for kernel in KERNELS {
            let gpu = Gpu::new(Arc::new(Host {
                skipped: Some(kernel.index),
                ..Host::open(true, 1 << 30).unwrap()
            }));
            let error = check::all(&gpu).expect_err(kernel.name).to_string();
            assert!(error.contains("kernel"), "{error}");
        }
    }
}
