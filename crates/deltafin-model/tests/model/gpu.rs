//! Whole models on each GPU that this build tests: a real one, or the kernels on the host.
#![cfg(any(
    feature = "cuda",
    feature = "host-run",
    all(target_os = "macos", target_arch = "aarch64")
))]

use std::collections::BTreeMap;

use deltafin_kernels::{Arithmetic, Backend, Gpu, Target};
use deltafin_model::{Builder, Device, Error, Feed, Model, Settings, Spine};
use deltafin_tests::vision;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::goldens::{Golden, LOGIT_TOLERANCE, check_k3_case, ids};
use crate::{all_logits, assert_close, assert_same_bits, cases, fixture, generate, images, run};

fn on<'a>(device: Device, name: &str) -> Builder<'a> {
    Model::builder(fixture(name)).device(device)
}

/// The GPU that a user of this build would have, or else one like an NVIDIA card.
fn first() -> Device {
    Device::tested()[0]
}

fn arithmetic(device: Device) -> Arithmetic {
    let mut tested = Device::tested().into_iter().zip(Target::tested());
    Gpu::open(tested.find(|(other, _)| *other == device).unwrap().1).unwrap().arithmetic()
}

#[test]
fn tiny_k3_gives_the_golden_ids_and_logits_with_either_spine() {
    let golden = Golden::of("tiny-k3");
    for (index, device) in Device::tested().into_iter().enumerate() {
        let model = on(device, "tiny-k3").open().unwrap();
        assert_eq!(model.plan().device, device);
        for case in 0..if index == 0 { 3 } else { 1 } {
            check_k3_case(&model, &golden, &golden.json["cases"][case]);
        }
        let model = on(device, "tiny-k3").spine(Spine::Int8).open().unwrap();
        check_k3_case(&model, &golden, &golden.json["int8_case"]);
    }
}

#[test]
fn tiny_k31_gives_the_golden_ids_and_logits_with_either_spine() {
    Device::tested().into_iter().for_each(|device| crate::indexer::check_goldens(device, 2));
}

#[test]
fn k31_of_any_shape_gives_the_logits_of_the_plain_reference() {
    Device::tested().into_iter().for_each(|device| crate::shapes::check_k31_shapes(device, 4));
}

#[test]
fn k31_keeps_its_bits_across_the_top_k_with_neighbours_rejected_drafts_and_snapshots() {
    let dir = deltafin_tests::tiny_k31();
    for device in Device::tested() {
        let model = Model::builder(&dir).device(device).spine(Spine::Int8).open().unwrap();
        crate::indexer::check_same_bits(&model, 16, (2, 4));
    }
}

#[test]
fn images_give_the_golden_rows_ids_and_logits() {
    let dir = vision::checkpoint();
    for (device, target) in Device::tested().into_iter().zip(Target::tested()) {
        images::check_rows(&Backend::on(Gpu::open(target).unwrap()).unwrap());
        let model = Model::builder(&dir).device(device).open().unwrap();
        images::check_case(&model, &mut model.session(), &vision::case("two_images"));
    }
}

proptest! {
    #![proptest_config(cases(8))]

    #[test]
    #[cfg_attr(target_os = "macos", ignore = "needs a GPU with memory of its own")]
    fn how_the_cpu_and_the_gpu_share_the_work_never_changes_a_bit(
        share in prop_oneof![1 => Just(Some(0.0)), 3 => (0.1..0.7f64).prop_map(Some), 1 => Just(None)],
        spare in 50_000..100_000u64, streams: bool, cache in prop_oneof![Just(0), 0..100_000u64],
        ids in vec(0..40u32, 2..12), step in 1..6usize,
    ) {
        let dir = crate::shapes::deep_checkpoint();
        let builder = || Model::builder(dir.path()).device(first()).spine(Spine::Int8).threads(2);
        let whole = builder().upload_share(1.0).open().unwrap();
        let Err(Error::Vram { needed: vram, .. }) = builder().vram(0).open() else { panic!("no VRAM was enough") };
        let small = || builder().vram(vram + spare).expert_cache(cache);
        let Err(Error::Memory { needed: ram, .. }) = small().ram(0).open() else { panic!("no RAM was enough") };
        let small = small().ram(if streams { ram } else { u64::MAX });
        let model = match share { Some(share) => small.upload_share(share), None => small }.open().unwrap();

        let (mut sequence, mut found) = (model.sequence(), Vec::new());
        for ids in ids.chunks(step) {
            let logits;
            (sequence, logits) = run(&model, Feed::ids(sequence, ids).logits(ids.len()));
            found.extend(logits);
        }
        assert_same_bits(&found, &all_logits(&whole, &ids));
        assert!(model.counters().split_bytes > 0 && whole.counters().split_bytes == 0);
    }
}

