//! A conversation that is saved as it goes, and the flags that take one up again.

mod file;
pub(crate) mod library;
mod replaced;
mod transcript;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use deltafin_text::{Event, ReasoningEffort};

use self::file::File;
use self::library::Slot;
use self::replaced::Replaced;
use crate::location::{Located, ModelArgs};
use crate::terminal;

pub(crate) use self::transcript::{Question, Transcript};

/// While an answer is written, saves are at least so far apart, and take at most one part in
/// `SAVING_ONE_IN` of the time.
const SAVE_EVERY: Duration = Duration::from_secs(1);
const SAVING_ONE_IN: u32 = 100;

#[derive(clap::Args)]
#[command(next_help_heading = "Conversation")]
pub(crate) struct ConversationArgs {
    /// Instructions that open a new conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) system: Option<String>,

    /// Go on with the latest conversation
    #[arg(short = 'c', long = "continue", conflicts_with_all = ["resume", "system"])]
    continue_latest: bool,

    /// Go on with the conversation that has this number, or with a file that /save wrote
    #[arg(long, value_name = "NUMBER|FILE", conflicts_with = "system")]
    resume: Option<PathBuf>,

    /// Whether the model was named by a flag or a variable. A conversation's own outranks only a setting.
    #[arg(skip)]
    pub(crate) is_model_given: bool,

    /// The same for the effort.
    #[arg(skip)]
    pub(crate) is_effort_given: bool,
}

impl ConversationArgs {
    pub(crate) fn resumes(&self) -> bool {
        self.continue_latest || self.resume.is_some()
    }

    /// The conversation to begin with. One that is resumed brings its model and its effort.
    pub(crate) fn open(
        &self,
        model: &mut ModelArgs,
        effort: Option<ReasoningEffort>,
        saves: bool,
    ) -> Result<Conversation> {
        let mut conversation = Conversation::new(saves, effort);
        conversation.transcript.set_system(self.system.as_deref());
        let held_with = match &self.resume {
            Some(name) => conversation.resume(name)?,
            None if self.continue_latest => {
                let latest = library::all()?.pop();
                let latest =
                    latest.context("no conversation is saved yet; leave --continue out")?;
                conversation.resume_saved(latest.number)?
            }
            None => None,
        };
        if self.is_effort_given {
            conversation.effort = effort;
        }
        if let Some(name) = held_with.filter(|_| !self.is_model_given) {
            model.take_up(&name)?;
        }
        Ok(conversation)
    }
}

pub(crate) struct Conversation {
    pub(crate) transcript: Transcript,
    replaced: Replaced,
    pub(crate) effort: Option<ReasoningEffort>,
    /// What `--model` would be given for the model that answers.
    model: Option<String>,
    saves: bool,
    /// Absent until it is first saved.
    slot: Option<Slot>,
    /// When what has been heard since the last save is due.
    save_at: Option<Instant>,
    pause: Duration,
    has_failed: bool,
}

impl Conversation {
    fn new(saves: bool, effort: Option<ReasoningEffort>) -> Self {
        Self {
            transcript: Transcript::default(),
            replaced: Replaced::default(),
            effort,
            model: None,
            saves,
            slot: None,
            save_at: None,
            pause: SAVE_EVERY,
            has_failed: false,
        }
    }

    pub(crate) fn set_model(&mut self, located: &Located) {
        self.model = located.lasting_name();
    }

    /// Its number, if it is on disk as it is now.
    pub(crate) fn number(&self) -> Option<u32> {
        self.slot.as_ref().filter(|_| !self.has_failed).map(|slot| slot.number)
    }

    /// Leaves this conversation where it is saved, and starts another.
    pub(crate) fn clear(&mut self, system: Option<&str>) {
        (self.transcript, self.replaced, self.slot) =
            (Transcript::default(), Replaced::default(), None);
        self.transcript.set_system(system);
    }

    /// Goes on with a file, which stays as it is, or else with the conversation of that number. Returns
    /// the model with which the latter was held.
    pub(crate) fn resume(&mut self, name: &Path) -> Result<Option<String>> {
        match name.to_str() {
            Some(number) if number.parse::<u32>().is_ok() && !name.is_file() => {
                self.resume_saved(library::find(number)?.number)
            }
            _ => {
                self.load(name, self.effort)?;
                self.slot = None;
                Ok(None)
            }
        }
    }

