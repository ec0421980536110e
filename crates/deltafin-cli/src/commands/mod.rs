//! The subcommands. Each is one module with its `Args` and its `run`.

mod benchmark;
mod chat;
mod drives;
mod pack;
mod run;
mod tokenize;
mod verify;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Hold a conversation; this is the default
    Chat(chat::Args),
    /// Continue or answer one prompt
    Run(run::Args),
    /// Print the token ids of texts or chat requests
    Tokenize(tokenize::Args),
    /// Measure the speed of a model on this machine
    Benchmark(benchmark::Args),
    /// Make a store, checksummed and spread over drives, from weights on disk
    Pack(pack::Args),
    /// Show or change the drives of a store
    Drives(drives::Args),
    /// Check every byte of a model, and repair a store
    Verify(verify::Args),
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Chat(args) => chat::run(args),
            Self::Run(args) => run::run(args),
            Self::Tokenize(args) => tokenize::run(args),
            Self::Benchmark(args) => benchmark::run(args),
            Self::Pack(args) => pack::run(args),
            Self::Drives(args) => drives::run(args),
            Self::Verify(args) => verify::run(args),
        }
    }
}
