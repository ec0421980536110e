//! `cargo xtask bench`. Each suite alternates its arms and gives a [`Report`].

mod arm;
mod chart;
mod drafting;
mod drives;
mod limit;
mod long;
mod memory;
mod peer;
mod projection;
mod report;
mod serving;
mod setup;
mod soak;

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::PossibleValuesParser;

use self::report::Report;
use self::setup::Setup;

type Suite = fn(&Setup) -> Result<Report>;

/// Those that need llama.cpp's copy of the slice come before those that need our store of it,
/// because the two take turns on the disk.
const SUITES: &[(&str, Suite)] = &[
    ("slice-decode", peer::slice_decode),
    ("slice-prefill", peer::slice_prefill),
    ("slice-memory", peer::slice_in_memory),
    ("starter-memory", peer::starter_in_memory),
    ("prefetch", drives::prefetch),
    ("overlap", drives::overlap),
    ("drives", drives::full_copies),
    ("draft-copying", drafting::copying),
    ("draft-greedy", drafting::varied_greedy),
    ("draft-sampled", drafting::varied_sampled),
    ("draft-widths", drafting::widths),
    ("draft-projection", projection::drafts),
    ("second-turn", serving::second_turn),
    ("agent", serving::agent),
    ("streams", serving::streams),
    ("streams-projection", projection::streams),
    ("long", long::long_runs),
    ("memory", memory::peaks),
    ("server-memory", memory::many_prompts),
    ("projection", projection::plain),
    ("prompt-projection", projection::prompts),
    ("server-soak", soak::mixed_requests),
    ("store", drives::store),
    ("stripes", drives::stripes),
    ("streamed-spine", drives::streamed_spine),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Which to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(SUITES.iter().map(|(name, _)| name)))]
    suites: Vec<String>,
    /// How often each arm runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Where the models and llama.cpp are kept; needs 45 GB [default: target/bench]
    #[arg(long, value_name = "DIR")]
    work: Option<PathBuf>,
    /// Measure the programs in this folder instead of building them
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let setup = Setup::new(args.work, args.programs, args.runs.into())?;
    for (name, suite) in SUITES {
        if args.suites.is_empty() || args.suites.iter().any(|wanted| wanted == name) {
            eprintln!("== {name}");
            suite(&setup)?.publish(name, &setup.build())?;
        }
    }
    Ok(())
}
