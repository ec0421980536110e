//! The kernels on every [tested](Target::tested) GPU: against their reference, the CPU and themselves.
#![cfg(any(
    feature = "cuda",
    feature = "host-run",
    all(target_os = "macos", target_arch = "aarch64")
))]

use proptest::prelude::*;

use super::catalog::{BF16, INT8, MXFP4, SEGMENT};
use super::check::Check;
use super::{Arithmetic, Contents, Gpu, Target, VramSlots};
use crate::matrix::Format;
use crate::reference::matmul::{Kind, Weights, exact_kinds, extreme_rows, kinds};
use crate::reference::{Draw, bits, cases};
use crate::{KvCache, Matrix};

fn gpus() -> impl Iterator<Item = Gpu> {
    Target::tested().into_iter().map(|target| Gpu::open_with_indexer(target).unwrap())
}

/// The kernels are the same whichever way memory is reached, so one GPU of each arithmetic is enough.
/// One with tuned kernels is tried without them too.
fn check(seed: u64, run: impl Fn(&Check) -> candle_core::Result<()>) {
    let mut gpus: Vec<_> = gpus().collect();
    if let Target::Host { bytes, .. } = Target::tested()[0] {
        // Whole models would take too long on emulated tensor cores.
        gpus.push(Gpu::open(Target::Host { arithmetic: Arithmetic::TensorCores, bytes }).unwrap());
    }
    gpus.sort_by_key(Gpu::arithmetic);
    gpus.dedup_by_key(|gpu| gpu.arithmetic());
    let tuned = gpus.iter().filter(|gpu| gpu.is_tuned);
    let plain: Vec<_> = tuned.map(|gpu| Gpu { is_tuned: false, ..gpu.clone() }).collect();
    for gpu in gpus.into_iter().chain(plain) {
        let result = run(&Check::new(&gpu, seed).unwrap());
        result.unwrap_or_else(|error| panic!("{:?}: {error}", gpu.arithmetic()));
    }
}

/// The same for those whose products are exact, which must equal the CPU's reference.
fn assert_exact(w: &Weights, x: &[Vec<f32>]) {
    let expected = bits(&x.iter().map(|x| w.times(x)).collect::<Vec<_>>());
    check(0, |check| {
        if check.gpu().is_exact(INT8) {
            let x = check.ops.upload(x.concat(), x[0].len())?;
            assert!(
                bits(&check.ops.read(&check.ops.linear(&x, w.matrix())?)?) == expected,
                "{:?}",
                check.gpu().arithmetic()
            );
        }
        Ok(())
    });
}

fn formats() -> impl Strategy<Value = usize> {
    prop_oneof![Just(BF16), Just(INT8), Just(MXFP4)]
}

