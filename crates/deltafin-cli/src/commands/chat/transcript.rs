//! A conversation's messages, and the file in which they are saved.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use deltafin_text::{Image, Message, Reply};
use serde::{Deserialize, Serialize};

use crate::input::Lines;

const FORMAT: &str = "deltafin-conversation";
/// Version 2 adds images. A conversation without any is written as version 1, which any release reads.
const VERSION: u32 = 2;
const MAX_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub(super) struct Transcript(Vec<Entry>);

/// A message as OpenAI's protocol spells it, but for its images.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum Entry {
    System {
        content: String,
    },
    User {
        content: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        images: Vec<SavedImage>,
    },
    Assistant {
        content: String,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        reasoning_content: String,
    },
}

/// The whole file is saved, so the conversation does not depend on where that was.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "DataUrl", into = "DataUrl")]
struct SavedImage(Image);

#[derive(Serialize, Deserialize)]
struct DataUrl {
    url: String,
}

impl From<SavedImage> for DataUrl {
    fn from(image: SavedImage) -> Self {
        Self { url: image.0.to_data_url() }
    }
}

impl TryFrom<DataUrl> for SavedImage {
    type Error = deltafin_text::Error;

    fn try_from(DataUrl { url }: DataUrl) -> Result<Self, Self::Error> {
        Image::from_data_url("a part of the saved conversation", &url).map(Self)
    }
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
    pub(super) fn add(&mut self, question: &str, images: Vec<Image>, reply: Reply) {
        let Reply { content, reasoning: reasoning_content, .. } = reply;
        let images = images.into_iter().map(SavedImage).collect();
        let question = Entry::User { content: question.into(), images };
        self.0.extend([question, Entry::Assistant { content, reasoning_content }]);
    }

    pub(super) fn messages(&self) -> impl Iterator<Item = Message> {
        self.0.iter().map(|entry| match entry {
            Entry::System { content } => Message::system(content),
            Entry::User { content, images } => {
                let images = images.iter().map(|image| image.0.clone());
                images.fold(Message::user(content), Message::with_image)
            }
            Entry::Assistant { content, reasoning_content } => {
                Message::assistant(content).with_reasoning(reasoning_content)
            }
        })
    }

    pub(super) fn load(path: &Path) -> Result<Self> {
        let (text, name) = (Lines::open_within(path, MAX_BYTES)?.read_all()?, path.display());
        let foreign = |error| {
            anyhow!("{name} is not a saved conversation ({error}); name a file that /save wrote")
        };
        let File::<serde::de::IgnoredAny> { format, version, .. } =
            serde_json::from_str(&text).map_err(foreign)?;
        ensure!(
            format == FORMAT && (1..=VERSION).contains(&version),
            "{name} is {format:?} version {version}, and this Deltafin reads {FORMAT:?} up to \
             version {VERSION}; upgrade it, or name another file"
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
        let has_images =
            |entry: &Entry| matches!(entry, Entry::User { images, .. } if !images.is_empty());
        let version = if self.0.iter().any(has_images) { VERSION } else { 1 };
        let file = File { format: FORMAT.into(), version, messages: &self.0 };
        let text = serde_json::to_string_pretty(&file)? + "\n";
        ensure!(
            text.len() as u64 <= MAX_BYTES,
            "the conversation is beyond the limit of 1 GiB for a saved one; use smaller images"
        );
        let write = || -> Result<()> {
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            Ok(deltafin_sys::file::replace(&path, text.as_bytes())?)
        };
        write().with_context(|| format!("cannot write {name}; name a file in a writable folder"))
    }
}
