use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;

use deltafin_cache::{CacheOptions, ExpertCache};

use super::replay::replay;
use super::*;
use crate::random::Random;
use crate::{ExpertSpec, testing};

const RATES: [f64; 4] = [13.6e9, 7.1e9, 7.1e9, 5.7e9];
/// One cached expert in every layer of K3, in gigabytes.
const SLOT_GB: f64 = 1.614;

fn k3(layers: usize) -> ExpertSpec {
    ExpertSpec::k3(1..1 + layers, 896, 3584, 3072)
}

fn routes(layers: usize, prompt: usize, generated: usize) -> Routes {
    Routes::generate(&k3(layers), 16, prompt, generated).unwrap()
}

/// The cache that gives each of the routes' layers what `gb` gives each of K3's.
fn cache_like(routes: &Routes, gb: f64) -> u64 {
    (gb * 1e9 * routes.layers.len() as f64 / 92.0) as u64
}

fn mean(values: impl Iterator<Item = usize>) -> f64 {
    let (sum, count) = values.fold((0, 0), |(sum, count), value| (sum + value, count + 1));
    sum as f64 / count as f64
}

/// The mean number of distinct experts in a sliding window.
fn union(routes: &Routes, width: usize) -> f64 {
    let starts = || (0..=routes.positions - width).step_by(width.div_ceil(12));
    let layer = |layer| starts().map(move |at| routes.wanted(layer, at..at + width).len());
    mean((0..routes.layers.len()).flat_map(layer))
}

/// The share of a position's experts that were also chosen `lag` positions earlier.
fn reuse(routes: &Routes, lag: usize) -> f64 {
    let again = |layer, at: usize| {
        let earlier = routes.picks(layer, at - lag..at - lag + 1);
        routes.picks(layer, at..at + 1).iter().filter(|pick| earlier.contains(pick)).count()
    };
    let layer = |layer| (lag..routes.positions).map(move |at| again(layer, at));
    mean((0..routes.layers.len()).flat_map(layer)) / 16.0
}

/// The hit rate from position `from` on, of one LRU cache for each layer.
fn lru(routes: &Routes, gb: f64, from: usize) -> f64 {
    let layer = |layer| {
        let mut held: Vec<u32> = Vec::new();
        (0..routes.positions).map(move |at| {
            let picks = routes.picks(layer, at..at + 1);
            let before = held.len();
            held.retain(|expert| !picks.contains(expert));
            let hits = before - held.len();
            held.splice(..0, picks.iter().copied());
            held.truncate((gb / SLOT_GB).round() as usize);
            hits
        })
    };
    mean((0..routes.layers.len()).flat_map(|index| layer(index).skip(from))) / 16.0
}

#[test]
fn generated_routes_repeat_and_spread_as_k3s_are_reported_to() {
    let routes = routes(8, 0, 1600);
    for (lag, reported) in [(1, 0.343), (2, 0.234), (4, 0.130), (8, 0.094)] {
        let found = reuse(&routes, lag);
        assert!((found - reported).abs() < 0.04, "reuse at {lag}: {found}");
    }
    let unions = [
        (2, 26.5),
        (4, 44.0),
        (8, 75.0),
        (32, 190.0),
        (270, 588.0),
        (512, 670.0),
        (618, 695.0),
        (1533, 769.0),
    ];
    for (width, reported) in unions {
        let found = union(&routes, width);
        assert!((found / reported - 1.0).abs() < 0.06, "union of {width}: {found}");
    }
}

#[test]
fn generated_routes_give_the_reported_hit_rates_under_lru() {
    let routes = routes(12, 0, 320);
    let reported = [(32.0, 0.40), (64.0, 0.50), (77.0, 0.54), (103.0, 0.58), (129.0, 0.62)];
    for (gb, reported) in
        reported.into_iter().chain([(157.0, 0.65), (194.0, 0.68), (258.0, 0.73), (323.0, 0.77)])
    {
        let found = lru(&routes, gb, 0);
        assert!((found - reported).abs() < 0.03, "{gb} GB: {found}");
    }
}

