//! Whole models on the simulated Metal: what they ask of it, and what happens when it loses work.
#![cfg(feature = "host-run")]

use std::io::Write;

use deltafin_io::{EmulatedDrive, Emulation};
use deltafin_kernels::{Gpu, MetalCounts, Target};
use deltafin_model::{Builder, Device, Error, Feed, Model, Settings, Spine};
use deltafin_storage::OpenOptions;
use deltafin_tests::random_k3;
use tempfile::TempDir;

use crate::long_passes::prompt;
use crate::{all_logits, assert_same_bits, fixture, generate, images, run};

/// Each test has a GPU of its own.
fn on<'a>(number: u32, dir: impl AsRef<std::path::Path>) -> (Gpu, Builder<'a>) {
    let target = Target::SimulatedMetal(number);
    (Gpu::open(target).unwrap(), Model::builder(dir).device(Device::StandIn(target)))
}

fn counts(gpu: &Gpu) -> MetalCounts {
    gpu.simulator().unwrap().take_counts()
}

/// K3's 93 layers, its blocks and its 16 experts a row, about a hundredth as wide.
fn narrow_k3() -> TempDir {
    narrow(&[])
}

fn narrow(more_changes: &[(&str, usize)]) -> TempDir {
    let changes = [
        ("hidden_size", 64),
        ("intermediate_size", 320),
        ("attn_res_block_size", 12),
        ("num_attention_heads", 2),
        ("q_lora_rank", 32),
        ("kv_lora_rank", 64),
        ("qk_nope_head_dim", 32),
        ("qk_rope_head_dim", 32),
        ("v_head_dim", 32),
        ("num_experts", 64),
        ("num_experts_per_token", 16),
        ("routed_expert_hidden_size", 32),
        ("moe_intermediate_size", 32),
        ("max_position_embeddings", 32_768),
    ];
    let dir = tempfile::tempdir().unwrap();
    random_k3::write_like_tiny(dir.path(), 93, (3, 32), &[&changes, more_changes].concat())
        .unwrap();
    dir
}

/// Shown even where the test passes, since the manual quotes these counts.
#[expect(clippy::explicit_write, reason = "the test harness captures `eprintln!`")]
fn report(line: String) {
    writeln!(std::io::stderr(), "{line}").unwrap();
}

#[test]
fn a_token_of_93_layers_takes_few_launches_and_waits_and_no_change_of_residency() {
    check_a_tokens_counts(1, "K3", &narrow_k3(), 2500);
}

#[test]
fn a_token_of_k31_adds_eight_launches_for_each_indexer_and_no_wait() {
    let indexer = [("index_num_heads", 2), ("index_head_dim", 32), ("index_topk", 1)];
    check_a_tokens_counts(31, "K3.1", &narrow(&indexer), 2500 + 8 * 24);
}

fn check_a_tokens_counts(number: u32, name: &str, dir: &TempDir, most_launches: u64) {
    let (gpu, builder) = on(number, dir);
    // Most experts then arrive one by one, and every layer's are predicted twice.
    let drives = Emulation::new([EmulatedDrive::new().paced(8e6)]).unwrap();
    let builder = builder.storage(OpenOptions::default().emulate(drives));
    let model = builder.spine(Spine::Int8).expert_cache(2 << 20).open().unwrap();
    let mut sequence = run(&model, Feed::ids(model.sequence(), &[5])).0;
    for id in [6, 7, 8] {
        let read = (counts(&gpu), model.counters().expert_bytes).1;
        sequence = run(&model, Feed::ids(sequence, &[id])).0;
        let MetalCounts { launches, waits, residency_commits, wraps, fresh_bytes, .. } =
            counts(&gpu);
        report(format!(
            "a token of {name}: {launches} launches, {waits} waits, {fresh_bytes} fresh bytes"
        ));
        assert!(model.counters().expert_bytes - read > model.plan().expert_bytes / 8);
        assert!(launches <= most_launches && (180..=200).contains(&waits));
        assert_eq!((residency_commits, wraps), (0, 0));
    }
}

#[test]
fn a_long_prompt_of_93_layers_reuses_its_buffers() {
    let (dir, tokens) = (narrow_k3(), 20_000);
    let (gpu, builder) = on(2, &dir);
    gpu.simulator().unwrap().run_dry();
    let model = builder.spine(Spine::Int8).open().unwrap();
    let mut pass = model.pass([Feed::ids(model.sequence(), &prompt(tokens))]);
    counts(&gpu);
    while pass.layers_done() < model.layers() {
        pass.advance().unwrap();
    }
    let (MetalCounts { fresh_bytes, peak_bytes, .. }, planned) =
        (counts(&gpu), model.memory_for(tokens as usize, tokens as usize));
    report(format!(
        "a prompt: {fresh_bytes} fresh bytes, at most {peak_bytes} of {planned} planned"
    ));
    assert!(fresh_bytes <= 2 * planned);
    // A plan counts attention's scores and their sums apart, and they do not shrink with the width.
    let scores = 4 * 1024 * 2 * u64::from(tokens).next_multiple_of(512);
    assert!(peak_bytes <= planned + scores + scores / 8);
}

