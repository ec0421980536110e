//! The subcommands. Each is one module with its `run`, and any flags of its own.

mod benchmark;
mod chat;
mod conversations;
mod doctor;
mod drafters;
mod drives;
mod inventory;
mod manual;
mod pack;
mod run;
mod serve;
mod setup;
mod tokenize;
mod upgrade;
mod upstream;
mod verify;
mod warm;

use anyhow::Result;

use crate::conversation::ConversationArgs;
use crate::generate::GenerateArgs;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Hold a conversation; this is the default
    Chat(GenerateArgs),
    /// Answer one question, or continue one prompt
    Run(Box<run::Args>),
    /// List the saved conversations
    #[command(alias = "chats")]
    Conversations,
    /// Serve OpenAI's and Anthropic's protocols, and a page to chat on
    Serve(serve::Args),
    /// Print the token ids of texts or chat requests
    Tokenize(tokenize::Args),
    /// Measure the speed of a model on this machine
    Benchmark(benchmark::Args),
    /// Download Kimi K3, K3.1 or another model, into a store
    Setup(setup::Args),
    /// List the models, drafters and caches on this machine, on all their drives
    #[command(alias = "ls")]
    List(inventory::Args),
    /// Delete any of those, or a conversation, after asking
    #[command(aliases = ["remove", "delete"])]
    Rm(inventory::remove::Args),
    /// Download the Qwen3 drafters
    SetupQwen(drafters::Args),
    /// Fetch ahead the experts that router traces use, for a streamed install
    WarmExpertCache(warm::Args),
    /// Make a store, checksummed and spread over drives, from weights on disk
    Pack(pack::Args),
    /// Show or change the drives of a store
    Drives(drives::Args),
    /// Check every byte of a model, and repair a store
    Verify(verify::Args),
    /// Report on this machine and its model, and say what to do next
    Doctor(doctor::Args),
    /// Update the checkout, and rebuild this program
    Upgrade(upgrade::Args),
    /// Print a script that makes a shell complete these commands and flags
    Completions(manual::CompletionArgs),
    /// Print the reference of all commands, in Markdown
    #[command(hide = true)]
    Manual(manual::Args),
    #[command(flatten)]
    Upstream(upstream::Command),
}

impl Command {
    pub(crate) fn conversation(&mut self) -> Option<&mut ConversationArgs> {
        match self {
            Self::Chat(args) => Some(&mut args.conversation),
            Self::Run(args) => Some(&mut args.shared.conversation),
            _ => None,
        }
    }

    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Chat(args) => chat::run(args),
            Self::Run(args) => run::run(*args),
            Self::Conversations => conversations::run(),
            Self::List(args) => inventory::list(&args),
            Self::Rm(args) => inventory::remove::run(&args),
            Self::Serve(args) => serve::run(args),
            Self::Tokenize(args) => tokenize::run(args),
            Self::Benchmark(args) => benchmark::run(args),
            Self::Pack(args) => pack::run(args),
            Self::Drives(args) => drives::run(args),
            Self::Verify(args) => verify::run(args),
            Self::Setup(args) => setup::run(args),
            Self::SetupQwen(args) => drafters::run(args),
            Self::WarmExpertCache(args) => warm::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Upgrade(args) => upgrade::run(args),
            Self::Completions(args) => manual::completions(args),
            Self::Manual(args) => manual::run(args),
            Self::Upstream(command) => command.run(),
        }
    }
}
