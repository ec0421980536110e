//! Development commands: `cargo xtask --help`.

mod bench;
mod forward;
mod shell;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Builds what the benchmarks need, runs them, and rewrites their results and tables
    Bench(bench::Args),
    /// Downloads a model, as `deltafin setup` does
    Fetch(forward::Args),
    /// Makes a store from weights on disk, as `deltafin pack` does
    Pack(forward::Args),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Bench(args) => bench::run(args),
        Task::Fetch(args) => forward::run("setup", args),
        Task::Pack(args) => forward::run("pack", args),
    }
}
