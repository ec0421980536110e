//! A conversation's messages, and the file in which they are saved.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use deltafin_text::{Message, Reply};
use serde::{Deserialize, Serialize};

use crate::input::Lines;

const FORMAT: &str = "deltafin-conversation";
const VERSION: u32 = 1;

#[derive(Default)]
pub(super) struct Transcript(Vec<Entry>);

/// A message as OpenAI's protocol spells it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum Entry {
    System {
        content: String,
    },
    User {
        content: String,
    },
    Assistant {
        content: String,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        reasoning_content: String,
    },
}

#[derive(Serialize, Deserialize)]
struct File<Messages> {
    format: String,
    version: u32,
    messages: Messages,
}

impl Transcript {
    pub(super) fn new(system: Option<&str>) -> Self {
        Self(Vec::from_iter(system.map(|text| Entry::System { content: text.into() })))
    }

    pub(super) fn turns(&self) -> usize {
        self.0.iter().filter(|entry| matches!(entry, Entry::Assistant { .. })).count()
    }

    /// The reply brings its thinking along, which K3 was trained to see again.
    pub(super) fn add(&mut self, question: &str, reply: Reply) {
        let Reply { content, reasoning: reasoning_content, .. } = reply;
        let question = Entry::User { content: question.into() };
        self.0.extend([question, Entry::Assistant { content, reasoning_content }]);
    }

    pub(super) fn messages(&self) -> impl Iterator<Item = Message> {
        self.0.iter().map(|entry| match entry {
            Entry::System { content } => Message::system(content),
            Entry::User { content } => Message::user(content),
            Entry::Assistant { content, reasoning_content } => {
                Message::assistant(content).with_reasoning(reasoning_content)
            }
        })
    }

    pub(super) fn load(path: &Path) -> Result<Self> {
        let (text, name) = (Lines::open(path)?.read_all()?, path.display());
        let foreign = |error| {
            anyhow!("{name} is not a saved conversation ({error}); name a file that /save wrote")
        };
        let File::<serde::de::IgnoredAny> { format, version, .. } =
            serde_json::from_str(&text).map_err(foreign)?;
        ensure!(
            (&*format, version) == (FORMAT, VERSION),
            "{name} is {format:?} version {version}, and this Deltafin reads {FORMAT:?} version \
             {VERSION}; upgrade it, or name another file"
        );
        Ok(Self(serde_json::from_str::<File<_>>(&text).map_err(foreign)?.messages))
    }

    /// Writes a file that only its owner can read. It replaces nothing but another conversation.
    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let name = path.display();
        ensure!(
            path.symlink_metadata().is_err() || path.is_file() && Self::load(path).is_ok(),
            "{name} exists and is not a saved conversation; name another file"
        );
        let file = File { format: FORMAT.into(), version: VERSION, messages: &self.0 };
        let write = || -> Result<()> {
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let text = serde_json::to_string_pretty(&file)? + "\n";
            Ok(deltafin_sys::file::replace(&path, text.as_bytes())?)
        };
        write().with_context(|| format!("cannot write {name}; name a file in a writable folder"))
    }
}
