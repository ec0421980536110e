//! Checkpoints in the Hugging Face cache, where a repository's folder has a snapshot for each commit.

use std::fs;
use std::path::{Path, PathBuf};

use deltafin_hub::{KIMI_K3, KIMI_K31};

use super::shard_names;

/// K3's last shards hold only its vision tower, without which it runs.
const VISION_SHARDS: usize = 2;

/// The snapshots in `repo` that have a configuration: the commit that we pin, `main`, then the rest.
fn snapshots(repo: &Path) -> Vec<PathBuf> {
    let main = fs::read_to_string(repo.join("refs/main")).unwrap_or_default();
    let entries = repo.join("snapshots").read_dir().into_iter().flatten().flatten();
    let mut found: Vec<_> = entries.map(|entry| entry.path()).collect();
    found.retain(|dir| dir.join("config.json").exists());
    found.sort_by_key(|dir| {
        let is_pinned = dir.ends_with(KIMI_K3.commit) || dir.ends_with(KIMI_K31.commit);
        (!is_pinned, !dir.ends_with(main.trim()), dir.clone())
    });
    found
}

/// A snapshot that has its weights, in a repository's folder such as `models--moonshotai--Kimi-K3`.
pub fn complete_snapshot(repo: &Path) -> Option<PathBuf> {
    snapshots(repo).into_iter().find(|dir| {
        let Ok(names) = shard_names(dir) else { return false };
        let needed = names.len().saturating_sub(VISION_SHARDS).max(1);
        names[..needed].iter().all(|name| dir.join(name).exists())
    })
}

/// The folder of the model that `dir` names: its snapshot if it is a repository's folder in the
/// Hugging Face cache, and otherwise `dir` itself.
pub fn model_folder(dir: &Path) -> PathBuf {
    if dir.join("config.json").exists() {
        return dir.to_owned();
    }
    // An unfinished snapshot gets the error that names its missing shard.
    let snapshot = complete_snapshot(dir).or_else(|| snapshots(dir).into_iter().next());
    snapshot.unwrap_or_else(|| dir.to_owned())
}
