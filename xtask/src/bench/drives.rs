//! How well the drives are used: the store, prefetch, and several unequal drives.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::arm::{Arm, Request, alternate};
use super::report::{Report, paired};
use super::setup::{EXPERT_BYTES, Setup};

/// The rates of four real drives, in GB/s. Paced drives keep their proportions.
const RIG: [f64; 4] = [13.6, 7.1, 7.1, 5.7];

/// The paced drives' summed rate in GB/s: slow enough that two cores are not the limit.
const PACED_SUM: f64 = 0.6;

pub(super) fn rates(drives: usize) -> String {
    let scale = PACED_SUM / RIG[..drives].iter().sum::<f64>();
    RIG[..drives].iter().map(|rate| (rate * scale).to_string()).collect::<Vec<_>>().join(",")
}

/// The checksummed store beside the checkpoint that it was packed from: on the real disk, and on a
/// drive that is slow enough to be the limit.
pub(super) fn store(setup: &Setup) -> Result<Report> {
    const SLOW_DRIVE: &str = "1.5";
    let layouts = [("Checkpoint in place", setup.slice()?), ("Checksummed store", setup.store(1)?)];
    let plain =
        |max_new| Request::random(layouts[0].1.clone(), "int8", 4, max_new).plain_ids(setup);
    let (long, short, mut arms) = (plain(33)?, plain(7)?, Vec::new());
    for (name, model) in &layouts {
        let deltafin = Request::random(model.clone(), "int8", 4, 33).deltafin(setup);
        arms.push(Arm::new(*name, deltafin).limited(8, model).expecting(&long));
        let mut probe =
            Request::random(model.clone(), "int8", 4, 7).on(setup.program("probe"), "run");
        probe.args(["--drives", SLOW_DRIVE, "--expert-cache", "0"]);
        arms.push(Arm::new(*name, probe).expecting(&short));
    }
    alternate(setup, &mut arms)?;

    let settings = json!({ "limit_gib": 8, "prompt_tokens": 4, "max_new": [33, 7], "slow_drive_gb_s": SLOW_DRIVE });
    let mut report = Report::new("K3 slice: the store against the checkpoint", settings);
    for (index, drive) in ["Real disk", "Emulated drive"].into_iter().enumerate() {
        let [in_place, packed] = [&arms[index], &arms[index + 2]];
        for arm in [in_place, packed] {
            report.add(&format!("{drive}, tokens/s"), &arm.name, &arm.stat("decode_tok_s")?);
        }
        let ratios =
            paired(&packed.stat("decode_tok_s")?, &in_place.stat("decode_tok_s")?, |a, b| a / b);
        report.add(&format!("{drive}, ÷ in place"), &packed.name, &ratios);
    }
    Ok(report)
}

pub(super) fn prefetch(setup: &Setup) -> Result<Report> {
    const DRIVE: &str = "3";
    const QUARTER: u64 = 24 * 8 * (3 << 20);
    let text = "The water cycle describes how water moves around the Earth. It begins when";
    let prompt = ["--prompt".into(), text.into()];
    let request = Request { model: setup.starter()?, spine: "bf16", prompt, max_new: 48 };
    let plain = request.plain_ids(setup)?;
    let mut arms =
        [("With prefetch", None), ("Without", Some("--no-prefetch"))].map(|(name, flag)| {
            let mut probe = request.on(setup.program("probe"), "run");
            probe.args(["--drives", DRIVE, "--expert-cache", &QUARTER.to_string()]).args(flag);
            Arm::new(name, probe).expecting(&plain)
        });
    alternate(setup, &mut arms)?;

    let settings = json!({ "drive_gb_s": DRIVE, "expert_cache": QUARTER, "prompt": text, "max_new": request.max_new });
    let mut report = Report::new(
        "Starter model with a quarter of its experts cached, one emulated drive",
        settings,
    );
    for arm in &arms {
        report.add("Decode, tokens/s", &arm.name, &arm.stat("decode_tok_s")?);
        let hits =
            paired(&arm.stat("decode_hits")?, &arm.stat("decode_misses")?, |hits, misses| {
                100.0 * hits / (hits + misses)
            });
        report.add("Cache hits, %", &arm.name, &hits);
    }
    let [with, without] = &arms;
    let right = paired(&with.stat("guesses_used")?, &with.stat("guesses")?, |used, all| {
        100.0 * used / all.max(1.0)
    });
    report.add("Useful prefetches, %", &with.name, &right);
    report.add(
        "Gain",
        &with.name,
        &paired(&with.stat("decode_tok_s")?, &without.stat("decode_tok_s")?, |a, b| a / b),
    );
    Ok(report)
}

