//! Hugging Face's own variables, which decide where downloads come from and where they are kept.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
use deltafin_hub::{Cache, Hub};

use crate::location::path_variable;

/// The cache that Hugging Face's tools share.
pub(crate) fn cache() -> Result<Cache> {
    let dir = path_variable("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
    dir.map(Cache::new).context("there is no home folder to keep downloads in; set HF_HOME")
}

/// A client for `HF_ENDPOINT`, with `HF_TOKEN` or else the token that `hf auth login` saved.
pub(crate) fn connect() -> Result<Hub> {
    let token = variable("HF_TOKEN").or_else(|| Cache::new(home()?.join("hub")).token());
    let mut builder = Hub::builder().token(token);
    if let Some(endpoint) = variable("HF_ENDPOINT") {
        builder = builder.endpoint(endpoint);
    }
    Ok(builder.build()?)
}

/// Whether `HF_HUB_OFFLINE` forbids downloads.
pub(crate) fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn home() -> Option<PathBuf> {
    let caches =
        || path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
