//! Hugging Face's own variables, which decide where downloads come from and where they are kept.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use deltafin_hub::{Cache, Hub};
use deltafin_storage::OpenOptions;

use crate::compat;
use crate::location::path_variable;

/// The cache that Hugging Face's tools share.
pub(crate) fn cache() -> Result<Cache> {
    let dir = path_variable("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
    dir.map(Cache::new).context("there is no home folder to keep downloads in; set HF_HOME")
}

/// A client for `HF_ENDPOINT`, with `HF_TOKEN` or else the token that `hf auth login` saved.
pub(crate) fn connect() -> Result<Hub> {
    let mut builder = compat::with_mirror(Hub::builder());
    if let Some(token) = variable("HF_TOKEN") {
        builder = builder.token(Some(token));
    } else if let Some(path) =
        path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))
    {
        builder = builder
            .token(deltafin_sys::text::read(&path, 1 << 16).ok())
            .token_source(path.to_string_lossy());
    }
    if let Some(endpoint) = variable("HF_ENDPOINT") {
        builder = builder.endpoint(endpoint);
    }
    if let Some(seconds) = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok()) {
        builder = builder.stall_timeout(Duration::from_secs(seconds).max(Duration::from_secs(1)));
    }
    Ok(builder.build()?)
}

/// A client for a command whose purpose is to download.
pub(crate) fn online() -> Result<Hub> {
    ensure!(!is_offline(), "this needs the hub, and HF_HUB_OFFLINE is set; unset it");
    connect()
}

/// How to open a model to run it: one that lacks experts downloads them on first use.
pub(crate) fn open_options() -> OpenOptions {
    let options = compat::open_options();
    match connect() {
        _ if is_offline() => options,
        Ok(hub) => options.hub(hub),
        // Most models need no hub, and run whatever its variables say.
        Err(error) => {
            tracing::warn!("nothing can be downloaded: {error}");
            options
        }
    }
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

/// A variable's text, trimmed. An empty one counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
