//! A Hugging Face checkpoint folder, read in place.
//!
//! The headers say everything, so the index file is not read.

mod experts;
pub(crate) mod header;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::experts::CheckpointExperts;
use self::header::Start;
use crate::blob::Blob;
use crate::cache::ExpertSource;
use crate::layout::Layout;
use crate::{Contents, Error, ExpertSpec, Inventory, Result, ShardRange, TensorInfo};

const SINGLE_FILE: &str = "model.safetensors";
const MAX_SHARDS: usize = 10_000;
/// The shards that follow the one with this tensor hold only K3's vision tower.
const K3_HEAD: &str = "language_model.lm_head.weight";

pub(crate) struct Checkpoint {
    dir: PathBuf,
    inventory: Inventory,
    /// The first shard that we do without, and what is the matter with it.
    absent: Option<(PathBuf, &'static str)>,
}

impl Checkpoint {
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        let mut inventory = Inventory::new(dir);
        let mut absent = None;
        for name in shard_names(dir)? {
            let path = dir.join(&name);
            let problem = match header::read(&path) {
                Ok(Start::Header { file_bytes, json }) => {
                    inventory.add_header(&name, file_bytes, &json)?;
                    continue;
                }
                Ok(Start::LfsPointer) => {
                    "is a Git LFS pointer, not the weights that `git lfs pull` would fetch"
                }
                Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::NotFound => {
                    "is missing"
                }
                Err(error) => return Err(error),
            };
            if !inventory.tensors().contains_key(K3_HEAD) {
                return Err(Error::bad_file(&path, problem));
            }
            absent.get_or_insert((path, problem));
        }
        Ok(Self { dir: dir.to_owned(), inventory, absent })
    }
}

/// How many tensors the checkpoint in `dir` has, not counting K3's experts.
pub fn checkpoint_tensors(dir: &Path) -> Result<usize> {
    Ok(Checkpoint::open(dir)?.inventory.tensors().len())
}

/// The shards that the folder should have, judging by the names of those that it has.
fn shard_names(dir: &Path) -> Result<Vec<String>> {
    let names = dir.read_dir().and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<Vec<_>>>()
    });
    let names = names.map_err(Error::io("list", dir))?;
    shard_names_among(dir, names.into_iter().filter_map(|name| name.into_string().ok()))
}

/// The same for a folder or repository `dir` that has these files.
pub(crate) fn shard_names_among(
    dir: &Path,
    names: impl Iterator<Item = String>,
) -> Result<Vec<String>> {
    // Each series, by the width of its numbers and its total as written, with one of its files.
    let mut series = BTreeMap::new();
    for name in names {
        if name == SINGLE_FILE {
            return Ok(vec![name]);
        }
        let middle = name.strip_prefix("model-").and_then(|n| n.strip_suffix(".safetensors"));
        if let Some((number, total)) = middle.and_then(|middle| middle.split_once("-of-"))
            && let (Ok(_), Ok(count)) = (number.parse::<u64>(), total.parse::<usize>())
        {
            series.insert((number.len(), total.to_owned()), (count, name.to_owned()));
        }
    }
    let refuse = |reason: String| Err(Error::NotAModel { path: dir.to_owned(), reason });
    match &series.into_iter().collect::<Vec<_>>()[..] {
        [] => refuse(format!("it has no {SINGLE_FILE} and no numbered shards of one")),
        [((width, total), (count @ 1..=MAX_SHARDS, _))] => {
            Ok((1..=*count).map(|n| format!("model-{n:0width$}-of-{total}.safetensors")).collect())
        }
        [(_, (count, _))] => refuse(format!("it claims {count} shards, not 1 to {MAX_SHARDS}")),
        [(_, (_, one)), (_, (_, other)), ..] => Err(Error::Invalid(format!(
            "{} mixes the shards of two checkpoints, such as {one} and {other}; \
             move one set to another folder",
            dir.display()
        ))),
    }
}

impl crate::sidecar::InPlace for Checkpoint {
    fn tensors(&self) -> &BTreeMap<String, TensorInfo> {
        self.inventory.tensors()
    }
}

impl Layout for Checkpoint {
    fn meta_dir(&self) -> &Path {
        &self.dir
    }

    fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.inventory.tensors().get(name)
    }

    fn lacks(&self, name: &str) -> Error {
        match &self.absent {
            Some((path, problem)) => {
                Error::bad_file(path, format!("{problem}, and no other shard has {name}"))
            }
            None => Error::mismatch(&self.dir, format!("it has no tensor {name}")),
        }
    }

    fn released(&self, name: &str) -> Result<Blob> {
        let info = self.tensor(name).ok_or_else(|| self.lacks(name))?;
        let ShardRange { shard, offset, len } = info.range;
        Ok(Blob::plain(self.inventory.path(shard), offset, len))
    }

    fn experts(&self, spec: &ExpertSpec) -> Result<Arc<dyn ExpertSource>> {
        Ok(Arc::new(CheckpointExperts::new(&self.dir, self.contents(spec)?)?))
    }

    fn contents(&self, spec: &ExpertSpec) -> Result<Contents> {
        self.inventory.contents(spec)
    }
}
