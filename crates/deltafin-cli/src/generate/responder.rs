//! What answers: an engine in this process, or this user's server if that has the model loaded already.

use std::path::Path;

use anyhow::Result;
use deltafin_engine::Engine;
use deltafin_text::Tokenizer;

use super::remote;
use crate::engine::EngineArgs;
use crate::location::Located;
use crate::servers::{self, Notice};
use crate::serving::PrefixArgs;
use crate::terminal;

#[derive(clap::Args)]
#[command(next_help_heading = "Conversation")]
pub(super) struct ServerArgs {
    /// Load the model here, even if your server is running it
    #[arg(long)]
    no_server: bool,

    /// Use that server, whatever the settings say
    #[arg(long, conflicts_with = "no_server")]
    server: bool,
}

pub(crate) enum Responder {
    Engine(Engine),
    Server(Notice, Tokenizer),
}

/// The model, and the server that is to run it, if any.
pub(crate) struct Choice {
    pub(crate) located: Located,
    server: Option<Notice>,
}

impl ServerArgs {
    /// A command `needs_engine` if it has a flag that no server can follow, such as one that measures.
    pub(super) fn choose(
        &self,
        engine: &mut EngineArgs,
        prefix: &PrefixArgs,
        needs_engine: bool,
    ) -> Result<Choice> {
        let notices = if self.server || !self.no_server { servers::running() } else { Vec::new() };
        let mut objections = Vec::new();
        for notice in notices {
            let url = notice.url();
            if let Some(reason) = objection(&notice, engine, prefix, needs_engine)? {
                objections.push(format!("The server at {url} is not used, since {reason}."));
                continue;
            }
            let Some(is_ready) = remote::is_ready(&notice) else { continue };
            let located = Located { dir: notice.model.clone(), is_starter: notice.is_starter };
            let flags: String = notice.flags.iter().map(|flag| format!(" {flag}")).collect();
            say!(
                "Using your server at {url}, which runs {}{flags}. --no-server loads the model here.",
                located.name()
            );
            if !is_ready {
                say!("It is still loading, and will answer when it is done.");
            }
            engine.take_image_tokens(&notice.flags);
            return Ok(Choice { located, server: Some(notice) });
        }
        objections.iter().for_each(|objection| say!("{objection}"));
        Ok(Choice { located: engine.model.locate()?, server: None })
    }
}

/// Why a server would not give what the flags ask for.
fn objection(
    notice: &Notice,
    engine: &EngineArgs,
    prefix: &PrefixArgs,
    needs_engine: bool,
) -> Result<Option<String>> {
    let is_same_folder = |dir: &Path| dir.canonicalize().is_ok_and(|dir| dir == notice.model);
    let has_the_model = match engine.model.own_folder()? {
        Some(dir) => is_same_folder(&dir),
        // Where no model is named or installed, any is better than the starter.
        None => notice.is_starter || !engine.model.names_starter(),
    };
    let missing = engine.text_flags().into_iter().find(|flag| !notice.flags.contains(flag));
    Ok(if !has_the_model {
        Some(format!("its model is another (--model {})", terminal::quoted(&notice.model)))
    } else if let Some(flag) = missing {
        Some(format!("it was not started with {flag}"))
    } else if notice.writes_snapshots && prefix.forbids_disk() {
        Some("it writes snapshots to disk".into())
    } else {
        needs_engine.then(|| "it cannot follow all of these flags".into())
    })
}

impl Choice {
    pub(crate) fn is_local(&self) -> bool {
        self.server.is_none()
    }

    /// Loads the model, unless the server has it.
    pub(crate) fn open(&self, engine: &EngineArgs, prefix: &PrefixArgs) -> Result<Responder> {
        let dir = &self.located.dir;
        let Some(notice) = self.server.clone() else {
            return Ok(Responder::Engine(engine.open_engine(dir, prefix, 0)?));
        };
        let tokenizer = match engine.tokenizer.clone() {
            Some(tokenizer) => tokenizer,
            None => Tokenizer::open(deltafin_storage::meta_dir(dir)?)?,
        };
        Ok(Responder::Server(notice, tokenizer.image_tokens(engine.image_tokens())))
    }
}

impl Responder {
    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        match self {
            Self::Engine(engine) => Ok(engine.model().tokenizer()?),
            Self::Server(_, tokenizer) => Ok(tokenizer),
        }
    }

    pub(crate) fn vocab_size(&self) -> usize {
        match self {
            Self::Engine(engine) => engine.model().vocab_size(),
            Self::Server(_, tokenizer) => tokenizer.vocab_size(),
        }
    }

    pub(crate) fn stop_ids(&self) -> &[u32] {
        match self {
            Self::Engine(engine) => engine.model().stop_ids(),
            Self::Server(_, tokenizer) => tokenizer.stop_ids(),
        }
    }
}
