//! What each command does to a chat.

use std::mem;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use deltafin_text::ReasoningEffort;

use super::{Chat, Turn};
use crate::commands::chat::attachments::{self, Attachments};
use crate::commands::chat::command::{self, Command};
use crate::conversation::{Question, library};
use crate::{images, terminal};

const NO_MESSAGE: &str = "there is no message yet; send one first";
/// So many conversations are in `/list`.
const LISTED: usize = 20;

impl Chat {
    /// What the user typed as the last message.
    pub(crate) fn last_message(&self) -> Result<&str> {
        let (question, _) = self.conversation.transcript.last_turn().context(NO_MESSAGE)?;
        Ok(question.parts().1)
    }

    /// Carries out any command but `/exit`. `rest` is what follows its name.
    pub(crate) fn obey(&mut self, command: Command, rest: &str) -> Result<Option<Turn>> {
        match command {
            Command::Retry => return self.retry().map(Some),
            Command::Edit => return self.edit(rest).map(Some),
            Command::Continue => return self.go_on(false).map(Some),
            Command::Answer => return self.go_on(true).map(Some),
            Command::Undo => self.undo()?,
            Command::Redo => self.redo()?,
            Command::System => self.set_system(rest),
            Command::Effort => self.set_effort(rest)?,
            Command::Read => self.read(&attachments::path(rest))?,
            Command::Image => self.attach(&attachments::path(rest))?,
            Command::Clear => self.clear(),
            Command::List => list()?,
            Command::Resume => self.resume(&attachments::path(rest))?,
            Command::Delete => self.delete(rest)?,
            Command::Save => {
                let path = attachments::path(rest);
                self.conversation.transcript.export(&path)?;
                say!(
                    "Saved. `deltafin chat --resume {}` goes on from here.",
                    terminal::quoted(&path)
                );
            }
            Command::Help | Command::Exit => say!("{}", command::help()),
        }
        Ok(None)
    }

    /// Takes the last turn out, to be asked anew. Only one with an answer is worth keeping.
    fn reopen(&mut self) -> Result<(Question, Turn)> {
        let unanswered = self.conversation.transcript.take_unanswered();
        let turn = Turn { replaces_answer: unanswered.is_none(), ..self.turn() };
        Ok((unanswered.or_else(|| self.conversation.take_back()).context(NO_MESSAGE)?, turn))
    }

    /// Whether the last answer is what the same question would get now.
    fn would_repeat(&self) -> bool {
        let last = self.conversation.transcript.last_turn();
        !self.has_changed
            && last.is_some_and(|(_, answer)| !answer.is_unfinished || self.was_cut_short)
    }

    fn retry(&mut self) -> Result<Turn> {
        let would_repeat = self.would_repeat();
        let (question, mut turn) = self.reopen()?;
        if would_repeat && turn.replaces_answer {
            self.retries += 1;
            turn.sampling = turn.sampling.resampled(self.retries);
        }
        self.conversation.transcript.ask(question);
        Ok(turn)
    }

    fn edit(&mut self, text: &str) -> Result<Turn> {
        ensure!(!text.trim().is_empty(), "/edit needs the new message; write it after the command");
        let (question, turn) = self.reopen()?;
        self.attachments.add_those_of(&question);
        self.conversation.transcript.ask(self.attachments.take_into_question(text));
        Ok(turn)
    }

    fn go_on(&mut self, ends_thinking: bool) -> Result<Turn> {
        let (_, answer) = self.conversation.transcript.last_turn().context(NO_MESSAGE)?;
        ensure!(answer.is_unfinished, "the last answer is whole; send a message, or /retry");
        let mut turn = self.turn();
        if ends_thinking {
            turn.sampling.thinking_budget = Some(0);
        }
        Ok(turn)
    }

    fn undo(&mut self) -> Result<()> {
        if !mem::take(&mut self.attachments).is_empty() {
            terminal::write_aside("[the files for your next message are dropped]\n");
            return Ok(());
        }
        self.conversation.take_back().context(NO_MESSAGE)?;
        self.conversation.save();
        terminal::write_aside(
            "[the last message and its answer are taken back; /redo undoes that]\n",
        );
        Ok(())
    }