#[test]
fn the_tiny_transformers_give_the_golden_logits() {
    for name in ["tiny-granite-moe", "tiny-qwen3"] {
        let (model, golden) = (on(first(), name).open().unwrap(), Golden::of(name));
        for case in golden.json["cases"].as_array().unwrap() {
            let whole = [&ids(&case["prompt_ids"]), &ids(&case["greedy_ids"])[..23]].concat();
            let expected = golden.floats(&format!("{}.logits", case["name"].as_str().unwrap()));
            assert_close(&all_logits(&model, &whole).concat(), &expected, LOGIT_TOLERANCE);
        }
    }
}

#[test]
fn cuts_caches_neighbours_and_rejected_drafts_never_change_a_bit() {
    let prompt = crate::long_passes::prompt(45);
    for (name, spine) in [("tiny-k3", Spine::Int8), ("tiny-granite-moe", Spine::Bf16)] {
        let mut by_arithmetic = BTreeMap::new();
        for (device, cache) in Device::tested().into_iter().flat_map(|d| [(d, 0), (d, 300_000)]) {
            let whole = || all_logits(&on(device, name).spine(spine).open().unwrap(), &prompt);
            let expected = by_arithmetic.entry(arithmetic(device)).or_insert_with(whole);
            let model = on(device, name).spine(spine).expert_cache(cache).open().unwrap();
            let feeds = [&[7, 8][..], &prompt[..40]]
                .map(|ids| Feed::ids(model.sequence(), ids).logits(ids.len()));
            let beside = model.pass(feeds).finish().unwrap().remove(1);
            let drafted = [&prompt[40..42], &[1, 2]].concat();
            let (mut sequence, mut found) =
                run(&model, Feed::ids(beside.sequence, &drafted).logits(4).stage(4));
            found.truncate(2);
            sequence.commit(2).unwrap();
            for &id in &prompt[42..] {
                let logits;
                (sequence, logits) = run(&model, Feed::ids(sequence, &[id]));
                found.extend(logits);
            }
            assert_same_bits(&[beside.logits, found].concat(), expected);
        }
    }
}

#[test]
fn a_pass_long_enough_to_upload_prefetched_experts_early_gives_the_bits_of_short_ones() {
    let prompt = crate::long_passes::prompt(280);
    let model = on(first(), "tiny-granite-moe").expert_cache(100_000).open().unwrap();
    let found = run(&model, Feed::ids(model.sequence(), &prompt)).1;
    let start = run(&model, Feed::ids(model.sequence(), &prompt[..140])).0;
    assert_same_bits(&found, &run(&model, Feed::ids(start, &prompt[140..])).1);
}

