//! The cache's decisions, with reads that take no time.

use deltafin_io::{JobProgress, Priority};

use super::bank::wanted;
use crate::planner::{Command, End, Planner, Take};
use crate::{Delivery, Depth, ExpertUse, Usage};

const LAYERS: usize = 4;
const EXPERTS: usize = 64;

fn planner(capacity: usize) -> Planner {
    Planner::new(Usage::new(0..LAYERS, EXPERTS), capacity, 16)
}

/// Finishes every read, and returns the experts that were prefetched.
fn finish_reads(planner: &mut Planner) -> Vec<usize> {
    let mut prefetched = Vec::new();
    while let Some(command) = planner.next_command() {
        if let Command::Start(key, priority) = command {
            prefetched.extend((priority == Priority::Prefetch).then_some(key % EXPERTS));
            planner.ended(key, End::Read);
        }
    }
    prefetched
}

/// Serves a request, and returns its hits.
fn serve(planner: &mut Planner, layer: usize, wanted: &[ExpertUse]) -> u64 {
    let before = planner.counts().hits;
    let claim = planner.request(layer, wanted, |_| JobProgress::default());
    loop {
        finish_reads(planner);
        let Take::Ready(batch) = planner.take(claim, Delivery::InOrder) else {
            panic!("no read is in flight")
        };
        if batch.is_empty() {
            planner.close(claim);
            return planner.counts().hits - before;
        }
        batch.into_iter().for_each(|key| planner.release(key));
    }
}

fn pass(planner: &mut Planner, wanted: &[ExpertUse]) -> u64 {
    (0..LAYERS).map(|layer| serve(planner, layer, wanted)).sum()
}

/// A prompt that uses every expert, and `favourites` most.
fn prompt(favourites: &[usize]) -> Vec<ExpertUse> {
    let rows = |expert| if favourites.contains(&expert) { 90 } else { 20 + expert % 7 };
    (0..EXPERTS).map(|expert| ExpertUse { expert, rows: rows(expert) }).collect()
}

#[test]
fn a_cache_smaller_than_one_token_still_hits_with_all_that_it_holds() {
    let mut planner = planner(10);
    let hits = [0; 5].map(|_| pass(&mut planner, &wanted(&[1, 2, 3, 4])));
    assert_eq!(hits[0], 0);
    assert!(hits[1..].iter().all(|&hits| hits >= 10 - 4), "{hits:?}");
}

#[test]
fn prefill_warms_an_empty_cache_with_its_most_used_experts_in_every_layer() {
    let mut planner = planner(3 * LAYERS);
    pass(&mut planner, &prompt(&[5, 30, 63]));
    assert_eq!(pass(&mut planner, &wanted(&[5, 30, 63])), 12);
}

#[test]
fn neither_prefill_nor_wide_drafts_flush_what_decode_uses() {
    let (mut planner, hot) = (planner(4 * LAYERS), wanted(&[7, 8, 9, 10]));
    (0..40).for_each(|_| _ = pass(&mut planner, &hot));
    for start in 20..24 {
        pass(&mut planner, &prompt(&[40, 41]));
        let draft: Vec<_> =
            (start..start + 30).map(|expert| ExpertUse { expert, rows: 1 + expert % 2 }).collect();
        pass(&mut planner, &draft);
    }
    assert_eq!(pass(&mut planner, &hot), 16);
}

#[test]
fn a_new_topic_takes_the_cache_over() {
    let mut planner = planner(2 * LAYERS);
    (0..500).for_each(|_| _ = pass(&mut planner, &wanted(&[0, 1])));
    assert!((0..100).any(|_| pass(&mut planner, &wanted(&[2, 3])) == 8));
}

#[test]
fn counts_from_earlier_runs_keep_an_expert_through_a_few_tokens_without_it() {
    let mut usage = Usage::new(0..1, EXPERTS);
    usage.add(0, 9, 100.0);
    let mut planner = Planner::new(usage, 2, 4);
    let hits = [9, 1, 2, 3, 9].map(|expert| serve(&mut planner, 0, &wanted(&[expert])));
    assert_eq!(hits, [0, 0, 0, 0, 1]);
}

