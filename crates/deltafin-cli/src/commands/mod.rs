//! The subcommands. Each is one module with its `Args` and its `run`.

mod benchmark;
mod chat;
mod run;
mod tokenize;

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
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Chat(args) => chat::run(args),
            Self::Run(args) => run::run(args),
            Self::Tokenize(args) => tokenize::run(args),
            Self::Benchmark(args) => benchmark::run(args),
        }
    }
}