    fn resume_saved(&mut self, number: u32) -> Result<Option<String>> {
        let path = library::path(number)?;
        if self.slot.as_ref().is_some_and(|slot| slot.number == number) {
            return Ok(None);
        }
        let slot = if self.saves { Slot::take(number)? } else { None };
        let model = self.load(&path, None)?;
        if self.saves && slot.is_none() {
            say!("Conversation {number} is open in another chat, so this goes on as a copy.");
        }
        self.slot = slot;
        Ok(model)
    }

    /// `effort` applies if the file names none.
    fn load(&mut self, path: &Path, effort: Option<ReasoningEffort>) -> Result<Option<String>> {
        let file = File::load(path)?;
        (self.transcript, self.replaced) = (file.messages, file.replaced.unwrap_or_default());
        // The process ended during a `/retry` or an `/edit`, and a new message would lose both answers.
        if self.replaced.gave_way_to_nothing(&self.transcript) {
            self.replaced.bring_back(&mut self.transcript);
        }
        self.effort = file.reasoning_effort.and_then(|name| name.parse().ok()).or(effort);
        Ok(file.model)
    }

    pub(crate) fn is_held_with(&self, model: &str) -> bool {
        self.model.as_deref() == Some(model)
    }

    /// Adds a new message, after which only an unanswered one that it replaces can come back.
    pub(crate) fn ask(&mut self, question: Question) {
        self.replaced = Replaced::default();
        if self.transcript.unanswered().is_some() {
            self.take_back();
        }
        self.transcript.ask(question);
    }

    /// Takes the last turn out, and keeps it. Returns its question.
    pub(crate) fn take_back(&mut self) -> Option<Question> {
        self.replaced.take_last(&mut self.transcript)
    }

    /// Brings back the turn that was taken out last, if there is one.
    pub(crate) fn bring_back(&mut self) -> bool {
        let has_changed = self.replaced.bring_back(&mut self.transcript);
        if has_changed {
            self.save();
        }
        has_changed
    }

    /// Adds to the last answer. Call it now and then without any text too, so that the end gets saved.
    pub(crate) fn hear(&mut self, text: &[Event]) {
        if let Some(answer) = self.transcript.last_answer().filter(|_| !text.is_empty()) {
            text.iter().for_each(|more| answer.add(more));
            self.save_at.get_or_insert(Instant::now() + self.pause);
        }
        if self.save_at.is_some_and(|due| due <= Instant::now()) {
            self.save();
        }
    }

    pub(crate) fn end_answer(&mut self, is_whole: bool) {
        self.transcript
            .last_answer()
            .into_iter()
            .for_each(|answer| answer.is_unfinished = !is_whole);
        self.save();
    }

    /// A failure does not end the chat, since the next save may work, and so may `/save`.
    pub(crate) fn save(&mut self) {
        let began = Instant::now();
        let result = if self.saves { self.write() } else { Ok(()) };
        if let Some(error) = result.as_ref().err().filter(|_| !self.has_failed) {
            tracing::warn!(
                "the conversation is not being saved: {}; make room in Deltafin's data folder, or \
                 keep it with /save FILE",
                terminal::describe(error)
            );
        }
        (self.has_failed, self.save_at) = (result.is_err(), None);
        self.pause = SAVE_EVERY.max(began.elapsed() * SAVING_ONE_IN);
    }

    fn write(&mut self) -> Result<()> {
        if self.transcript.questions().next().is_none() && self.slot.is_none() {
            return Ok(());
        }
        let slot = self.slot.take().map_or_else(Slot::new, Ok)?;
        let path = library::path(self.slot.insert(slot).number)?;
        let mut file = File::new(&self.transcript);
        file.model.clone_from(&self.model);
        file.reasoning_effort = self.effort.map(|effort| effort.to_string());
        file.replaced = Some(&self.replaced).filter(|replaced| !replaced.is_empty());
        file.write(&path)
    }
}
