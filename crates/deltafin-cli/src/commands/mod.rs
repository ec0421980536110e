//! The subcommands. Each is one module with its `Args` and its `run`.

mod tokenize;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print the token ids of texts or chat requests
    Tokenize(tokenize::Args),
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Tokenize(args) => tokenize::run(args),
        }
    }
}
