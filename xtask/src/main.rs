//! Development commands: `cargo xtask --help`.

mod bench;
mod shell;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Builds what the benchmarks need, runs them, and rewrites their results and tables
    Bench(bench::Args),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Bench(args) => bench::run(args),
    }
}