    fn redo(&mut self) -> Result<()> {
        let nothing = "there is nothing to bring back; /redo must follow /retry, /edit or /undo";
        ensure!(self.conversation.bring_back(), nothing);
        self.show_end()
    }

    fn set_system(&mut self, text: &str) {
        let transcript = &mut self.conversation.transcript;
        if text.is_empty() {
            return say!(
                "{}",
                transcript.system().unwrap_or("There is no system prompt; /system TEXT sets one.")
            );
        }
        let text = Some(text).filter(|&text| text != "off");
        transcript.set_system(text);
        self.args.conversation.system = text.map(Into::into);
        self.note_change(if text.is_some() {
            "the system prompt is set"
        } else {
            "there is no system prompt now"
        });
    }

    fn set_effort(&mut self, level: &str) -> Result<()> {
        let cannot = "this model does not think; /effort is for Kimi K3 and K3.1";
        ensure!(self.responder.tokenizer()?.can_think(), cannot);
        if level.is_empty() {
            let effort = self.conversation.effort.unwrap_or_default();
            say!("The effort is {effort}; /effort none, low, high or max sets it.");
            return Ok(());
        }
        let effort: ReasoningEffort = level.to_lowercase().parse()?;
        self.conversation.effort = Some(effort);
        self.note_change(&format!("the effort is {effort}"));
        Ok(())
    }

    /// The system prompt and the effort stand at the start of a prompt.
    fn note_change(&mut self, change: &str) {
        self.has_changed = true;
        self.conversation.save();
        let has_begun = self.conversation.transcript.last_turn().is_some();
        let cost =
            if has_begun { "; the next answer reads the whole conversation again" } else { "" };
        terminal::write_aside(&format!("[{change}{cost}]\n"));
    }

    fn read(&mut self, path: &Path) -> Result<()> {
        let mut more = self.attachments.clone();
        more.add_text(path)?;
        let before = self.check(self.attachments.clone())?.ids.len();
        let tokens = self.check(more.clone())?.ids.len().saturating_sub(before);
        say!("{} takes {tokens} tokens, and goes with your next message.", path.display());
        self.attachments = more;
        Ok(())
    }

    fn attach(&mut self, path: &Path) -> Result<()> {
        let mut more = self.attachments.clone();
        more.images.push(images::read(path)?);
        self.check(more.clone())?.images().last().into_iter().for_each(images::announce);
        self.attachments = more;
        Ok(())
    }

    fn clear(&mut self) {
        let kept = self.conversation.number().map(|number| format!("; /resume {number} goes back"));
        self.conversation.clear(self.args.conversation.system.as_deref());
        self.attachments = Attachments::default();
        if self.is_typed {
            terminal::write_aside(&format!("[a new conversation{}]\n", kept.unwrap_or_default()));
        }
    }

    fn resume(&mut self, name: &Path) -> Result<()> {
        let held_with = self.conversation.resume(name)?;
        (self.has_changed, self.was_cut_short) = (false, false);
        if self.args.conversation.is_effort_given {
            self.conversation.effort = self.args.sampling.reasoning_effort;
        }
        if let Some(model) = held_with.filter(|model| !self.conversation.is_held_with(model)) {
            say!(
                "It was held with another model, {model}, and a message here goes to this one. To keep \
                 that model, leave and run `deltafin --resume {}`.",
                name.display()
            );
        }
        self.show_end()
    }

    fn delete(&mut self, number: &str) -> Result<()> {
        let saved = library::find(number)?;
        say!("{}", library::table(&[saved]));
        if self.is_typed && !terminal::confirm("Delete it?")? {
            return Ok(());
        }
        if self.conversation.number() == Some(saved.number) {
            self.conversation.clear(self.args.conversation.system.as_deref());
        }
        saved.delete()?;
        say!("Deleted. {}", library::TRACES);
        Ok(())
    }
}

fn list() -> Result<()> {
    let all = library::all()?;
    match all.len() {
        0 => say!("No conversation is saved yet."),
        1..=LISTED => say!("{}", library::table(&all)),
        count => {
            say!("{}", library::table(&all[count - LISTED..]));
            say!("`deltafin conversations` lists all {count}.");
        }
    }
    Ok(())
}