#[test]
fn generated_predictions_recall_what_the_early_router_is_reported_to() {
    let (routes, mut random) = (routes(1, 0, 400), Random(2));
    let recalled = |at: usize| {
        let prediction: HashSet<_> =
            routes.prefetch(0, at..at + 1, &mut random).into_iter().collect();
        routes
            .picks(0, at..at + 1)
            .iter()
            .filter(|&&pick| prediction.contains(&(pick as usize)))
            .count()
    };
    assert!((0.59..0.70).contains(&(mean((0..400).map(recalled)) / 16.0)));
}

fn real_routes() -> Routes {
    let data = PathBuf::from(std::env::var_os("DELTAFIN_TEST_DATA").unwrap());
    let packed = File::open(data.join("k3-routes/routes-12-tokens.jsonl.gz")).unwrap();
    let mut trace = tempfile::NamedTempFile::new().unwrap();
    std::io::copy(&mut flate2::read::GzDecoder::new(packed), &mut trace).unwrap();
    Routes::from_trace(&trace, &k3(92), 16).unwrap()
}

#[test]
#[ignore = "needs K3's real routes under $DELTAFIN_TEST_DATA"]
fn reference_generated_routes_resemble_real_ones_and_project_alike() {
    let (real, generated) = (real_routes(), routes(92, 1, 11));
    assert_eq!((real.prompt, real.positions), (1, 12));
    assert!((reuse(&real, 1) - 0.343).abs() < 0.001 && (union(&real, 8) - 75.5).abs() < 0.1);
    for lag in [1, 2, 4, 8] {
        assert!((reuse(&real, lag) - reuse(&generated, lag)).abs() < 0.04, "reuse at {lag}");
    }
    for width in [2, 4, 8] {
        assert!(
            (union(&generated, width) / union(&real, width) - 1.0).abs() < 0.06,
            "union of {width}"
        );
    }
    for gb in [8, 16, 25, 64] {
        let rig = Rig::new(&RATES).cache_bytes(gb * 1_000_000_000);
        let [real, generated] = [&real, &generated].map(|routes| project(routes, &rig).unwrap());
        let speeds = real.decode_tokens_per_second / generated.decode_tokens_per_second;
        assert!((speeds - 1.0).abs() < 0.1, "{gb} GB: {real:?} and {generated:?}");
    }
}

#[test]
fn the_policy_beats_the_reported_lfu_and_keeps_up_with_an_lru_for_each_layer() {
    let routes = routes(24, 0, 256);
    for (gb, least) in
        [(8.0, 0.11), (16.0, 0.19), (25.0, 0.26), (64.0, 0.0), (129.0, 0.0), (323.0, 0.0)]
    {
        let rig = Rig::new(&RATES[..1]).cache_bytes(cache_like(&routes, gb));
        let (found, lru) = (project(&routes, &rig).unwrap().hit_rate, lru(&routes, gb, 256 - 32));
        assert!(found > least && found > lru - 0.01, "{gb} GB: {found} against {lru}");
    }
}

#[test]
fn every_layout_uses_nearly_all_of_the_summed_rate() {
    let routes = routes(4, 64, 8);
    for (drives, copies) in [(1, 1), (2, 2), (3, 3), (4, 4), (4, 2), (4, 1)] {
        let figures =
            project(&routes, &Rig::new(&RATES[..drives]).copies(copies).prefetch(false)).unwrap();
        let sum: f64 = RATES[..drives].iter().sum();
        let decode = figures.decode_bytes_per_token * figures.decode_tokens_per_second / sum;
        let prefill = figures.prefill_bytes as f64 / figures.prefill_seconds / sum;
        assert!(
            [decode, prefill].iter().all(|used| (0.95..1.0001).contains(used)),
            "{drives}, {copies}: {decode}, {prefill}"
        );
    }
}

#[test]
fn prefetch_gains_where_the_drives_would_idle_and_costs_nothing_where_they_would_not() {
    let routes = routes(12, 256, 64);
    let gain = |rates: &[f64], decode, prefill| {
        let rig = Rig::new(rates).cache_bytes(cache_like(&routes, 50.0)).compute(decode, prefill);
        let [on, off] =
            [true, false].map(|on| project(&routes, &rig.clone().prefetch(on)).unwrap());
        assert!((on.prefill_bytes as f64) < 1.01 * off.prefill_bytes as f64);
        (
            on.decode_tokens_per_second / off.decode_tokens_per_second,
            off.prefill_seconds / on.prefill_seconds,
        )
    };
    let (decode, prefill) = gain(&RATES, Compute::k3_decode(200e9), Compute::k3_prefill(5e12));
    assert!(decode > 1.1 && prefill > 1.01, "{decode}, {prefill}");
    let (decode, prefill) = gain(&[0.2e9], Compute::default(), Compute::default());
    assert!(decode > 0.99 && prefill > 0.99, "{decode}, {prefill}");
}