/// Lengths that tensor cores take, whole segments, which the other fast kernels take, or any length.
fn lengths(most: usize) -> impl Strategy<Value = usize> {
    let whole = move |each: usize| (1..=most.div_ceil(each)).prop_map(move |n| n * each);
    prop_oneof![whole(4 * SEGMENT), whole(SEGMENT), 1..most]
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
    let is_quantised = w.matrix().format() != Format::Bf16;
    if is_quantised {
        assert_exact(w, x);
    }
    check(0, |check| {
        if is_quantised && check.gpu().is_exact(INT8) {
            return Ok(());
        }
        let x = check.ops.upload(x.concat(), x[0].len())?;
        let found = check.ops.download(&check.ops.linear(&x, w.matrix())?)?;
        // Metal may turn a subnormal result into zero.
        let same = |(found, &expected): (&f32, &u32)| {
            let flushed = *found == 0.0 && f32::from_bits(expected).is_subnormal();
            found.to_bits() == expected || flushed && cfg!(target_os = "macos")
        };
        assert!(found.len() == expected.len() && found.iter().zip(&expected).all(same));
        Ok(())
    });
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn matmuls_equal_their_reference_bit_for_bit(
        seed: u64, kind in kinds(), rows in 1..300usize, cols in lengths(600), count in prop_oneof![1..13usize, 13..90usize],
    ) {
        let (mut draw, cols) = (Draw::new(seed), if kind == Kind::Mxfp4 { cols.next_multiple_of(32) } else { cols });
        assert_reference(&Weights::new(&mut draw, kind, rows, cols), &draw.rows(count, cols));
    }

    #[test]
    fn exact_products_of_extreme_values_equal_the_reference(
        seed: u64, kind in exact_kinds(), rows in 1..70usize, cols in lengths(400), count in prop_oneof![1..25usize, 25..70usize],
    ) {
        let (mut draw, cols) = (Draw::new(seed), if kind == Kind::Mxfp4 { cols.next_multiple_of(32) } else { cols });
        assert_exact(&Weights::extreme(&mut draw, kind, rows, cols), &extreme_rows(&mut draw, count, cols));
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
        seed: u64, format in formats(), width in 1..5usize, inner in prop_oneof![1..3usize, Just(4)], experts in 3..40usize, rows in 1..24usize,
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
    fn sparse_attention_matches_the_cpu(
        seed: u64, heads in prop_oneof![3 => 1..6usize, 1 => 17..40usize], widths in prop_oneof![Just((40, 24)), (lengths(64), lengths(32))],
        top_k in prop_oneof![3 => 1..70usize, 1 => 250..260usize, 1 => 505..530usize], rows in 1..5usize,
    ) {
        check(seed, |check| check.sparse_attention(widths, heads, top_k, rows));
    }

    #[test]
    fn the_indexer_chooses_the_cpus_positions_ties_included(
        seed: u64, heads in prop_oneof![3 => 1..4usize, 3 => 4..50usize, 1 => 120..135usize], dim in lengths(64),
        past in 1..300usize, rows in 1..11usize, top_k: prop::sample::Index, grain in prop_oneof![Just(1.0), Just(1e-6f32)],
    ) {
        check(seed, |check| check.indexer((heads, dim), (past, rows), 1 + top_k.index(past + 1), grain));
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
fn a_gpu_with_tuned_kernels_uses_them() {
    for gpu in gpus() {
        assert_eq!(gpu.is_tuned, gpu.driver.properties().tuned.is_some(), "{}", gpu.name());
    }
}

#[test]
fn matmuls_at_k3s_widths_equal_their_reference() {
    let mut draw = Draw::new(1);
    for (kind, cols) in
        [(Kind::Int8, 7168), (Kind::Int8, 12288), (Kind::Bf16, 33792), (Kind::Mxfp4, 3584)]
    {
        let w = Weights::new(&mut draw, kind, 150, cols);
        [1, 5, 13].into_iter().for_each(|count| assert_reference(&w, &draw.rows(count, cols)));
    }
}

#[test]
fn the_longest_sums_of_the_largest_digits_do_not_overflow() {
    let mut draw = Draw::new(1);
    for (kind, cols) in
        [(Kind::Int8, Matrix::MOST_COLUMNS - 128), (Kind::Mxfp4, 4096), (Kind::Mxfp4, 70_016)]
    {
        let (w, x) = (Weights::largest(&mut draw, kind, cols), vec![vec![-4_161_664.0; cols]; 25]);
        [1, 25].into_iter().for_each(|count| assert_exact(&w, &x[..count]));
    }
}

#[test]
fn exact_products_of_more_rows_than_run_together_equal_the_reference() {
    let mut draw = Draw::new(1);
    for kind in [Kind::Int8, Kind::Mxfp4] {
        assert_exact(&Weights::new(&mut draw, kind, 270, 128).narrowed(), &draw.rows(1100, 128));
    }
}

#[test]
fn attention_is_as_accurate_as_f32_for_small_and_large_entries() {
    const LATENT: usize = 512;
    let mut draw = Draw::new(1);
    let (q, entries) = (draw.rows(4, LATENT + 64), draw.rows(700, LATENT + 64));
    for size in [1e-3, 1.0, 1e3] {
        let scale = 0.07 / size;
        let entries: Vec<Vec<f32>> =
            entries.iter().map(|entry| entry.iter().map(|x| x * size).collect()).collect();
        let attend = |q: &Vec<f32>| {
            let score = |entry: &Vec<f32>| {
                q.iter().zip(entry).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
            };
            let weights: Vec<_> =
                entries.iter().map(|entry| (score(entry) * f64::from(scale)).exp()).collect();
            let sum = |col: usize| {
                weights
                    .iter()
                    .zip(&entries)
                    .map(|(w, entry)| w * f64::from(entry[col]))
                    .sum::<f64>()
            };
            (0..LATENT).map(|col| sum(col) / weights.iter().sum::<f64>()).collect::<Vec<_>>()
        };
        let expected: Vec<_> = q.iter().flat_map(attend).collect();
        check(0, |check| {
            let (ops, mut cache) = (&check.ops, KvCache::latent(LATENT, 64));
            let all = ops.upload(entries.concat(), LATENT + 64)?;
            cache.append(ops, &ops.columns(&all, 0, LATENT)?, &ops.columns(&all, LATENT, 64)?)?;
            let found = ops.read(&ops.attention(
                &ops.upload(q.concat(), 4 * (LATENT + 64))?,
                &cache,
                scale,
            )?)?;
            let error: f64 =
                found[0].iter().zip(&expected).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
            let error = (error / expected.iter().map(|x| x * x).sum::<f64>()).sqrt();
            println!("{:?}, entries of {size}: {error:.1e}", ops.gpu().unwrap().arithmetic());
            assert!(error < 2e-6, "{error}");
            Ok(())
        });
    }
}

/// Many queries merge their spans as they go, and the last row alone does not.
#[test]
fn attention_of_many_rows_gives_the_bits_of_one() {
    check(1, |check| {
        let processors = check.gpu().driver.properties().processors;
        check.attention(KvCache::latent(88, 8), 96, 500, 3 * processors + 6)
    });
}

#[test]
fn sparse_attention_of_many_rows_gives_the_bits_of_one() {
    check(1, |check| {
        let processors = check.gpu().driver.properties().processors;
        check.sparse_attention((24, 8), 96, 300, 3 * processors)
    });
}

#[test]
fn the_indexer_chooses_among_more_positions_than_a_group_takes_at_once() {
    for (grain, top_k) in [(1.0, 5000), (1e-6, 2048)] {
        check(1, |check| check.indexer((2, 32), (9000, 2), top_k, grain));
    }
}

#[test]
fn the_indexer_and_sparse_attention_match_the_cpu_at_k31s_widths() {
    check(1, |check| {
        check.indexer((32, 128), (300, 5), 128, 0.5)?;
        check.sparse_attention((512, 64), 96, 260, 1)
    });
}

#[test]
fn a_score_that_is_nan_spoils_the_attention_of_the_rows_that_see_it_and_no_other() {
    let spoilt = |ops: &crate::Backend| -> candle_core::Result<Vec<usize>> {
        let mut draw = Draw::new(1);
        let mut random = |rows, width| ops.upload(draw.rows(rows, width).concat(), width);
        let (mut keys, mut cache) = (KvCache::keys(32), KvCache::latent(24, 8));
        keys.append_keys(ops, &random(9, 32)?)?;
        keys.append_keys(ops, &ops.upload(vec![f32::NAN; 32], 32)?)?;
        cache.append(ops, &random(10, 24)?, &random(10, 8)?)?;
        let chosen = ops.choose_positions(&random(2, 64)?, &random(2, 2)?, &keys, 4)?;
        let out = ops.read(&ops.sparse_attention(&random(2, 64)?, &cache, &chosen, 0.2)?)?;
        Ok(out.iter().map(|row| row.iter().filter(|x| x.is_nan()).count()).collect())
    };
    assert_eq!(spoilt(&crate::Backend::cpu(crate::Isa::best(), 1).unwrap()).unwrap(), [0, 48]);
    check(0, |check| spoilt(&check.ops).map(|counts| assert_eq!(counts, [0, 48])));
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
        let x = check.ops.upload(check.values(64), 64).unwrap();
        let run = |w| check.ops.read(&check.ops.linear(&x, w).unwrap()).unwrap();
        let (packed, expected) = (sample.matrix().unwrap().bytes, run(sample.matrix().unwrap()));
        let crate::matrix::Encoding::Mxfp4(scales) = sample.matrix().unwrap().encoding else {
            panic!()
        };
        for lead in [0, 1, 8] {
            let bytes = [&vec![0; lead], packed, scales].concat();
            let (packed, scales) = bytes[lead..].split_at(packed.len());
            // SAFETY: `bytes` outlives both, unchanged.
            let placed = unsafe {
                let registered = gpu.register(&bytes[..], Contents::Experts).unwrap();
                (
                    gpu.place(&[Matrix::mxfp4(packed, scales, 64).unwrap()], Some(&registered))
                        .unwrap(),
                    registered,
                )
            };
            assert_eq!(
                check.ops.read(&check.ops.linear(&x, placed.0.matrix(0)).unwrap()).unwrap(),
                expected
            );
        }
    };
    gpus().for_each(|gpu| on(&gpu));
}

#[test]
fn slots_are_refilled_in_turn_within_their_limit_and_give_the_bits_of_copies() {
    check(1, |check| {
        let gpu = check.gpu();
        let slots = VramSlots::new(gpu, VramSlots::slot_bytes(2 * 20 * 68, 2) as usize, 2);
        slots.set_limit(5);
        let x = check.ops.upload(check.values(64), 64)?;
        let (mut numbers, mut results) = (Vec::new(), Vec::new());
        for _ in 0..7 {
            let (slot, samples) = (slots.take(9)?, [(); 2].map(|()| check.sample(INT8, 20, 64)));
            for sample in &samples {
                // SAFETY: the sample outlives the result.
                let placed = unsafe { slot.place(&[sample.matrix()?]) }?;
                let run = |matrix| check.ops.linear(&x, matrix);
                results.push([run(placed.matrix(0))?, run(sample.matrix()?)?]);
            }
            numbers.push(slot.number());
        }
        assert_eq!(numbers, [0, 2, 3, 1, 0, 2, 3]);
        for [found, expected] in results {
            assert_eq!(check.ops.read(&found)?, check.ops.read(&expected)?);
        }
        Ok(())
    });
}

#[cfg(feature = "host-run")]
mod faults {
    use std::sync::Arc;

    use super::super::catalog::{
        ADD_HEADS, ATTEND_CHOSEN, CENTRED_NORM, CHOOSE_POSITIONS, GATHER_ENTRIES, INDEX_SCORES,
        KERNELS,
    };
    use super::super::host::Host;
    use super::super::{Arithmetic, Gpu, check};

    #[test]
    fn the_start_up_check_notices_any_one_kernel_that_does_nothing() {
        for kernel in KERNELS {
            // Those of Metal alone have a test of their own.
            let exact = kernel.arithmetics.iter().find(|&&it| it != Arithmetic::Floats);
            let Some(&arithmetic) = exact else { continue };
            let host = Host::open(arithmetic, 1 << 30).unwrap();
            let gpu = Gpu::new(Arc::new(Host { skipped: Some(kernel.index), ..host }));
            let for_k3 = check::start_up(gpu, check::small_shapes);
            let is_k31s = [
                CENTRED_NORM,
                ADD_HEADS,
                CHOOSE_POSITIONS,
                GATHER_ENTRIES,
                ATTEND_CHOSEN,
                INDEX_SCORES,
            ]
            .iter()
            .any(|own| own.index == kernel.index);
            assert_eq!(for_k3.is_ok(), is_k31s, "{}", kernel.name);
            let for_k31 = for_k3.and_then(|gpu| check::further(gpu, check::small_indexers));
            let error = for_k31.err().expect(kernel.name).to_string();
            assert!(error.contains("kernel"), "{error}");
        }
    }

    #[test]
    fn exact_kernels_pass_the_start_up_check_at_k3s_shapes() {
        let gpu = Gpu::new(Arc::new(Host::open(Arithmetic::Dp4a, 1 << 30).unwrap()));
        let gpu = check::start_up(gpu, check::k3s_shapes).unwrap();
        check::further(gpu, check::k31s_indexer).unwrap();
    }
}
