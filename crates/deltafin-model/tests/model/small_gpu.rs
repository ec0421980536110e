//! A simulated GPU whose memory is small, frees late and has gaps.
#![cfg(feature = "host-run")]

use deltafin_kernels::{Arithmetic, Gpu, Matrix, Target};
use deltafin_model::{Device, Error, Model, Settings};

use crate::long_passes::{heavy_spine, prompt};
use crate::{assert_same_bits, generate};

/// Each size is a GPU of its own.
fn card(bytes: u64) -> Target {
    Target::Host { arithmetic: Arithmetic::Dp4a, bytes }
}

fn open(dir: &tempfile::TempDir, bytes: u64) -> Model {
    Model::builder(dir).device(Device::StandIn(card(bytes))).open().unwrap()
}

fn answer(model: &Model, tokens: u32) -> Vec<Vec<f32>> {
    generate(&mut model.session(), &prompt(tokens), &Settings::default().max_new(3)).1
}

#[test]
fn the_plan_holds_to_the_last_byte_and_a_prompt_takes_one_pass() {
    let (dir, tokens) = (heavy_spine(8), 80);
    let roomy = open(&dir, 1 << 30);
    let expected = answer(&roomy, tokens);
    let builder = || Model::builder(&dir).device(Device::StandIn(card(1 << 30)));
    let plan = |bytes| builder().vram(bytes).plan_for(1 << 32);
    let Err(Error::Vram { needed, .. }) = plan(0) else { panic!("no VRAM was enough") };
    let passes = |bytes| plan(bytes).unwrap().passes(tokens as usize).unwrap_or_default();
    let least_with = |chunks| {
        let mut sizes = (0..).map(|step| needed + step * (32 << 10));
        sizes.find(|&bytes| matches!(passes(bytes)[..], [pass] if pass.chunks <= chunks))
    };
    let [chunked, whole] = [4, 1].map(|chunks| least_with(chunks).unwrap());
    assert!(chunked < whole);
    for bytes in [chunked, whole] {
        let model = open(&dir, bytes);
        assert_same_bits(&answer(&model, tokens), &expected);
        let counters = model.counters();
        assert_eq!(counters.gpu_shortages, 0, "with {bytes} bytes");
        assert!(counters.expert_bytes <= roomy.counters().expert_bytes);
    }
}

#[test]
fn the_cache_and_the_spine_make_up_for_what_another_program_takes_until_it_is_given_back() {
    let (dir, bytes) = (heavy_spine(8), 40 << 20);
    let (model, expected) = (open(&dir, bytes), answer(&open(&dir, 1 << 30), 8));
    let gpu = Gpu::open(card(bytes)).unwrap();
    let zeros = vec![0; (gpu.free_memory().unwrap() as usize - 1) / 256 * 256];
    let hog = gpu.copy(&[Matrix::bf16(&zeros, 32).unwrap()]).unwrap();
    assert_same_bits(&answer(&model, 8), &expected);
    assert!(model.counters().gpu_shortages > 0);

    drop(hog);
    let short = model.free_memory();
    model.recover_lost_memory();
    assert!(model.free_memory() > short);
    assert_same_bits(&answer(&model, 8), &expected);
}