#[test]
fn compute_and_streamed_spine_take_the_time_that_they_should() {
    let routes = routes(4, 0, 16);
    let seconds = |rig: Rig| 1.0 / project(&routes, &rig).unwrap().decode_tokens_per_second;
    let rig = Rig::new(&[1e9]).prefetch(false);
    let reading = seconds(rig.clone());
    let attention = Compute { attention: 0.25, ..Compute::default() };
    assert!((seconds(rig.clone().compute(attention, attention)) - reading - 1.0).abs() < 1e-6);
    let hidden = Compute { shared: 0.25, ..Compute::default() };
    assert!((seconds(rig.clone().compute(hidden, hidden)) - reading).abs() < 1e-6);
    assert!((seconds(rig.streamed_spine(2_000_000_000)) - reading - 2.0).abs() < 0.05);
}

#[test]
fn a_trace_gives_its_whole_positions_and_a_bad_one_is_refused() {
    let (spec, file) = (ExpertSpec::k3(1..3, 8, 32, 32), tempfile::NamedTempFile::new().unwrap());
    let read = |text: &str| {
        fs::write(&file, text).unwrap();
        Routes::from_trace(&file, &spec, 2)
    };
    let line = |step, layer, ids| {
        format!("{{\"step\":{step},\"layer\":{layer},\"ids\":{ids},\"w\":[]}}\n")
    };
    let whole = [
        line(0, 1, "[0,1,2,3]"),
        line(0, 2, "[4,5,4,7]"),
        line(1, 1, "[1,2]"),
        line(1, 2, "[5,6]"),
    ]
    .concat();
    let routes = read(&format!("{whole}\n{}{{\"step\":2,\"la", line(2, 1, "[0,1]"))).unwrap();
    assert_eq!((routes.prompt, routes.positions, routes.picks(1, 1..3)), (2, 3, &[4, 7, 5, 6][..]));
    assert_eq!(project(&routes, &Rig::new(&[1e9]).cache_bytes(u64::MAX)).unwrap().hit_rate, 0.75);
    for bad in [
        line(2, 0, "[0,1]"),
        line(2, 3, "[0,1]"),
        line(2, 1, "[0,8]"),
        line(2, 1, "[0]"),
        "text\n".into(),
    ] {
        assert!(
            read(&format!("{whole}{bad}")).unwrap_err().to_string().contains("line 5"),
            "{bad}"
        );
    }
    assert!(read("").is_err());
}

#[test]
fn a_rig_that_cannot_exist_is_refused() {
    let (routes, rig) = (routes(1, 1, 1), Rig::new(&[1e9]));
    let endless = Compute::k3_decode(0.0);
    let bad = [
        rig.clone().copies(2),
        rig.clone().read_slots(0),
        rig.clone().streamed_spine(u64::MAX),
        rig.compute(endless, endless),
    ];
    for rig in bad.into_iter().chain([&[][..], &[0.0], &[f64::NAN]].map(Rig::new)) {
        assert!(project(&routes, &rig).is_err(), "{rig:?}");
    }
    assert!(
        Routes::generate(&k3(1), 0, 1, 1).is_err()
            && Routes::generate(&k3(1), 16, usize::MAX, 1).is_err()
    );
}

#[test]
fn a_replay_on_a_real_cache_counts_the_hits_that_the_projection_does() {
    let weights = testing::open(testing::fixture("tiny-k3")).unwrap();
    let spec = testing::spec_of(&weights);
    let routes = Routes::generate(&spec, 2, 2, 40).unwrap();
    let options = CacheOptions::new(u64::MAX, 32).keep_free(0).prefetch(false);
    let cache = ExpertCache::new(weights.experts(&spec).unwrap(), options).unwrap();
    let rig = Rig::new(&[1e9]).cache_bytes(u64::MAX).prefetch(false);
    let hit_rate = replay(&routes, &rig, &cache).unwrap().hit_rate;
    assert!(0.0 < hit_rate && hit_rate < 1.0);
    assert_eq!(hit_rate, project(&routes, &rig).unwrap().hit_rate);
}

