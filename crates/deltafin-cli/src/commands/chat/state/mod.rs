//! A chat under way: its messages, and the answers to them.

mod commands;

use std::mem;

use anyhow::Result;
use deltafin_model::StopReason;
use deltafin_text::{Event, Prompt};

use super::attachments::Attachments;
use crate::conversation::{Conversation, Question, Transcript};
use crate::generate::{
    self, Driver, EndReason, GenerateArgs, Generated, Input, Responder, SamplingArgs, Task, Update,
};
use crate::interrupt::Catch;
use crate::terminal;

pub(super) struct Chat {
    args: GenerateArgs,
    /// Computes only what a turn adds to the ones before it.
    responder: Responder,
    driver: Driver,
    pub(super) conversation: Conversation,
    attachments: Attachments,
    /// Whether somebody is at the keyboard.
    is_typed: bool,
    /// Whether the system prompt or the effort has changed since the latest answer.
    has_changed: bool,
    /// Whether the latest answer ran into a limit, as it would again.
    was_cut_short: bool,
    retries: u64,
    mentioned_budget: bool,
}

/// An answer that the conversation is ready for.
pub(crate) struct Turn {
    sampling: SamplingArgs,
    /// Whether the answer before it comes back if the model says nothing.
    replaces_answer: bool,
}

impl Chat {
    pub(super) fn new(
        responder: Responder,
        driver: Driver,
        conversation: Conversation,
        args: GenerateArgs,
        is_typed: bool,
    ) -> Result<Self> {
        let chat = Self {
            mentioned_budget: args.sampling.thinking_budget.is_some(),
            args,
            responder,
            driver,
            conversation,
            attachments: Attachments::default(),
            is_typed,
            has_changed: false,
            was_cut_short: false,
            retries: 0,
        };
        // A model that cannot chat should say so before the user has typed anything.
        chat.check(Attachments::default())?;
        Ok(chat)
    }

    /// Shows where the conversation stands.
    pub(super) fn show_end(&self) -> Result<()> {
        let transcript = &self.conversation.transcript;
        self.args.view.show_end(transcript)?;
        if transcript.last_turn().is_some_and(|(_, answer)| answer.is_unfinished) {
            terminal::write_aside("[/continue goes on with this answer]\n");
        }
        Ok(())
    }

    pub(super) fn ask(&mut self, text: &str) -> Turn {
        if let Some(dropped) = self.conversation.transcript.unanswered() {
            self.attachments.add_those_of(dropped);
        }
        self.conversation.ask(self.attachments.take_into_question(text));
        self.turn()
    }

    fn turn(&self) -> Turn {
        let mut sampling = self.args.sampling.clone();
        sampling.reasoning_effort = self.conversation.effort;
        Turn { sampling, replaces_answer: false }
    }

    /// The prompt of a next message with these files, if the model can read them and has room for them.
    fn check(&self, mut attachments: Attachments) -> Result<Prompt> {
        let (mut transcript, has_files) =
            (self.conversation.transcript.clone(), !attachments.is_empty());
        transcript.ask(attachments.take_into_question(""));
        let prompt = self.encode(&transcript, &self.turn().sampling)?;
        if let Responder::Engine(engine) = &self.responder
            && has_files
        {
            engine.model().check_prompt(&prompt)?;
        }
        Ok(prompt)
    }

    fn encode(&self, transcript: &Transcript, sampling: &SamplingArgs) -> Result<Prompt> {
        Ok(self.responder.tokenizer()?.encode_chat(&sampling.request(transcript.messages()))?)
    }

    /// Has the model write the last answer. Whatever it has said stays, also after an error.
    pub(super) fn answer(&mut self, turn: Turn, stop: &Catch) -> Result<EndReason> {
        let result = self.generate(&turn, stop);
        let is_missing = self.conversation.transcript.unanswered().is_some();
        if is_missing && turn.replaces_answer {
            self.conversation.transcript.take_unanswered();
            self.conversation.bring_back();
            terminal::write_aside("\n[the earlier answer stays]\n");
            return Ok(result?.ending);
        }
        self.conversation.end_answer(result.as_ref().is_ok_and(|done| done.ending.is_whole()));
        let outcome = result?;
        self.has_changed = false;
        self.was_cut_short = outcome.ending != EndReason::Interrupted && !outcome.ending.is_whole();
        let transcript = &self.conversation.transcript;
        let is_thinking =
            transcript.last_turn().is_some_and(|(_, answer)| answer.content.is_empty());
        terminal::write_aside(match outcome.ending {
            EndReason::Interrupted if is_missing => {
                "\n[stopped; that message is not part of the conversation]\n"
            }
            EndReason::Interrupted if is_thinking => {
                "[stopped; /continue goes on thinking, and /answer answers now]\n"
            }
            EndReason::Interrupted => "[stopped; /continue goes on]\n",
            EndReason::Model(StopReason::MaxNew) => {
                "[cut short by the limit on tokens; /continue goes on]\n"
            }
            EndReason::Model(StopReason::ContextFull) => {
                "[the context is full; /clear starts anew]\n"
            }
            EndReason::Model(_) => "",
        });
        if transcript.unanswered().is_some_and(Question::has_files) {
            terminal::write_aside("[its files will go with your next message, unless you /undo]\n");
        }
        if self.args.instruments.stats {
            say!("\n{}", generate::totals(&outcome.stats));
        }
        self.driver.report(&outcome);
        Ok(outcome.ending)
    }

    fn generate(&mut self, turn: &Turn, stop: &Catch) -> Result<Generated> {
        let transcript = self.conversation.transcript.clone();
        let prompt = self.encode(&transcript, &turn.sampling)?;
        self.conversation.save();
        if prompt.thinking && !mem::replace(&mut self.mentioned_budget, true) {
            say!(
                "This model thinks before it answers, which can take very long. \
                 `--thinking-budget N` limits that to N tokens."
            );
        }
        let mut view = self.args.view.open(self.is_typed);
        // What goes on in the middle of a list or of code needs its start to be rendered.
        let mut start = transcript.last_turn().map(|(_, answer)| answer.content.clone());
        start.take_if(|start| start.is_empty() || !terminal::is_screen());
        let input = Input::Chat(prompt, transcript);
        let task =
            Task { input, sampling: &turn.sampling, prediction: Vec::new(), watches_logits: None };
        let show = |update: Update<'_>| match update {
            Update::Text(text) => {
                self.conversation.hear(&text);
                let start = start.take_if(|_| !text.is_empty()).map(Event::Content);
                view.show(start.into_iter().chain(text).collect())
            }
            Update::Enter => {
                view.enter();
                Ok(())
            }
            Update::Token(_) => Ok(()),
        };
        let outcome = self.driver.generate(&self.responder, task, (stop, self.is_typed), show);
        // The line is ended even after an error, whose message would otherwise continue it.
        let (shown, outcome) = (view.finish(), outcome?);
        shown.map(|()| outcome)
    }

    /// After a message has been refused, so that the next is not refused for the same files.
    pub(super) fn drop_files_of_unanswered(&mut self) {
        if let Some(question) = self.conversation.transcript.take_unanswered() {
            let typed = question.parts().1;
            self.conversation.transcript.ask(Attachments::default().take_into_question(typed));
            self.conversation.save();
        }
    }
}