#[test]
fn the_weights_are_wired_before_the_first_prompt_with_many_slots_to_a_buffer() {
    let (gpu, builder) = on(3, fixture("tiny-k3"));
    let model = builder.open().unwrap();
    let wired = counts(&gpu).sets;
    assert_eq!(wired.len(), 2, "the spine and the slots");
    let slots = wired.iter().min_by_key(|set| set.len()).unwrap();
    assert!(slots.len() < 10 && slots.iter().sum::<usize>() as u64 >= model.plan().expert_cache);

    all_logits(&model, &[5, 6, 7]);
    let MetalCounts { residency_commits, wraps, .. } = counts(&gpu);
    assert_eq!((residency_commits, wraps), (0, 0));
    drop(model);
    assert!(counts(&gpu).sets.concat().is_empty());
}

#[test]
fn rows_of_an_image_whose_work_was_lost_are_neither_used_nor_remembered() {
    let (gpu, builder) = on(17, fixture("tiny-k3"));
    let (model, simulator) = (builder.open().unwrap(), gpu.simulator().unwrap());
    let prompt = images::prompt(&model, "", "palette.png");
    let expected = images::answer(&mut model.session(), &prompt, 1).1;
    // The tower has the first few command buffers.
    for after in 0..6 {
        assert!(model.forget_an_image());
        simulator.lose_after(after);
        assert_same_bits(&images::answer(&mut model.session(), &prompt, 1).1, &expected);
        assert!(!simulator.will_lose());
    }
}

#[test]
fn a_command_buffer_that_is_lost_anywhere_changes_no_bit() {
    let (ids, settings) = (prompt(3), Settings::default().max_new(3));
    for (number, name, step) in [(4, "tiny-k3", 13), (8, "tiny-granite-moe", 3)] {
        let (gpu, builder) = on(number, fixture(name));
        let (model, simulator) =
            (builder.expert_cache(0).open().unwrap(), gpu.simulator().unwrap());
        let expected = generate(&mut model.session(), &ids, &settings).1;
        let is_reached = |&after: &u64| {
            simulator.lose_after(after);
            assert_same_bits(&generate(&mut model.session(), &ids, &settings).1, &expected);
            !simulator.will_lose()
        };
        assert!((0..).step_by(step).take_while(is_reached).count() > 5);
    }
}

#[test]
fn a_loss_leaves_no_sequence_with_a_wrong_state() {
    let (gpu, builder) = on(5, fixture("tiny-k3"));
    let (model, ids) = (builder.open().unwrap(), prompt(70));
    let (simulator, expected) = (gpu.simulator().unwrap(), all_logits(&model, &ids));
    let goes_on = |sequence: deltafin_model::Sequence, len: usize| {
        assert_eq!(sequence.len(), len);
        let found = run(&model, Feed::ids(sequence, &ids[len..]).logits(70 - len)).1;
        assert_same_bits(&found, &expected[len..]);
    };
    let start = || {
        let mut sequence = run(&model, Feed::ids(model.sequence(), &ids[..60]).logits(0)).0;
        sequence.set_rollback_point();
        sequence
    };

    // While accepted drafts are replayed.
    let mut staged = run(&model, Feed::ids(start(), &ids[60..63]).stage(2)).0;
    simulator.lose_after(0);
    assert!(matches!(staged.commit(1), Err(Error::GpuLost(_))));
    goes_on(staged, 60);

    // While attention's entries move to a larger tensor, and in a pass that is parked meanwhile.
    let [mut parked, mut growing] = [(); 2].map(|()| model.pass([Feed::ids(start(), &ids[60..])]));
    parked.advance().unwrap();
    while growing.layers_done() < 3 {
        growing.advance().unwrap();
    }
    gpu.fence().unwrap();
    simulator.lose_after(0);
    for mut pass in [growing, parked] {
        assert!(matches!(pass.advance(), Err(Error::GpuLost(_))));
        goes_on(pass.abandon().remove(0), 60);
    }
}

#[test]
fn a_second_loss_in_a_row_is_an_error_after_which_the_model_still_works() {
    let (gpu, builder) = on(6, fixture("tiny-k3"));
    let (model, settings) = (builder.open().unwrap(), Settings::default().max_new(1));
    let (simulator, mut session) = (gpu.simulator().unwrap(), model.session());
    let mut generation = session.generate(&[5], &settings).unwrap();
    let mut steps = std::iter::repeat_with(|| {
        simulator.lose_after(0);
        generation.step()
    });
    let error = steps.by_ref().take(10).find_map(Result::err).unwrap().to_string();
    assert!(error.starts_with("the GPU has lost work: Impacting Interactivity; if"), "{error}");
    drop(generation);
    assert_eq!(generate(&mut session, &[5], &settings).0.len(), 1);
}

#[test]
fn the_cache_gives_way_if_work_is_lost_for_lack_of_resident_memory() {
    let dir = narrow_k3();
    let (gpu, builder) = on(7, &dir);
    let (model, settings) = (builder.open().unwrap(), Settings::default().max_new(1));
    let expected = generate(&mut model.session(), &[5], &settings).1;
    gpu.simulator().unwrap().limit_residency(0.98);
    assert_same_bits(&generate(&mut model.session(), &[5], &settings).1, &expected);
    assert_eq!(model.counters().gpu_shortages, 1);
}