/// A prompt whose reads take as long as its arithmetic, which is timed with all experts in memory.
pub(super) fn overlap(setup: &Setup) -> Result<Report> {
    const RAM: u64 = 8 << 30;
    let request = Request::random(setup.slice()?, "int8", 512, 1);
    let probe = |flags: &[String]| {
        let mut probe = request.on(setup.program("probe"), "run");
        probe.args(flags);
        probe
    };
    let in_memory = || Arm::new("Experts in memory", probe(&["--warm".into()]));
    let mut trial = [in_memory()];
    alternate(setup, &mut trial)?;
    let times = trial[0].stat("first_token_s")?;
    let needed_gb = trial[0].stat("cache_hits")?[0] * EXPERT_BYTES / 1e9;
    let read_s = times.iter().sum::<f64>() / times.len() as f64;

    let flags = [format!("--drives={}", needed_gb / read_s), format!("--ram={RAM}")];
    let mut arms = [in_memory(), Arm::new("Streamed", probe(&flags))];
    alternate(setup, &mut arms)?;
    anyhow::ensure!(arms[0].has_the_tokens_of(&arms[1]), "streaming changed the tokens");
    let (compute, streamed) = (arms[0].stat("first_token_s")?, arms[1].stat("first_token_s")?);
    let settings = json!({ "prompt_tokens": 512, "ram": RAM, "drive_gb_s": needed_gb / read_s });
    let mut report =
        Report::new("K3 slice: a prompt on an emulated drive that is as slow as the CPU", settings);
    let ratios = paired(&streamed, &compute, |streamed, compute| streamed / compute.max(read_s));
    report.add("Together ÷ the longer", "512 tokens", &ratios);
    report.add("Computing alone, s", "512 tokens", &compute);
    report.add("Reading alone, s", "512 tokens", &[read_s]);
    report.add("Together, s", "512 tokens", &streamed);
    Ok(report)
}

pub(super) fn full_copies(setup: &Setup) -> Result<Report> {
    let title = "K3 slice on emulated drives, a full copy on each: share of their summed rate";
    drive_use(
        setup,
        title,
        Request::random(setup.slice()?, "int8", 4, 5),
        &[1, 2, 3, 4].map(|drives| (drives, drives)),
    )
}

pub(super) fn stripes(setup: &Setup) -> Result<Report> {
    let title = "K3 slice on emulated drives, one striped copy: share of their summed rate";
    drive_use(setup, title, Request::random(setup.store(4)?, "int8", 4, 5), &[(4, 1)])
}

/// With too little memory for the spine, each pass reads some of it again. Those bytes count.
pub(super) fn streamed_spine(setup: &Setup) -> Result<Report> {
    const RAM: u64 = 5 << 29;
    let layouts = [("A full copy on each", setup.slice()?), ("One striped copy", setup.store(4)?)];
    let request = |model: &PathBuf| Request::random(model.clone(), "int8", 4, 5);
    let plain = request(&layouts[0].1).plain_ids(setup)?;
    let mut arms = Vec::new();
    for (name, model) in &layouts {
        let mut probe = request(model).on(setup.program("probe"), "run");
        probe.args(["--drives", &rates(4), "--ram", &RAM.to_string()]);
        arms.push(Arm::new(*name, probe).expecting(&plain));
    }
    alternate(setup, &mut arms)?;

    let settings = json!({ "proportions": RIG, "sum_gb_s": PACED_SUM, "ram": RAM, "prompt_tokens": 4, "max_new": 5 });
    let title =
        "K3 slice with a streamed spine on four emulated drives: share of their summed rate";
    let mut report = Report::new(title, settings);
    for arm in &arms {
        add_shares(&mut report, arm)?;
        let spine = paired(
            &arm.stat("decode_spine_bytes")?,
            &arm.stat("decode_needed_gb")?,
            |spine, all| 100.0 * spine / 1e9 / all,
        );
        report.add("Spine's part of the bytes, %", &arm.name, &spine);
    }
    Ok(report)
}

fn add_shares(report: &mut Report, arm: &Arm) -> Result<()> {
    for (measure, stat) in
        [("Decode, %", "decode_needed_gb_s"), ("Prefill, %", "prefill_needed_gb_s")]
    {
        let shares: Vec<_> = arm.stat(stat)?.iter().map(|rate| 100.0 * rate / PACED_SUM).collect();
        report.add(measure, &arm.name, &shares);
    }
    Ok(())
}

/// Only the bytes of experts that were needed count, not those of wasted prefetches.
fn drive_use(
    setup: &Setup,
    title: &str,
    request: Request,
    drives_and_copies: &[(usize, usize)],
) -> Result<Report> {
    let plain = request.plain_ids(setup)?;
    let arm = |&(drives, copies): &(usize, usize)| {
        let mut probe = request.on(setup.program("probe"), "run");
        probe.args([
            "--drives",
            &rates(drives),
            "--expert-cache",
            "0",
            "--project",
            &copies.to_string(),
        ]);
        Arm::new(format!("{drives} drive{}", if drives > 1 { "s" } else { "" }), probe)
            .expecting(&plain)
    };
    let mut arms: Vec<_> = drives_and_copies.iter().map(arm).collect();
    alternate(setup, &mut arms)?;

    let settings = json!({ "proportions": RIG, "sum_gb_s": PACED_SUM, "expert_cache": 0, "prompt_tokens": 4, "max_new": 5 });
    let mut report = Report::new(title, settings);
    for arm in &arms {
        add_shares(&mut report, arm)?;
        for (measure, projected, measured) in [
            ("Decode rate, projected ÷ measured", "projected_tok_s", "decode_tok_s"),
            ("Prefill time, projected ÷ measured", "projected_first_token_s", "first_token_s"),
        ] {
            report.add(
                measure,
                &arm.name,
                &paired(&arm.stat(projected)?, &arm.stat(measured)?, |a, b| a / b),
            );
        }
    }
    Ok(report)
}
