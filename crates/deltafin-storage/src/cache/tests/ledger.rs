//! The cache's decisions, with reads that take no time.

use deltafin_io::{Headway, Priority};

use super::bank::wanted;
use crate::cache::ledger::{Command, End, Ledger, Take};
use crate::cache::{Order, Usage, Wanted};

const LAYERS: usize = 4;
const EXPERTS: usize = 64;

fn ledger(capacity: usize) -> Ledger {
    Ledger::new(Usage::new(0..LAYERS, EXPERTS), capacity, 16)
}

/// Finishes every read, and returns the experts that were guessed.
fn finish_reads(ledger: &mut Ledger) -> Vec<usize> {
    let mut guessed = Vec::new();
    while let Some(command) = ledger.next_command() {
        if let Command::Start(key, priority) = command {
            guessed.extend((priority == Priority::Guess).then_some(key % EXPERTS));
            ledger.ended(key, End::Read);
        }
    }
    guessed
}

/// Serves a request, and returns its hits.
fn serve(ledger: &mut Ledger, layer: usize, wanted: &[Wanted]) -> u64 {
    let before = ledger.counts().hits;
    let claim = ledger.request(layer, wanted, |_| Headway::default());
    loop {
        finish_reads(ledger);
        let Take::Ready(batch) = ledger.take(claim, Order::Listed) else {
            panic!("no read is in flight")
        };
        if batch.is_empty() {
            ledger.close(claim);
            return ledger.counts().hits - before;
        }
        batch.into_iter().for_each(|key| ledger.release(key));
    }
}

fn pass(ledger: &mut Ledger, wanted: &[Wanted]) -> u64 {
    (0..LAYERS).map(|layer| serve(ledger, layer, wanted)).sum()
}

/// A prompt that uses every expert, and `favourites` most.
fn prompt(favourites: &[usize]) -> Vec<Wanted> {
    let rows = |expert| if favourites.contains(&expert) { 90 } else { 20 + expert % 7 };
    (0..EXPERTS).map(|expert| Wanted { expert, rows: rows(expert) }).collect()
}

#[test]
fn a_cache_smaller_than_one_token_still_hits_with_all_that_it_holds() {
    let mut ledger = ledger(10);
    let hits = [0; 5].map(|_| pass(&mut ledger, &wanted(&[1, 2, 3, 4])));
    assert_eq!(hits[0], 0);
    assert!(hits[1..].iter().all(|&hits| hits >= 10 - 4), "{hits:?}");
}

#[test]
fn prefill_warms_an_empty_cache_with_its_most_used_experts_in_every_layer() {
    let mut ledger = ledger(3 * LAYERS);
    pass(&mut ledger, &prompt(&[5, 30, 63]));
    assert_eq!(pass(&mut ledger, &wanted(&[5, 30, 63])), 12);
}

#[test]
fn neither_prefill_nor_wide_drafts_flush_what_decode_uses() {
    let (mut ledger, hot) = (ledger(4 * LAYERS), wanted(&[7, 8, 9, 10]));
    (0..40).for_each(|_| _ = pass(&mut ledger, &hot));
    for start in 20..24 {
        pass(&mut ledger, &prompt(&[40, 41]));
        let draft: Vec<_> =
            (start..start + 30).map(|expert| Wanted { expert, rows: 1 + expert % 2 }).collect();
        pass(&mut ledger, &draft);
    }
    assert_eq!(pass(&mut ledger, &hot), 16);
}

#[test]
fn a_new_topic_takes_the_cache_over() {
    let mut ledger = ledger(2 * LAYERS);
    (0..500).for_each(|_| _ = pass(&mut ledger, &wanted(&[0, 1])));
    assert!((0..100).any(|_| pass(&mut ledger, &wanted(&[2, 3])) == 8));
}

#[test]
fn counts_from_earlier_runs_keep_an_expert_through_a_few_tokens_without_it() {
    let mut usage = Usage::new(0..1, EXPERTS);
    usage.add(0, 9, 100.0);
    let mut ledger = Ledger::new(usage, 2, 4);
    let hits = [9, 1, 2, 3, 9].map(|expert| serve(&mut ledger, 0, &wanted(&[expert])));
    assert_eq!(hits, [0, 0, 0, 0, 1]);
}

/// Hints layer 1 if the ledger wants it, then asks for `right`. Returns the guesses, if it hinted.
fn guess(ledger: &mut Ledger, hint: &[usize], right: &[usize]) -> Option<Vec<usize>> {
    serve(ledger, 0, &wanted(&[0]));
    let guessed = ledger.wants_hints(1).then(|| {
        ledger.hint(1, hint);
        finish_reads(ledger)
    });
    serve(ledger, 1, &wanted(right));
    guessed
}

#[test]
fn only_the_ranks_that_prove_right_are_read() {
    let mut ledger = ledger(0);
    let last =
        (0..30).map(|_| guess(&mut ledger, &[4, 5, 6, 7], &[4, 6])).collect::<Vec<_>>().pop();
    assert_eq!(last, Some(Some(vec![4, 6])));
}

#[test]
fn lookahead_backs_off_where_it_is_wrong_and_returns_when_a_probe_is_right() {
    let mut ledger = ledger(0);
    (0..60).for_each(|_| _ = guess(&mut ledger, &[4, 5], &[8, 9]));
    let probes: Vec<_> = (0..64).filter_map(|_| guess(&mut ledger, &[4, 5], &[8, 9])).collect();
    assert_eq!(probes, [[0usize; 0]; 4]);
    (0..200).for_each(|_| _ = guess(&mut ledger, &[4, 5], &[4, 5]));
    assert!((0..16).all(|_| guess(&mut ledger, &[4, 5], &[4, 5]) == Some(vec![4, 5])));
}

#[test]
fn no_hints_are_wanted_where_everything_hits() {
    let mut ledger = ledger(8);
    (0..60).for_each(|_| _ = guess(&mut ledger, &[4, 5], &[4, 5]));
    assert!((0..32).all(|_| guess(&mut ledger, &[4, 5], &[4, 5]).is_none()));
}

#[test]
fn a_request_promotes_the_right_guesses_and_cancels_the_wrong_ones() {
    let mut ledger = ledger(0);
    ledger.hint(0, &[3, 4]);
    ledger.request(0, &wanted(&[4, 5]), |_| Headway::default());
    let commands: Vec<_> = std::iter::from_fn(|| ledger.next_command()).collect();
    let guesses = [3, 4].map(|key| Command::Start(key, Priority::Guess));
    assert_eq!(commands[..2], guesses);
    assert_eq!(
        commands[2..],
        [Command::Promote(4), Command::Cancel(3), Command::Start(5, Priority::Demand)]
    );
}

#[test]
fn a_guess_is_dropped_once_its_layer_has_passed() {
    let mut ledger = ledger(0);
    ledger.hint(1, &[3]);
    finish_reads(&mut ledger);
    ledger.request(2, &[], |_| Headway::default());
    assert_eq!(ledger.next_command(), Some(Command::Free(EXPERTS + 3)));
}
