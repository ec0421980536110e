//! Development commands: `cargo xtask --help`.

mod bench;
mod cross;
mod dist;
mod docs;
mod forward;
mod shell;
mod tidy;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Builds what the benchmarks need, runs them, and rewrites their results and tables
    Bench(bench::Args),
    /// Checks the code for Arm processors, macOS and Metal without that hardware
    Cross(cross::Args),
    /// Makes an archive with the program, its completions, its man pages and the manual
    Dist(dist::Args),
    /// Rewrites the reference in docs/reference/command-line.md from the flags
    Docs(docs::Args),
    /// Downloads a model, as `deltafin setup` does
    Fetch(forward::Args),
    /// Makes a store from weights on disk, as `deltafin pack` does
    Pack(forward::Args),
    /// Checks the direction of the crates' dependencies, and their metadata
    Tidy,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Bench(args) => bench::run(args),
        Task::Cross(args) => cross::run(args),
        Task::Dist(args) => dist::run(args),
        Task::Docs(args) => docs::run(args),
        Task::Fetch(args) => forward::run("setup", args),
        Task::Pack(args) => forward::run("pack", args),
        Task::Tidy => tidy::run(),
    }
}