#[test]
fn the_least_memory_that_errors_name_works_without_changing_a_bit() {
    let dir = crate::shapes::deep_checkpoint();
    let answer = |model: &Model| {
        generate(&mut model.session(), &[5, 6, 7], &Settings::default().max_new(2)).1
    };
    for device in Device::tested() {
        let open = |ram, vram| Model::builder(dir.path()).device(device).ram(ram).vram(vram).open();
        let roomy = open(u64::MAX, u64::MAX).unwrap();
        let (expected, mut vram) = (answer(&roomy), 1000);
        if let Some(whole) = &roomy.plan().vram {
            let Err(Error::Vram { needed, .. }) = open(u64::MAX, vram) else {
                panic!("a kilobyte of the GPU was enough")
            };
            vram = needed;
            let small = open(u64::MAX, vram).unwrap();
            assert!(small.plan().vram.as_ref().unwrap().spine < whole.spine);
            assert!(small.plan().spine_resident > 0 && small.plan().spine_streamed == 0);
            assert!(small.plan().to_string().contains("uploaded for every token"));
            assert_same_bits(&answer(&small), &expected);
        }
        let Err(Error::Memory { needed, .. }) = open(1000, vram) else {
            panic!("a kilobyte was enough")
        };
        let tight = open(needed, vram).unwrap();
        assert!(tight.plan().spine_streamed > 0);
        assert_same_bits(&answer(&tight), &expected);
    }
}

#[test]
fn the_plan_stays_within_a_shared_gpus_limit_and_says_what_that_costs() {
    for device in Device::tested() {
        let plan = |available| on(device, "tiny-k3").plan_for(available).unwrap();
        let large = plan(1 << 50);
        assert_eq!(large.budget + large.beyond_gpu_limit, 1 << 50);
        assert_eq!(large.beyond_gpu_limit > 0, large.vram.is_none());
        if large.vram.is_none() {
            assert_eq!(plan(large.budget / 2).beyond_gpu_limit, 0);
        }
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU with memory of its own")]
fn a_repeated_token_finds_its_experts_in_vram() {
    let model = on(first(), "tiny-k3").open().unwrap();
    assert!(model.plan().vram.is_some());
    let stats = || {
        let mut session = model.session();
        let mut generation = session.generate(&[5], &Settings::default().max_new(1)).unwrap();
        generation.next().unwrap().unwrap();
        (model.counters().vram_hits, generation.stats().cache_misses)
    };
    assert_eq!([stats(), stats()], [(0, 9 * 16), (9 * 16, 0)]);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU with memory of its own")]
fn a_full_cache_in_vram_comes_to_hold_the_experts_that_the_cpu_keeps_computing() {
    let whole = on(first(), "tiny-k3").plan_for(1 << 32).unwrap().vram.unwrap().expert_cache;
    let model = on(first(), "tiny-k3").expert_cache(whole / 2).upload_share(0.3).open().unwrap();
    let on_the_cpu = |ids: &[u32]| {
        let before = model.counters().split_bytes;
        all_logits(&model, ids);
        model.counters().split_bytes - before
    };
    on_the_cpu(&[7, 8, 9, 10]);
    assert!(on_the_cpu(&[5]) > 0);
    assert!((0..60).any(|_| on_the_cpu(&[5]) == 0));
}

#[test]
#[ignore = "needs the GPU to itself, since it fills its memory"]
fn a_gpu_that_fills_up_is_an_error_and_works_again_afterwards() {
    let gpu = Gpu::open(Target::tested()[0]).unwrap();
    let model = on(first(), "tiny-k3").open().unwrap();
    let answer = || -> Result<Vec<u32>, Error> {
        model.session().generate(&[5; 100], &Settings::default().max_new(2))?.collect()
    };
    if !gpu.shares_memory() {
        let (zeros, mut hog) = (vec![0; 1 << 28], Vec::new());
        for len in [1 << 28, 1 << 22, 1 << 16, 1 << 10] {
            let matrix = deltafin_kernels::Matrix::bf16(&zeros[..len], 32).unwrap();
            hog.extend(std::iter::from_fn(|| gpu.copy(&[matrix]).ok()));
        }
        let error = answer().unwrap_err();
        assert!(matches!(error, Error::GpuFull), "{error}");
    }
    assert_eq!(answer().unwrap().len(), 2);
}

#[test]
fn restored_sequences_and_split_passes_keep_their_bits() {
    crate::snapshots::check_snapshots(first());
}

#[test]
fn chunks_never_change_a_bit() {
    Device::tested().into_iter().for_each(crate::long_passes::check_chunks);
}
