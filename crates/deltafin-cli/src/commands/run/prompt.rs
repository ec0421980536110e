//! The prompt of `run`, from its flags to its ids.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use deltafin_model::internal::Tower;
use deltafin_storage::Weights;
use deltafin_text::{Image, Message, Prompt, Tokenizer};

use crate::{
    commands::tokenize::encode_raw, compat, engine::EngineArgs, generate::SamplingArgs, images,
    input::Lines,
};

pub(crate) const DEFAULT_PROMPT: &str = "The capital of France is";

/// Shorter prompts nearly always fit, and are not worth opening the model twice.
const CHECK_LENGTH_FROM: usize = 2048;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("turn").args(["chat", "images"]).multiple(true))]
pub(super) struct PromptArgs {
    /// The text to continue, or with --chat the question
    #[arg(long, value_name = "TEXT", group = "source", allow_hyphen_values = true, default_value = DEFAULT_PROMPT)]
    prompt: String,

    /// Read the prompt from a UTF-8 or UTF-16 file, or from standard input with -
    #[arg(long, value_name = "FILE", group = "source")]
    prompt_file: Option<PathBuf>,

    /// Give the prompt as token ids, such as 1,2,3
    #[arg(
        long,
        value_name = "IDS",
        group = "source",
        conflicts_with_all = ["chat", "images"],
        allow_hyphen_values = true
    )]
    prompt_ids: Option<String>,

    /// Send the prompt as a user's message in the model's chat format
    #[arg(long)]
    chat: bool,

    /// Show the model a PNG, JPEG, WebP or GIF file before the prompt; implies --chat, and may be repeated
    #[arg(long = "image", value_name = "FILE", requires = "source")]
    images: Vec<PathBuf>,

    /// A system message for --chat
    #[arg(long, value_name = "TEXT", requires = "turn", allow_hyphen_values = true)]
    system: Option<String>,

    /// Turn spellings such as <|open|> in a raw prompt into control tokens
    #[arg(long, conflicts_with_all = ["chat", "images", "prompt_ids"])]
    control_tokens: bool,
}

pub(super) enum Source {
    Text(String),
    Ids(Vec<u32>),
}

pub(super) struct Encoded {
    pub(super) text: Option<String>,
    pub(super) ids: Vec<u32>,
    /// Present if it opens a chat turn.
    pub(super) chat: Option<Prompt>,
    pub(super) tokenizer: Option<Tokenizer>,
}

impl PromptArgs {
    pub(super) fn read(&self) -> Result<Source> {
        let source = match (&self.prompt_ids, &self.prompt_file) {
            (Some(ids), _) => {
                Source::Ids(parse_ids(ids).map_err(|why| anyhow!("--prompt-ids: {why}"))?)
            }
            (_, Some(path)) => Source::Text(Lines::open(path)?.read_all()?),
            _ => Source::Text(self.prompt.clone()),
        };
        match &source {
            Source::Text(text) if text.is_empty() => {
                bail!("the prompt is empty; give it some text")
            }
            Source::Ids(ids) if ids.is_empty() => {
                bail!("the prompt is empty; give at least one id")
            }
            _ => Ok(source),
        }
    }

    pub(super) fn read_images(&self) -> Result<Vec<Image>> {
        self.images.iter().map(|path| images::read(path)).collect()
    }

    pub(super) fn encode(
        &self,
        source: Source,
        images: Vec<Image>,
        dir: &Path,
        sampling: &SamplingArgs,
        image_tokens: usize,
    ) -> Result<Encoded> {
        let text = match source {
            Source::Ids(ids) => {
                return Ok(Encoded { text: None, ids, chat: None, tokenizer: None });
            }
            Source::Text(text) => text,
        };
        let meta_dir = deltafin_storage::meta_dir(dir)?;
        if !Tokenizer::exists(&meta_dir) {
            // A folder that holds no model at all deserves that message instead.
            deltafin_storage::Weights::open(dir, &Default::default())?;
            bail!(
                "{} has no tokenizer; copy the model's tokenizer files there, or use --prompt-ids",
                meta_dir.display()
            );
        }
        let tokenizer = Tokenizer::open(meta_dir)?.image_tokens(image_tokens);
        let (ids, chat) = if self.chat || !images.is_empty() {
            let question = images.into_iter().fold(Message::user(&text), Message::with_image);
            let messages = self.system.iter().map(Message::system).chain([question]);
            let prompt = tokenizer.encode_chat(&sampling.request(messages.collect()))?;
            prompt.images().iter().for_each(images::announce);
            (prompt.ids.clone(), Some(prompt))
        } else {
            (encode_raw(&tokenizer, &text, self.control_tokens)?, None)
        };
        Ok(Encoded { text: Some(text), ids, chat, tokenizer: Some(tokenizer) })
    }
}

impl Encoded {
    /// Refuses a prompt that cannot fit, or whose images cannot be read, without the wait for the model
    /// to load.
    pub(super) fn check(&self, engine: &EngineArgs, dir: &Path) -> Result<()> {
        if self.chat.as_ref().is_some_and(|chat| !chat.images().is_empty()) {
            let weights = Weights::open(dir, &compat::open_options())?;
            Tower::open(&weights).context("this model cannot read images")?;
        }
        let tokens = self.ids.len();
        if tokens > CHECK_LENGTH_FROM {
            let limit =
                engine.builder(dir).plan_for(deltafin_sys::memory::available())?.max_context;
            if tokens > limit {
                bail!(
                    "the prompt is too long: it has {tokens} tokens, and {limit} fit; shorten it"
                );
            }
        }
        Ok(())
    }
}

/// Reads `1,2,3`, with or without spaces and JSON's brackets.
pub(crate) fn parse_ids(text: &str) -> Result<Vec<u32>, String> {
    let text = text.trim();
    let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let words = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let id = |word: &str| {
        word.parse().map_err(|_| {
            format!("{word:?} is not a token id; write ids of the vocabulary, such as 1,2,3")
        })
    };
    words.map(id).collect()
}
