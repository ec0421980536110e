//! Finding the hub's hashes for the files of a checkpoint.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use deltafin_hub::{
    DSPARK, Digest, Hub, KIMI_K3, KIMI_K31, QWEN3_LARGE, QWEN3_SMALL, RemoteFile, Repo, SMOLLM2,
    STARTER,
};
use deltafin_storage::internal::download_note;
use deltafin_storage::{Error, Result};

#[derive(Default)]
pub(crate) struct Hashes {
    by_name: BTreeMap<String, Digest>,
    /// Where they came from.
    pub(crate) source: String,
    /// Why a file may have none.
    pub(crate) lack: String,
}

impl Hashes {
    /// Those of `repo`, else those that Hugging Face's tools have left beside the files, else those
    /// of the pinned model that has this very `config.json`.
    pub(crate) fn find(dir: &Path, hub: Option<&Hub>, repo: Option<&Repo>) -> Result<Self> {
        if let Some(repo) = repo {
            return Ok(Self::listed(repo.id(), repo.commit(), repo.files()?));
        }
        let mut by_name = BTreeMap::new();
        for entry in dir.read_dir().map_err(Error::io("list", dir))?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            by_name.extend(recorded(dir, &name).map(|digest| (name, digest)));
        }
        if by_name.keys().any(|name| name.ends_with(".safetensors")) {
            let source = "as Hugging Face's tools recorded them for the download".into();
            return Ok(Self { by_name, source, lack: "none was recorded for them".into() });
        }

        let is_config = |file: &RemoteFile| {
            file.name == "config.json" && file.is_intact_at(&dir.join(&file.name))
        };
        let pinned = [KIMI_K3, KIMI_K31, STARTER, DSPARK, QWEN3_SMALL, QWEN3_LARGE, SMOLLM2];
        let lacking = |lack: String| Ok(Self { lack, ..Self::default() });
        let Some(model) = pinned.iter().find(|model| model.files().iter().any(is_config)) else {
            return lacking(
                "its repository is not known; `deltafin verify --repo OWNER/NAME` names it".into(),
            );
        };
        if ![KIMI_K3.id, KIMI_K31.id].contains(&model.id) {
            return Ok(Self::listed(model.id, model.commit, model.files()));
        }
        match hub.map(|hub| hub.repo(model.id, model.commit)?.files()) {
            Some(Ok(files)) => Ok(Self::listed(model.id, model.commit, files)),
            Some(Err(error)) => lacking(format!("the hub could not give them ({error})")),
            None => lacking("downloads are off".into()),
        }
    }

    fn listed(id: &str, commit: &str, files: Vec<RemoteFile>) -> Self {
        Self {
            by_name: files.into_iter().map(|file| (file.name, file.digest)).collect(),
            source: format!("those of {id} at {commit}"),
            lack: format!("{id} has no files of their names"),
        }
    }

    pub(crate) fn of(&self, name: &str) -> Option<Digest> {
        self.by_name.get(name).copied()
    }
}

/// In the Hugging Face cache, a file is a link to a blob that is named by its hash. A download to a
/// folder of the user's leaves a note for each file.
fn recorded(dir: &Path, name: &str) -> Option<Digest> {
    if let Ok(blob) = fs::read_link(dir.join(name))
        && blob.parent().is_some_and(|blobs| blobs.ends_with("blobs"))
    {
        return Digest::parse(blob.file_name()?.to_str()?);
    }
    let [_, hash] = download_note(dir, name)?;
    Digest::parse(&hash)
}
