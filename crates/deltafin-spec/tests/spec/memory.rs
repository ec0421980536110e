//! Drafters live within the target's budget, and never take a context from it.

use deltafin_model::{DSpark, DraftModel, Error, Model, Settings, Spine};
use deltafin_spec::{DSparkDrafter, DraftLength, Drafters, Session, TextDrafter};

use crate::{all_knowing, assert_same, drafted, fixture, plain};

/// Tiny K3 with `extra` bytes beyond the least that it runs in.
fn k3_with(extra: u64, set_aside: u64) -> Model {
    let builder = || Model::builder(fixture("tiny-k3")).threads(2);
    let Err(Error::Memory { needed, .. }) = builder().plan_for(0) else { panic!() };
    builder().ram(needed + extra).set_aside(set_aside).open().unwrap()
}

#[test]
fn a_drafter_needs_room_in_the_budget_and_gives_it_back() {
    let (dir, bytes) = (fixture("tiny-qwen3"), DraftModel::memory(&fixture("tiny-qwen3")).unwrap());
    let cramped = k3_with(0, bytes);
    assert!(matches!(TextDrafter::open(&cramped, &dir), Err(Error::Memory { .. })));
    let dspark = DSpark::open(&cramped, &fixture("tiny-dspark"), Spine::Auto);
    assert!(matches!(dspark, Err(Error::Memory { .. })));

    let room_for_one = k3_with(bytes + bytes / 2, bytes);
    let first = TextDrafter::open(&room_for_one, &dir).unwrap();
    assert!(matches!(TextDrafter::open(&room_for_one, &dir), Err(Error::Memory { .. })));
    drop(first);
    assert!(TextDrafter::open(&room_for_one, &dir).is_ok());
}

#[test]
fn a_context_that_needs_a_drafters_memory_gets_it() {
    let bytes = DSpark::memory(&fixture("tiny-dspark"), Spine::Auto).unwrap();
    let model = k3_with(bytes + (1 << 20), bytes);
    let settings = Settings::default().max_new(3);
    let prompt: Vec<_> = (0..model.max_context() as u32 * 2 / 3).map(|at| at % 700).collect();
    let expected = plain(&mut model.session(), &prompt, &settings);

    let dspark = DSpark::open(&model, &fixture("tiny-dspark"), Spine::Auto).unwrap();
    let drafters =
        Drafters::default().with(DSparkDrafter::new(&dspark)).draft_length(DraftLength::Eager);
    drop(dspark);
    let mut session = Session::new(&model, drafters);
    assert!(drafted(&mut session, &[701], &settings).1.drafts_proposed > 0);
    let (answer, stats) = drafted(&mut session, &prompt, &settings);
    assert_same(&answer, &expected);
    assert_eq!(stats.drafts_proposed, 0);
}

#[test]
fn a_block_is_narrowed_to_the_memory_that_there_is() {
    let (model, settings) = (k3_with(100 << 10, 0), Settings::default().max_new(40));
    let expected = plain(&mut model.session(), &[375], &settings);
    let mut session =
        all_knowing(&model, [&[375], &expected.ids[..]].concat(), DraftLength::Fixed(63));
    let (answer, stats) = drafted(&mut session, &[375], &settings);
    assert_same(&answer, &expected);
    assert!(stats.verify_passes > 1 && stats.drafts_accepted == stats.drafts_proposed);
}
