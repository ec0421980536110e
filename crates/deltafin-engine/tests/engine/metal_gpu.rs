//! Batching, cancellation and lost work on the simulated Metal.
#![cfg(feature = "host-run")]

use deltafin_kernels::{Gpu, Target};
use deltafin_model::Device;

use crate::*;

/// Each test has a GPU of its own. Without a cache, every slot is refilled as soon as it is free.
fn tiny_k3(number: u32) -> (Gpu, Model) {
    let target = Target::SimulatedMetal(number);
    let builder = Model::builder(fixture("tiny-k3")).device(Device::StandIn(target));
    (Gpu::open(target).unwrap(), builder.expert_cache(0).threads(1).open().unwrap())
}

#[test]
fn neighbours_drafts_snapshots_and_cancellations_change_no_bit() {
    let (_, model) = tiny_k3(1);
    let engine = Engine::builder(&model).prefix_cache(1 << 30).drafters(eager_dspark(&model));
    let engine = engine.start().unwrap();
    // The last two share a page, and the last is long enough for a pass of its own.
    let requests =
        [(0, 5), (2, 9), (1, 66), (1, 80)].map(|(seed, len)| raw(&model, ids(seed, len), 3));
    let mut asked = ask_together(&engine, requests.clone());
    for (index, events) in [(3, 3), (1, 2)] {
        asked[index].events.iter().take(events).for_each(drop);
        asked[index] = ask(&engine, requests[index].clone());
    }
    for (asked, request) in asked.into_iter().zip(requests) {
        assert_same(&asked.wait(), &cold(&model, request));
    }
}

#[test]
fn every_answer_of_a_batch_goes_on_after_a_lost_command_buffer() {
    let (gpu, model) = tiny_k3(2);
    let requests = [0, 1].map(|seed| raw(&model, ids(seed, 4), 3));
    let (simulator, expected) =
        (gpu.simulator().unwrap(), requests.clone().map(|it| cold(&model, it)));
    for after in [0, 25, 50, 75] {
        let engine = Engine::builder(&model).drafters(eager_dspark(&model)).start().unwrap();
        simulator.lose_after(after);
        for (asked, expected) in ask_together(&engine, requests.clone()).into_iter().zip(&expected)
        {
            assert_same(&asked.wait(), expected);
        }
        assert!(!simulator.will_lose());
    }
}