#[test]
fn drafts_gain_what_they_yield_over_the_experts_that_their_rows_add() {
    let (routes, rig) = (routes(3, 0, 256), Rig::new(&RATES).prefetch(false));
    let speed = |length, tokens_per_pass, seconds| {
        let rig = rig.clone().drafts(Drafts { length, tokens_per_pass, seconds });
        project(&routes, &rig).map(|figures| figures.decode_tokens_per_second)
    };
    let (plain, perfect) = (speed(0, 1.0, 0.0).unwrap(), speed(7, 8.0, 0.0).unwrap());
    let expected = 8.0 * 16.0 / union(&routes, 8);
    assert!((perfect / plain / expected - 1.0).abs() < 0.08, "{perfect} over {plain}");
    assert!(speed(7, 2.0, 0.0).unwrap() < plain && speed(7, 8.0, 1.0).unwrap() < 8.0);
    assert!(speed(7, 9.0, 0.0).is_err() && speed(192, 1.0, 0.0).is_err());
    assert!(speed(1, 1.5, f64::NAN).is_err());
}

#[test]
fn a_prompt_takes_its_arithmetic_or_its_reads_whichever_is_longer_and_each_pass_reads_again() {
    let seconds = |rig: &Rig, tokens: &[usize]| {
        let pass =
            |&tokens| PromptPass { tokens, chunks: 1, streamed_spine: 0, cache_bytes: 24 << 30 };
        project_prompt(&k3(4), 16, rig, &tokens.iter().map(pass).collect::<Vec<_>>()).unwrap()
    };
    let (rig, one_read) = (Rig::new(&[7e9]), 4.0 * 896.0 * 17.55e6 / 7e9);
    assert!((0.9..1.02).contains(&(seconds(&rig, &[20_000]) / one_read)));
    assert!((1.8..2.04).contains(&(seconds(&rig, &[10_000; 2]) / one_read)));

    let c = Compute::k3_prefill(8e12);
    let arithmetic =
        4.0 * 20_000.0 * (c.attention + c.shared + 16.0 * c.expert + 10_000.0 * c.context);
    let computing = rig.clone().compute(Compute::default(), c);
    for passes in [&[20_000][..], &[10_000; 2]] {
        assert!((1.0..1.05).contains(&(seconds(&computing, passes) / arithmetic)), "{passes:?}");
    }
    let uploading = rig.uploads(3.5e9, 0);
    assert!(seconds(&uploading, &[20_000]) > 1.8 * one_read);
    // A CPU beside the GPU takes its share of a short pass only.
    let beside = uploading.clone().beside(3.5e9, 1e15);
    assert_eq!(seconds(&beside, &[20_000]), seconds(&uploading, &[20_000]));
    assert!(seconds(&beside, &[400]) < 0.6 * seconds(&uploading, &[400]));
}

#[test]
fn further_rows_and_a_long_context_slow_decoding_as_much_as_they_are_said_to() {
    let (routes, compute) =
        (routes(1, 0, 8), Compute { attention: 1.0, context: 1e-3, ..Compute::default() });
    let rig = Rig::new(&[1e15]).compute(compute, Compute::default()).further_row(0.5);
    let seconds = |rig: Rig| 1.0 / project(&routes, &rig).unwrap().decode_tokens_per_second;
    let four_rows = Drafts { length: 3, ..Drafts::default() };
    assert!((seconds(rig.clone().drafts(four_rows)) - 2.5).abs() < 0.01);
    assert!((seconds(rig.context(2000)) - 3.0).abs() < 0.01);
}

#[test]
fn repeating_routes_have_the_hit_rate_that_is_asked_for() {
    for share in [0.0, 0.03, 0.4, 1.0] {
        let (routes, cache_bytes) = Routes::repeating(&k3(12), 16, share, 40).unwrap();
        let figures = project(&routes, &Rig::new(&RATES).cache_bytes(cache_bytes)).unwrap();
        assert!((figures.hit_rate - share).abs() < 0.01, "{share}: {figures:?}");
    }
}
