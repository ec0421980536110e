//! The flags that `chat` and `run` share, and the steps from them to whatever answers.

use anyhow::Result;

use super::responder::{Choice, ServerArgs};
use super::view::ViewArgs;
use super::{Driver, InstrumentArgs, SamplingArgs};
use crate::conversation::{Conversation, ConversationArgs};
use crate::engine::EngineArgs;
use crate::serving::PrefixArgs;

#[derive(clap::Args)]
pub(crate) struct GenerateArgs {
    #[command(flatten)]
    pub(crate) conversation: ConversationArgs,

    #[command(flatten)]
    pub(crate) sampling: SamplingArgs,

    #[command(flatten)]
    pub(crate) view: ViewArgs,

    #[command(flatten)]
    pub(crate) engine: EngineArgs,

    #[command(flatten)]
    server: ServerArgs,

    #[command(flatten)]
    pub(crate) prefixes: PrefixArgs,

    #[command(flatten)]
    pub(crate) instruments: InstrumentArgs,
}

impl GenerateArgs {
    /// The conversation to begin with, whose model and effort become those of the flags. It is saved if
    /// it `is_worth_saving` and the flags allow that.
    pub(crate) fn open_conversation(&mut self, is_worth_saving: bool) -> Result<Conversation> {
        let (effort, saves) =
            (self.sampling.reasoning_effort, is_worth_saving && self.prefixes.saves());
        let conversation = self.conversation.open(&mut self.engine.model, effort, saves)?;
        self.sampling.reasoning_effort = conversation.effort;
        Ok(conversation)
    }

    /// Opens the instruments, and chooses between a server and an engine. A command `needs_engine` if
    /// one of its own flags is beyond a server.
    pub(crate) fn choose(&mut self, needs_engine: bool) -> Result<(Driver, Choice)> {
        let driver = Driver::new(&self.engine, &mut self.sampling, &self.instruments)?;
        let needs_engine = needs_engine || driver.measures() || self.sampling.is_beyond_servers();
        Ok((driver, self.server.choose(&mut self.engine, &self.prefixes, needs_engine)?))
    }
}
