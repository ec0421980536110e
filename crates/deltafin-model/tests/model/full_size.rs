//! The real model's names and sizes, on sparse files: what tiny models hide.

use std::path::Path;

use deltafin_model::internal::Vram;
use deltafin_model::{Device, Error, Model, Plan, Spine};
use deltafin_storage::OpenOptions;
use deltafin_storage::synthetic::Shape;

const GIB: u64 = 1 << 30;

#[test]
fn real_k3_is_planned_for_machines_from_16_to_256_gib() {
    let dir = tempfile::tempdir().unwrap();
    deltafin_tests::full_size::write(dir.path()).unwrap();
    assert!(
        Model::builder(&dir).plan_for(GIB << 7).unwrap_err().to_string().contains("has a hole")
    );
    let builder = || Model::builder(&dir).storage(OpenOptions::default().allow_zeros()).threads(16);
    let plan = |spine, available| builder().device(Device::Cpu).spine(spine).plan_for(available);

    for machine in [16, 32, 64, 128] {
        let budget = machine * GIB * 3 / 4;
        let plan = plan(Spine::Auto, budget).unwrap();
        println!("{machine} GiB\n{plan}");
        assert_eq!((plan.spine, plan.expert_bytes), (Spine::Int8, 1_446_456_066_048));
        assert!(
            (55_500_000_000..55_700_000_000).contains(&(plan.spine_resident + plan.spine_streamed))
        );
        assert_eq!(plan.spine_streamed == 0, machine == 128);
        assert!(
            (budget - 4 * GIB..budget - GIB).contains(&(plan.spine_resident + plan.expert_cache))
        );
        assert!(plan.max_context >= 16_384);
        if machine == 128 {
            assert!(
                plan.max_context as u64 * 55_296 > plan.expert_cache,
                "the cache gives way to context"
            );
            assert!(plan.pass_bytes(8192) < 4 * GIB, "{}", plan.pass_bytes(8192));
        }
    }
    let long = builder().context(100_000).plan_for(24 * GIB).unwrap();
    assert!(long.max_context as u64 * 55_296 > 100_000 * 55_296 + long.pass_bytes(8192));
    assert_eq!(plan(Spine::Bf16, 192 * GIB).unwrap().spine_streamed, 0);
    assert!(
        matches!(plan(Spine::Auto, 2 * GIB), Err(Error::Memory { needed, .. }) if needed < 5 * GIB)
    );
}

#[test]
fn long_prompts_take_few_passes_on_the_machines_that_people_own() {
    let dir = tempfile::tempdir().unwrap();
    deltafin_tests::full_size::write(dir.path()).unwrap();
    let builder = || Model::builder(&dir).storage(OpenOptions::default().allow_zeros()).threads(16);
    let card = |gib| Some(Vram { bytes: gib * GIB, granule: 2 << 20, margin: 512 << 20 });
    for (machine, plan) in [
        ("a Mac", builder().plan_for_gpu(96 * GIB, None)),
        ("a laptop", builder().device(Device::Cpu).plan_for(48 * GIB)),
        ("a laptop's GPU", builder().plan_for_gpu(48 * GIB, None)),
        ("a 24 GB card", builder().plan_for_gpu(48 * GIB, card(23))),
    ] {
        let plan = plan.unwrap();
        let passes = [20_000, 100_000, 128_000].map(|tokens| plan.passes(tokens).unwrap().len());
        assert!(passes[0] == 1 && passes[1] <= 3, "{machine} takes {passes:?}");
    }

    let large = builder().plan_for_gpu(96 * GIB, card(79)).unwrap();
    let [pass] = large.passes(20_000).unwrap()[..] else { panic!("one pass was not enough") };
    assert_eq!((pass.chunks, pass.streamed_spine), (1, 0));
}

#[test]
fn real_k31_is_planned_with_its_indexers_in_bf16_and_their_keys_in_its_context() {
    let [k3, k31] = [Shape::K3, Shape::K31].map(|shape| {
        let dir = tempfile::tempdir().unwrap();
        deltafin_tests::full_size::write_as(&shape, dir.path()).unwrap();
        // The released file, where it is at hand.
        if let Some(data) = std::env::var_os("DELTAFIN_TEST_DATA").filter(|_| shape == Shape::K31) {
            let config = std::fs::read(Path::new(&data).join("k3-real/k3.1/config.json")).unwrap();
            std::fs::write(dir.path().join("config.json"), config).unwrap();
        }
        let builder =
            || Model::builder(&dir).storage(OpenOptions::default().allow_zeros()).threads(16);
        let card = Vram { bytes: 23 * GIB, granule: 2 << 20, margin: 512 << 20 };
        for plan in
            [builder().plan_for_gpu(96 * GIB, None), builder().plan_for_gpu(48 * GIB, Some(card))]
        {
            assert_eq!(plan.unwrap().passes(20_000).unwrap().len(), 1);
        }
        builder().device(Device::Cpu).plan_for(48 * GIB).unwrap()
    });
    let spine = |plan: &Plan| plan.spine_resident + plan.spine_streamed;
    // All of their tensors but the norms.
    assert_eq!(spine(&k31) - spine(&k3), 357_052_416 - 24 * 2 * 256);
    let contexts = k31.max_context as f64 * 67_584.0 / (k3.max_context as f64 * 55_296.0);
    assert!((0.98..1.0).contains(&contexts), "{contexts}");
}
