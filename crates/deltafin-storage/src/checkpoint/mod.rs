//! A Hugging Face checkpoint folder, read in place.
//!
//! The headers say everything, so the index file is not read.

mod experts;
pub(crate) mod header;
pub(crate) mod snapshots;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_cache::ExpertSource;
use deltafin_io::{Location, Readers};

use self::experts::CheckpointExperts;
use self::header::Start;
use crate::blob::Blob;
use crate::fingerprint::Fingerprint;
use crate::layout::{InPlace, Layout, volume_on_device};
use crate::zeros::{ZeroRule, find_hole};
use crate::{
    Contents, Error, ExpertSpec, Inventory, OpenOptions, Result, Shard, ShardRange, TensorInfo,
    release,
};

const SINGLE_FILE: &str = "model.safetensors";
const REMEDY: &str = "download this file again";
const MAX_SHARDS: usize = 10_000;
/// The shards that follow the one with this tensor hold only K3's vision tower.
const K3_HEAD: &str = "language_model.lm_head.weight";

pub struct Checkpoint {
    dir: PathBuf,
    inventory: Inventory,
    /// Each shard's volume and file.
    files: Vec<(usize, Arc<Path>)>,
    home_volume: usize,
    readers: Readers,
    /// The first shard that we do without, and what is the matter with it.
    absent: Option<(PathBuf, &'static str)>,
    allow_zeros: bool,
}

impl Checkpoint {
    pub fn open(dir: &Path, options: &OpenOptions) -> Result<Self> {
        // Its headers have types that we do not know, which would be a less helpful error.
        if let Some(config) = release::model_config(dir) {
            release::refuse_nvfp4(&dir.join("config.json"), &config)?;
        }
        let checkpoint = Self::read_headers(dir, options)?;
        if !checkpoint.allow_zeros {
            (0..checkpoint.shards().len()).try_for_each(|shard| checkpoint.refuse_holes(shard))?;
        }
        Ok(checkpoint)
    }

    pub fn shards(&self) -> &[Shard] {
        self.inventory.shards()
    }

    /// The error for the first shard that the model can run without, and that is not there.
    pub fn missing_shard(&self) -> Option<Error> {
        self.absent.as_ref().map(|(path, problem)| Error::bad_file(path, *problem))
    }

    pub fn refuse_holes(&self, shard: usize) -> Result<()> {
        let mut rules = Vec::new();
        for (name, info) in self.inventory.tensors().iter().filter(|t| t.1.range.shard == shard) {
            rules.push((info.range.offset, ZeroRule::tensor(name, info, info.range.len)));
        }
        let path = self.inventory.path(shard);
        let Some(Range { start, end }) = find_hole(&path, &rules) else { return Ok(()) };
        let problem = format!(
            "has a hole of {} bytes from byte {start} on, as an unfinished download does",
            end - start
        );
        Err(Error::bad_file(&path, problem))
    }

    pub fn read_headers(dir: &Path, options: &OpenOptions) -> Result<Self> {
        let mut inventory = Inventory::new(dir);
        let (names, mut absent) = (shard_names(dir)?, None);
        release::refuse_mixture(dir, &names)?;
        for name in names {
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
        // Shards may be links to other drives, each of which deserves its own readers.
        let (mut volumes, mut files) = (Vec::<PathBuf>::new(), Vec::new());
        for shard in 0..inventory.shards().len() {
            let path = inventory.path(shard);
            let mut folder = path.canonicalize().map_err(Error::io("find", &path))?;
            folder.pop();
            files.push((volume_of(&mut volumes, folder), path.into()));
        }
        let home_volume = volume_on_device(&mut volumes, dir);
        Ok(Self {
            dir: dir.to_owned(),
            readers: options.readers(&volumes)?,
            inventory,
            files,
            home_volume,
            absent,
            allow_zeros: options.allow_zeros,
        })
    }
}

/// The number of `folder` among `volumes`, to which it is added if need be.
fn volume_of(volumes: &mut Vec<PathBuf>, folder: PathBuf) -> usize {
    if let Some(volume) = volumes.iter().position(|known| *known == folder) {
        return volume;
    }
    volumes.push(folder);
    volumes.len() - 1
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
pub fn shard_names_among(dir: &Path, names: impl Iterator<Item = String>) -> Result<Vec<String>> {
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

impl InPlace for Checkpoint {
    fn home_volume(&self) -> usize {
        self.home_volume
    }

    fn tensors(&self) -> &BTreeMap<String, TensorInfo> {
        self.inventory.tensors()
    }
}

impl Layout for Checkpoint {
    fn meta_dir(&self) -> &Path {
        &self.dir
    }

    fn readers(&self) -> &Readers {
        &self.readers
    }

    fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.inventory.tensors().get(name)
    }

    fn names(&self) -> Vec<&str> {
        self.inventory.tensors().keys().map(String::as_str).collect()
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.add_place(&self.dir);
        fingerprint.add_file(&self.dir.join("config.json"));
        self.shards().iter().for_each(|shard| fingerprint.add_file(&self.dir.join(&shard.name)));
        Ok(())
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
        let (volume, path) = self.files[shard].clone();
        let blob = Blob::plain(&self.readers, Location { volume, path, offset }, len);
        Ok(if self.allow_zeros { blob } else { blob.refusing_zeros(name, info, REMEDY) })
    }

    fn experts(&self, spec: &ExpertSpec) -> Result<Arc<dyn ExpertSource>> {
        Ok(Arc::new(CheckpointExperts::new(self, self.contents(spec)?)?))
    }

    fn contents(&self, spec: &ExpertSpec) -> Result<Contents> {
        self.inventory.contents(spec)
    }
}
