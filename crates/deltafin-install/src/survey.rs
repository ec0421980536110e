//! Learning what a repository holds, from its small files and its shards' headers.

use std::collections::BTreeMap;
use std::path::Path;

use deltafin_hub::{KIMI_K3, KIMI_K31, Pinned, RemoteFile, Repo};
use deltafin_storage::internal::{
    Contents, Inventory, MAX_HEADER_BYTES, in_parallel, shard_names_among,
};
use deltafin_storage::store::MODEL_FILES;
use deltafin_storage::{Error, ExpertSpec, Result};
use parking_lot::Mutex;

use crate::TRIES;

const MAX_SMALL_FILE: u64 = 128 << 20;
/// K3's headers have 76 MB in all.
const MAX_ALL_HEADERS: u64 = 512 << 20;

pub(crate) struct Survey {
    pub(crate) contents: Contents,
    /// The configuration, the tokenizer and the licence.
    pub(crate) small_files: BTreeMap<String, Vec<u8>>,
    /// For each shard, what precedes its tensors.
    pub(crate) starts: Vec<Vec<u8>>,
}

impl Survey {
    pub(crate) fn of(repo: &Repo, workers: usize) -> Result<Self> {
        let mut listed = repo.files()?;
        let is_repo = |model: &Pinned| (model.id, model.commit) == (repo.id(), repo.commit());
        if let Some(model) = [KIMI_K3, KIMI_K31].into_iter().find(is_repo) {
            let pinned = model.files();
            listed.retain(|file| pinned.iter().all(|pin| pin.name != file.name));
            listed.extend(pinned);
        }
        let place = Path::new(repo.id());
        let find = |name: &str| {
            listed.iter().find(|file| file.name == name).ok_or_else(|| {
                Error::Invalid(format!(
                    "{} has no {name}; name a repository with a whole safetensors checkpoint",
                    repo.id()
                ))
            })
        };
        let config = small_file(repo, find("config.json")?)?;
        let spec = ExpertSpec::from_config(&place.join("config.json"), &config)?;
        let names = shard_names_among(place, listed.iter().map(|file| file.name.clone()))?;
        let shards: Vec<_> = names.iter().map(|name| find(name)).collect::<Result<_>>()?;

        let mut small_files = BTreeMap::from([("config.json".to_owned(), config)]);
        for file in MODEL_FILES.iter().flat_map(|name| find(name)) {
            if !small_files.contains_key(&file.name) {
                small_files.insert(file.name.clone(), small_file(repo, file)?);
            }
        }
        // A header has no hash of its own, but damage to it all but never leaves it consistent.
        let mut earlier = None;
        for tried in 1.. {
            let starts = read_starts(repo, &shards, workers)?;
            match contents(place, &shards, &starts, &spec) {
                Ok(contents) => return Ok(Self { contents, small_files, starts }),
                Err(error) if tried == TRIES || earlier.as_ref() == Some(&starts) => {
                    return Err(error);
                }
                Err(_) => earlier = Some(starts),
            }
        }
        unreachable!("the last try returns")
    }
}

fn small_file(repo: &Repo, file: &RemoteFile) -> Result<Vec<u8>> {
    let path = Path::new(repo.id()).join(&file.name);
    if file.size > MAX_SMALL_FILE {
        return Err(Error::Invalid(format!("{} is over the limit of 128 MiB", path.display())));
    }
    let mut bytes = vec![0; file.size as usize];
    for _ in 0..TRIES {
        repo.read_at(&file.name, file.size, 0, &mut bytes)?;
        if file.digest.matches(&bytes) {
            return Ok(bytes);
        }
    }
    Err(keeps_failing(&path.display().to_string()))
}

pub(crate) fn keeps_failing(what: &str) -> Error {
    Error::Invalid(format!(
        "{what} keeps arriving with the wrong checksum; check this machine's memory and any \
         proxy, or set HF_ENDPOINT to another mirror, and run the same command again"
    ))
}

fn read_starts(repo: &Repo, shards: &[&RemoteFile], workers: usize) -> Result<Vec<Vec<u8>>> {
    let limit = MAX_HEADER_BYTES.min(MAX_ALL_HEADERS / shards.len() as u64);
    let starts = Mutex::new(BTreeMap::new());
    in_parallel(shards, workers, |shard| {
        for _ in 0..TRIES {
            if let Some(start) = read_start(repo, shard, limit)? {
                starts.lock().insert(&shard.name, start);
                return Ok(());
            }
        }
        Err(Error::Invalid(format!(
            "{} of {} does not begin with a safetensors header of at most {limit} bytes; \
             check the repository and the revision",
            shard.name,
            repo.id()
        )))
    })?;
    let mut starts = starts.into_inner();
    Ok(shards.iter().filter_map(|shard| starts.remove(&shard.name)).collect())
}

/// A shard's length prefix and header, unless they arrived visibly damaged.
fn read_start(repo: &Repo, shard: &RemoteFile, limit: u64) -> Result<Option<Vec<u8>>> {
    let read = |offset, out: &mut [u8]| repo.read_at(&shard.name, shard.size, offset, out);
    let Some(room) = shard.size.checked_sub(8) else { return Ok(None) };
    let mut prefix = [0; 8];
    read(0, &mut prefix)?;
    let len = u64::from_le_bytes(prefix);
    if len > limit.min(room) {
        return Ok(None);
    }
    let mut json = vec![0; len as usize];
    read(8, &mut json)?;
    // Each expert's entry is checked against the configuration. Nothing would notice a wrong letter
    // in another tensor's name, so the few kilobytes before the first expert are read twice.
    let unchecked = memchr::memmem::find(&json, b".block_sparse_moe.experts.");
    let mut again = vec![0; unchecked.unwrap_or(json.len())];
    read(8, &mut again)?;
    Ok(json.starts_with(&again).then(|| [&prefix[..], &json].concat()))
}

fn contents(
    place: &Path,
    shards: &[&RemoteFile],
    starts: &[Vec<u8>],
    spec: &ExpertSpec,
) -> Result<Contents> {
    let mut inventory = Inventory::new(place);
    for (shard, start) in shards.iter().zip(starts) {
        inventory.add_header(&shard.name, shard.size, &start[8..])?;
    }
    inventory.contents(spec)
}