/// Prefetches for layer 1 if the planner wants it, then asks for `right`. Returns the prefetches, if it predicted.
fn predict(planner: &mut Planner, prediction: &[usize], right: &[usize]) -> Option<Vec<usize>> {
    serve(planner, 0, &wanted(&[0]));
    let prefetched = planner.wants_prediction(1).then(|| {
        planner.prefetch(1, prediction);
        finish_reads(planner)
    });
    serve(planner, 1, &wanted(right));
    prefetched
}

#[test]
fn only_the_ranks_that_prove_right_are_read() {
    let mut planner = planner(0);
    let last =
        (0..30).map(|_| predict(&mut planner, &[4, 5, 6, 7], &[4, 6])).collect::<Vec<_>>().pop();
    assert_eq!(last, Some(Some(vec![4, 6])));
}

#[test]
fn prefetch_backs_off_where_it_is_wrong_and_returns_when_a_probe_is_right() {
    let mut planner = planner(0);
    (0..60).for_each(|_| _ = predict(&mut planner, &[4, 5], &[8, 9]));
    let probes: Vec<_> = (0..64).filter_map(|_| predict(&mut planner, &[4, 5], &[8, 9])).collect();
    assert_eq!(probes, [[0usize; 0]; 4]);
    (0..200).for_each(|_| _ = predict(&mut planner, &[4, 5], &[4, 5]));
    assert!((0..16).all(|_| predict(&mut planner, &[4, 5], &[4, 5]) == Some(vec![4, 5])));
}

#[test]
fn no_predictions_are_wanted_where_everything_hits() {
    let mut planner = planner(8);
    (0..60).for_each(|_| _ = predict(&mut planner, &[4, 5], &[4, 5]));
    assert!((0..32).all(|_| predict(&mut planner, &[4, 5], &[4, 5]).is_none()));
}

#[test]
fn a_request_promotes_the_right_prefetches_and_cancels_the_wrong_ones() {
    let mut planner = planner(0);
    planner.prefetch(0, &[3, 4]);
    planner.request(0, &wanted(&[4, 5]), |_| JobProgress::default());
    let commands: Vec<_> = std::iter::from_fn(|| planner.next_command()).collect();
    let prefetches = [3, 4].map(|key| Command::Start(key, Priority::Prefetch));
    assert_eq!(commands[..2], prefetches);
    assert_eq!(
        commands[2..],
        [Command::Promote(4), Command::Cancel(3), Command::Start(5, Priority::Demand)]
    );
}

#[test]
fn a_prefetch_is_dropped_once_its_layer_has_passed() {
    let mut planner = planner(0);
    planner.prefetch(1, &[3]);
    finish_reads(&mut planner);
    planner.request(2, &[], |_| JobProgress::default());
    assert_eq!(planner.next_command(), Some(Command::Free(EXPERTS + 3)));
}

#[test]
fn a_long_pass_reads_a_whole_layer_ahead_into_a_full_cache_and_gives_it_back_when_asked() {
    let all: Vec<_> = (0..EXPERTS).collect();
    for (depth, ahead) in [(Depth::Ring, 12), (Depth::Cache, EXPERTS)] {
        let mut planner = planner(EXPERTS);
        serve(&mut planner, 0, &prompt(&[]));
        planner.set_depth(depth);
        planner.prefetch(1, &all);
        assert_eq!(finish_reads(&mut planner).len(), ahead);
        planner.set_capacity(3);
        assert_eq!(planner.cached(), 3);
    }
}

#[test]
fn a_kept_layer_is_read_once_however_good_the_rest_of_the_cache_is() {
    let mut planner = planner(EXPERTS + 2);
    pass(&mut planner, &wanted(&[1, 2, 3, 4]));
    planner.set_depth(Depth::Keeping(2));
    let hits = [0; 3].map(|_| serve(&mut planner, 2, &prompt(&[])));
    assert_eq!(hits, [4, 64, 64]);
    planner.set_capacity(3);
    assert_eq!(planner.cached(), 3);
}
