//! Telling apart the releases that have K3's names for their files and tensors.

use std::collections::BTreeMap;
use std::path::Path;

use deltafin_hub::KIMI_K31;
use serde_json::Value;

use crate::files::read_bounded;
use crate::spec::MAX_CONFIG_BYTES;
use crate::{Error, Result, meta_dir};

/// Whether the model in `dir` is a Kimi K3.1, if its `config.json` can be read. Its `dsa_config` decides,
/// since people change its `model_type` to get it into engines for K3.
pub fn is_kimi_k31(dir: &Path) -> Option<bool> {
    Some(!model_config(&meta_dir(dir).ok()?)?["text_config"]["dsa_config"].is_null())
}

/// A model's `config.json`, for a glance at it. Opening the model says what is wrong with one.
pub fn model_config(meta_dir: &Path) -> Option<Value> {
    let text = deltafin_sys::text::read(&meta_dir.join("config.json"), MAX_CONFIG_BYTES).ok()?;
    serde_json::from_str(&text).ok()
}

/// Whether a tensor is part of an indexer, which is all that K3.1 has and K3 lacks.
pub(crate) fn is_indexers(name: &str) -> bool {
    name.contains(".self_attn.indexer.")
}

/// The commit and the hash that `hf download --local-dir` has noted for the file `name` in `dir`.
pub fn download_note(dir: &Path, name: &str) -> Option<[String; 2]> {
    let note = dir.join(format!(".cache/huggingface/download/{name}.metadata"));
    let text = String::from_utf8(read_bounded(&note, 4096).ok()?).ok()?;
    let mut lines = text.lines().map(|line| line.trim().to_owned());
    Some([lines.next()?, lines.next()?])
}

/// Refuses a folder in which a download of K3.1 has replaced some of K3's `shards`, or the reverse. A
/// download that finishes notes its commit for every file, even for those that were there already.
pub(crate) fn refuse_mixture(dir: &Path, shards: &[String]) -> Result<()> {
    let mut by_commit = BTreeMap::new();
    for shard in shards {
        if let Some([commit, _]) = download_note(dir, shard) {
            by_commit.entry(commit).or_insert(shard);
        }
    }
    let has_k31 = || by_commit.contains_key(KIMI_K31.commit) || is_kimi_k31(dir) == Some(true);
    match by_commit.values().collect::<Vec<_>>()[..] {
        [one, other, ..] if has_k31() => Err(Error::Invalid(format!(
            "{} may mix Kimi K3 and K3.1, since {one} and {other} were downloaded from different \
             commits; run `hf download` for the whole of one model again",
            dir.display()
        ))),
        _ => Ok(()),
    }
}

/// Refuses NVIDIA's NVFP4 copies. `path` names the configuration in the error.
pub(crate) fn refuse_nvfp4(path: &Path, config: &Value) -> Result<()> {
    for section in [config, &config["text_config"]] {
        let method = &section["quantization_config"]["quant_method"];
        if method.as_str().is_some_and(|method| method.starts_with("modelopt")) {
            return Err(Error::Invalid(format!(
                "{} has the quant_method {method} of an NVFP4 copy, which Deltafin does not run; \
                 use the weights as they were released",
                path.display()
            )));
        }
    }
    Ok(())
}
