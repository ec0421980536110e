//! The choice of drafter and length, against a model of time instead of a clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use deltafin_model::Result;
use deltafin_spec::{DraftLength, DraftRequest, DraftToken, Drafter, Drafters, Effort, PassCosts};

use crate::Oracle;

/// The seconds of a pass, by its rows: bound by K3's expert reads, by compute, and by neither.
const MACHINES: [fn(f64) -> f64; 3] =
    [|rows| rows.powf(0.72), |rows| 0.4 + 0.6 * rows, |rows| 0.95 + 0.05 * rows];

/// A number in `[0, 1)` that depends on `key` alone.
fn luck(key: usize) -> f64 {
    let z = (key as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    ((z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 11) as f64 / 2f64.powi(53)
}

/// The right token is always 1. The drafter's confidence says nothing.
fn right_at(chance: impl Fn(usize) -> f64 + Send) -> impl Drafter {
    Oracle(move |at| DraftToken { id: (luck(at) < chance(at)).into(), confidence: 0.7 })
}

/// The speed over plain decoding's, with passes that vary by a tenth.
fn speed(drafters: Drafters, machine: fn(f64) -> f64, count: usize) -> f64 {
    speed_after(1.0, drafters, machine, count)
}

/// The same where the first pass takes `first` times as long.
fn speed_after(first: f64, mut drafters: Drafters, machine: fn(f64) -> f64, count: usize) -> f64 {
    let (mut costs, mut tokens, mut seconds) = (PassCosts::default(), vec![1], 0.0);
    drafters.begin(&tokens, &[]);
    while tokens.len() <= count {
        let draft = drafters.draft(&tokens, count - tokens.len(), |_| true, (&costs, 1));
        let (rows, noise) = (1 + draft.ids.len(), 0.9 + 0.2 * luck(tokens.len() << 20));
        let usual = machine(rows as f64) * if tokens.len() == 1 { first } else { 1.0 };
        let took = Duration::from_secs_f64(usual * noise);
        costs.record(rows, took);
        drafters.target_worked(took);
        seconds += usual;
        let accepted = draft.ids.iter().take_while(|&&id| id == 1).count();
        drafters.record(&draft, draft.ids.len(), accepted);
        tokens.resize(tokens.len() + accepted + 1, 1);
    }
    count as f64 / seconds
}

#[test]
fn auto_is_near_the_best_fixed_length_and_never_much_below_plain() {
    for (kind, machine) in MACHINES.into_iter().enumerate() {
        for chance in [0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.97, 1.0] {
            let with = |length| {
                speed(
                    Drafters::default().with(right_at(move |_| chance)).draft_length(length),
                    machine,
                    1000,
                )
            };
            let fixed =
                [0, 1, 2, 3, 5, 7, 15, 31, 63].map(|length| with(DraftLength::Fixed(length)));
            let (auto, best) = (with(DraftLength::Auto), fixed.into_iter().fold(0.0, f64::max));
            assert!(
                auto >= 0.97 && auto >= 0.9 * best,
                "machine {kind} at {chance}: {auto} of {best}"
            );
        }
    }
}

#[test]
fn a_copy_that_keeps_being_right_grows_to_the_widest_draft() {
    let with = |length| {
        speed(Drafters::default().with(right_at(|_| 1.0)).draft_length(length), MACHINES[0], 8000)
    };
    let [narrow, widest] = [63, 191].map(|length| with(DraftLength::Fixed(length)));
    let auto = with(DraftLength::Auto);
    assert!(auto > 1.2 * narrow && auto > 0.9 * widest, "{auto} between {narrow} and {widest}");
}

#[test]
fn a_bad_first_draft_does_not_keep_a_good_drafter_out_of_a_short_answer() {
    let with = |length| {
        let unlucky = Oracle(|at| DraftToken { id: (at % 6 != 2).into(), confidence: 0.85 });
        speed(Drafters::default().with(unlucky).draft_length(length), MACHINES[1], 96)
    };
    let best = [1, 3, 7, 15]
        .map(|length| with(DraftLength::Fixed(length)))
        .into_iter()
        .fold(0.0, f64::max);
    let auto = with(DraftLength::Auto);
    assert!(auto >= 0.9 * best, "{auto} of {best}");
}

#[test]
fn a_slow_first_pass_does_not_keep_the_drafts_narrow() {
    // As measured on the K3 slice.
    let slice = |rows: f64| (0.75 + 0.425 * rows).max(0.4 + 0.5125 * rows).min(rows);
    let with = |length| {
        let steady = Oracle(|at| {
            let is_right = ((at + 2) as f64 * 0.618_034).fract() < 0.8;
            DraftToken { id: is_right.into(), confidence: 0.8 }
        });
        speed_after(1.35, Drafters::default().with(steady).draft_length(length), slice, 96)
    };
    let best = [1, 3, 7, 15]
        .map(|length| with(DraftLength::Fixed(length)))
        .into_iter()
        .fold(0.0, f64::max);
    let auto = with(DraftLength::Auto);
    assert!(auto >= 0.93 * best, "{auto} of {best}");
}

#[test]
fn drafting_comes_back_after_a_bad_stretch_and_the_better_drafter_is_used() {
    let late = || right_at(|at| if at < 200 { 0.0 } else { 1.0 });
    assert!(speed(Drafters::default().with(late()), MACHINES[0], 1000) > 1.7);
    let two = Drafters::default().with(right_at(|_| 0.4)).with(right_at(|_| 1.0));
    assert!(speed(two, MACHINES[0], 1000) > 2.5);
}

/// Says that a draft takes a fifth of a pass, and counts how often it is asked.
struct Costly<D>(D, Arc<AtomicUsize>);

impl<D: Drafter> Drafter for Costly<D> {
    fn name(&self) -> &str {
        "costly"
    }

    fn propose(&mut self, request: DraftRequest<'_>) -> Result<Vec<DraftToken>> {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.propose(request)
    }

    fn effort(&self, _tokens: &[u32]) -> Effort {
        Effort::new(0.0, 0.2)
    }
}

#[test]
fn a_costly_drafter_is_only_probed_while_it_is_wrong_and_taken_back_when_it_is_right() {
    let asked = Arc::new(AtomicUsize::new(0));
    let wrong = Costly(right_at(|_| 0.0), asked.clone());
    assert!(speed(Drafters::default().with(wrong), MACHINES[0], 1000) > 0.99);
    assert!((20..=60).contains(&asked.load(Ordering::Relaxed)), "{asked:?}");

    let late = Costly(right_at(|at| if at < 200 { 0.0 } else { 1.0 }), asked);
    assert!(speed(Drafters::default().with(late), MACHINES[0], 1000) > 1.5);
}

#[test]
fn a_costly_drafter_that_is_sure_and_wrong_spoils_no_short_answer() {
    for count in [8, 16, 32, 64, 128] {
        let boaster = Costly(Oracle(|_| DraftToken { id: 0, confidence: 0.75 }), Arc::default());
        let speed = speed(Drafters::default().with(boaster), MACHINES[0], count);
        assert!(speed >= 0.97, "{speed} over {count} tokens");
    }
}
