//! The messages so far, and the engine that answers them.

use std::path::Path;

use anyhow::Result;
use deltafin_engine::{Engine, Request};
use deltafin_model::StopReason;
use deltafin_text::{Image, Message, Prompt};

use super::Args;
use super::transcript::Transcript;
use crate::generate::{Driver, EndReason, ReplyView, Update};
use crate::interrupt::Catch;
use crate::{generate, images, terminal};

pub(super) struct Conversation {
    args: Args,
    /// Computes only what a turn adds to the ones before it.
    engine: Engine,
    driver: Driver,
    transcript: Transcript,
    /// Those that go with the next message.
    images: Vec<Image>,
    mentioned_budget: bool,
}

impl Conversation {
    pub(super) fn new(
        engine: Engine,
        driver: Driver,
        transcript: Transcript,
        args: Args,
    ) -> Result<Self> {
        let mentioned_budget = args.sampling.thinking_budget.is_some();
        let conversation =
            Self { args, engine, driver, transcript, images: Vec::new(), mentioned_budget };
        // A model that cannot chat should say so before the user has typed anything.
        conversation.prompt("Hello", &[])?;
        Ok(conversation)
    }

    pub(super) fn clear(&mut self) {
        self.transcript = Transcript::new(self.args.system.as_deref());
        self.images.clear();
    }

    /// Adds an image to the next message, if the model can read it and there is room for it.
    pub(super) fn attach(&mut self, path: &Path) -> Result<()> {
        let image = images::read(path)?;
        let waiting = [&self.images[..], &[image]].concat();
        let prompt = self.prompt("", &waiting)?;
        self.engine.model().check_prompt(&prompt)?;
        prompt.images().last().into_iter().for_each(images::announce);
        self.images = waiting;
        Ok(())
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        self.transcript.save(path)?;
        say!("Saved. `deltafin chat --resume {}` goes on from here.", terminal::quoted(path));
        Ok(())
    }

    pub(super) fn resume(&mut self, path: &Path) -> Result<()> {
        self.transcript = Transcript::load(path)?;
        say!("Resumed after turn {}.", self.transcript.turns());
        Ok(())
    }

    fn prompt(&self, text: &str, images: &[Image]) -> Result<Prompt> {
        let question = images.iter().cloned().fold(Message::user(text), Message::with_image);
        let messages = self.transcript.messages().chain([question]).collect();
        Ok(self.engine.model().tokenizer()?.encode_chat(&self.args.sampling.request(messages))?)
    }

    /// Answers `text`. After an error the conversation is as it was, and the images wait for the next message.
    pub(super) fn turn(&mut self, text: &str, stop: &Catch) -> Result<EndReason> {
        let prompt = self.prompt(text, &self.images)?;
        if prompt.thinking && !std::mem::replace(&mut self.mentioned_budget, true) {
            say!(
                "This model thinks before it answers, which can take very long. \
                 `--thinking-budget N` limits that to N tokens."
            );
        }

        let mut view = ReplyView::default();
        let show = |update: Update<'_>| match update {
            Update::Text(text) => view.show(text),
            Update::Token(_) => Ok(()),
        };
        let outcome = self.driver.generate(&self.engine, Request::chat(prompt), stop, show);
        // The line is ended even after an error, whose message would otherwise continue it.
        let (shown, mut outcome) = (view.finish(), outcome?);
        shown?;

        let answered = outcome.stats.generated > 0;
        if let Some(reply) = outcome.reply.take().filter(|_| answered) {
            self.transcript.add(text, std::mem::take(&mut self.images), reply);
        }
        terminal::write_aside(match outcome.ending {
            EndReason::Interrupted if answered => "[stopped]\n",
            EndReason::Interrupted => "\n[stopped; that message is not part of the conversation]\n",
            EndReason::Model(StopReason::MaxNew) => "[cut short by --max-new]\n",
            EndReason::Model(StopReason::ContextFull) => {
                "[the context is full; /clear starts anew]\n"
            }
            EndReason::Model(_) => "",
        });
        if !self.images.is_empty() {
            terminal::write_aside("[its images will go with your next message]\n");
        }
        if self.args.instruments.stats {
            say!("\n{}", generate::totals(&outcome.stats));
        }
        self.driver.report(&outcome);
        Ok(outcome.ending)
    }
}
