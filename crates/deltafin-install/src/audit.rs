//! Checking a model that is read in place: against the hub's hashes where they can be had, and
//! otherwise for whatever shows without them. Nothing is written.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use deltafin_cache::ExpertSource;
use deltafin_hub::{Digest, RemoteFile, Repo};
use deltafin_storage::internal::{
    Checkpoint, Dtype, ExpertReader, InPlace, Layout, Meter, Remote, Scale4Sums, ShardRange,
    Warned, file_len, in_parallel, in_parallel_with, verify_int8,
};
use deltafin_storage::sidecar::SCALE4_DIR;
use deltafin_storage::store::MODEL_FILES;
use deltafin_storage::{Error, ExpertSpec, OpenOptions, Progress, Result, Upstream, model_folder};
use parking_lot::Mutex;
use sha2::{Digest as _, Sha256};

use crate::hashes::Hashes;
use crate::units::{Segment, Unit, segments};

const WORKERS: usize = 4;

/// What [`audit`] found. It displays as a few lines on how far the check went.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Audit {
    /// A line for each problem.
    pub problems: Vec<String>,
    shards: usize,
    /// How many shards were compared with a hash.
    hashed: usize,
    /// Where the hashes came from.
    source: String,
    /// Why the other shards have none.
    lack: String,
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { problems, shards, hashed, source, lack } = self;
        if *hashed > 0 {
            writeln!(f, "Checked {hashed} of {shards} shards against the hub's hashes, {source}.")?;
        }
        if hashed < shards {
            writeln!(
                f,
                "{} of {shards} shards were not checked against the hub's hashes, since {lack}. \
                 They were read, and checked for holes, runs of zeros and impossible values, and \
                 against any other copy or recorded checksum.",
                shards - hashed
            )?;
        }
        f.write_str(if problems.is_empty() { "Found no damage." } else { "Found damage." })
    }
}

/// Reads all of the checkpoint or upstream install in `dir`. A checkpoint is compared with `repo`
/// if that is given, and otherwise with the repository that its files point to.
pub fn audit(
    dir: &Path,
    options: &OpenOptions,
    repo: Option<&Repo>,
    progress: Progress,
) -> Result<Audit> {
    let dir = &model_folder(dir);
    deltafin_storage::internal::Kind::of(dir)?;
    let mut audit = match Upstream::is_at(dir) {
        true => upstream(dir, options, progress)?,
        false => checkpoint(dir, &Hashes::find(dir, options.given_hub(), repo)?, progress)?,
    };
    audit.problems.sort();
    audit.problems.dedup();
    Ok(audit)
}

fn checkpoint(dir: &Path, hashes: &Hashes, progress: Progress) -> Result<Audit> {
    let checkpoint = Checkpoint::read_headers(dir, &OpenOptions::default())?;
    let shards = checkpoint.shards();
    // The experts of any other model are among its tensors.
    let k3 = ExpertSpec::in_folder(dir).ok().filter(|spec| spec.is_k3());
    let contents = k3.as_ref().map(|spec| checkpoint.contents(spec)).transpose()?;
    let experts = k3.as_ref().map(|spec| checkpoint.experts(spec)).transpose()?;
    let mut parts = BTreeMap::<usize, Vec<Unit>>::new();
    for (name, info) in checkpoint.tensors() {
        parts.entry(info.range.shard).or_default().push(Unit::Tensor(name));
    }
    if let Some(contents) = &contents {
        for (layer, expert) in contents.spec.ids() {
            let shard = contents.expert_ranges(layer, expert)?[0].shard;
            parts.entry(shard).or_default().push(Unit::Expert(layer, expert));
        }
    }

    let meter = Meter::new(shards.iter().map(|shard| shard.bytes).sum(), progress);
    let (problems, warned) = (Mutex::new(verify_int8(dir, &checkpoint)), Warned::default());
    let sums = k3.as_ref().map(|spec| Scale4Sums::load(dir, spec));
    problems.lock().extend(sums.iter().flat_map(Scale4Sums::problems));
    let check = |reader: &mut Reader, shard: usize| match hashes.of(&shards[shard].name) {
        Some(digest) => {
            check_hash(&checkpoint, &dir.join(&shards[shard].name), digest, &|n| meter.add(n))
        }
        None => {
            checkpoint.refuse_holes(shard)?;
            for &unit in parts.get(&shard).into_iter().flatten() {
                let mut is_sound = true;
                reader.read(unit, &mut |bytes| {
                    meter.add(bytes.len() as u64);
                    if let (Unit::Expert(layer, expert), Some(sums)) = (unit, &sums) {
                        is_sound =
                            !sums.has((layer, expert)) || sums.matches((layer, expert), bytes);
                    }
                })?;
                if !is_sound {
                    let reason = format!("has an expert that fails its checksum in {SCALE4_DIR}");
                    return Err(Error::bad_file(&dir.join(&shards[shard].name), reason));
                }
            }
            Ok(())
        }
    };
    let reader = || Reader::new(&checkpoint, experts.as_deref(), &warned);
    in_parallel_with(0..shards.len(), WORKERS, reader, |reader, shard| {
        let problem = check(reader, shard).err().map(|error| error.to_string());
        problems.lock().extend(problem);
        Ok(())
    })?;
    let mut problems = problems.into_inner();
    for name in MODEL_FILES.iter().filter(|name| dir.join(name).exists()) {
        let checked =
            hashes.of(name).map(|digest| check_hash(&checkpoint, &dir.join(name), digest, &|_| ()));
        problems.extend(checked.and_then(Result::err).map(|error| error.to_string()));
    }
    problems.extend(checkpoint.missing_shard().map(|error| error.to_string()));
    Ok(Audit {
        problems,
        shards: shards.len(),
        hashed: shards.iter().filter(|shard| hashes.of(&shard.name).is_some()).count(),
        source: hashes.source.clone(),
        lack: hashes.lack.clone(),
    })
}

fn check_hash(
    checkpoint: &Checkpoint,
    path: &Path,
    digest: Digest,
    heard: &dyn Fn(u64),
) -> Result<()> {
    let len = file_len(path).unwrap_or(0);
    let mut hasher = digest.hasher(len);
    checkpoint.file(path, len).stream(1, |bytes| {
        hasher.update(bytes);
        heard(bytes.len() as u64);
        Ok(())
    })?;
    match hasher.finish() == digest {
        true => Ok(()),
        false => Err(Error::bad_file(path, "does not match the hub's hash")),
    }
}

/// An install has no shards, so each is put together from its files and a header from the hub.
fn upstream(dir: &Path, options: &OpenOptions, progress: Progress) -> Result<Audit> {
    let install = Upstream::open(dir, options)?;
    let mut problems = install.compare_copies(progress)?;
    problems.extend(verify_int8(dir, &install));
    let spec = ExpertSpec::in_folder(install.meta_dir())?;
    let (contents, experts) = (install.contents(&spec)?, install.unsampled_experts(&spec)?);
    let (hub, lack) = match install.on_hub() {
        Ok(Some(hub)) => (Some(hub), "some of their files are missing or damaged".into()),
        Ok(None) => (None, "downloads are off".into()),
        Err(error) => (None, format!("the hub could not give them ({error})")),
    };

    let (segments, warned) = (segments(&contents)?, Warned::default());
    let meter = Meter::new(segments.iter().flatten().map(|s| s.range.len).sum(), progress);
    let (problems, hashed) = (Mutex::new(problems), Mutex::new(0));
    let shards: Vec<_> = segments.iter().enumerate().collect();
    in_parallel(&shards, WORKERS, |&(shard, segments)| {
        let mut reader = Reader::new(&install, Some(&*experts), &warned)?;
        let hub = hub.as_ref().map(|(remote, files)| (remote, &files[shard]));
        let (found, is_hashed) = reader.check_shard(shard, segments, hub, &meter)?;
        problems.lock().extend(found);
        *hashed.lock() += usize::from(is_hashed);
        Ok(())
    })?;
    let source = "put together from the install's files".into();
    let (problems, hashed) = (problems.into_inner(), hashed.into_inner());
    Ok(Audit { problems, shards: shards.len(), hashed, source, lack })
}

/// Reads tensors and experts with the checks of a run.
struct Reader<'a> {
    layout: &'a dyn InPlace,
    experts: Option<ExpertReader<'a>>,
}

impl<'a> Reader<'a> {
    fn new(
        layout: &'a dyn InPlace,
        experts: Option<&'a dyn ExpertSource>,
        warned: &'a Warned,
    ) -> Result<Self> {
        let experts = experts.map(|source| ExpertReader::new(source, warned)).transpose()?;
        Ok(Self { layout, experts })
    }

    /// Gives a unit's bytes to `visit`. Returns false for an expert that is not on disk.
    fn read(&mut self, unit: Unit, visit: &mut dyn FnMut(&[u8])) -> Result<bool> {
        match (unit, &mut self.experts) {
            (Unit::Tensor(name), _) => {
                let (blob, dtype) =
                    (self.layout.released(name)?, self.layout.tensors()[name].dtype);
                blob.stream(4, |bytes| {
                    visit(bytes);
                    match are_finite(dtype, bytes) {
                        true => Ok(()),
                        false => {
                            Err(Error::NonFinite { path: blob.path().into(), tensor: name.into() })
                        }
                    }
                })?;
                Ok(true)
            }
            (Unit::Expert(layer, expert), Some(experts)) => {
                let runs = experts.read(layer, expert)?;
                Ok(runs.inspect(|runs| visit(&runs.concat())).is_some())
            }
            (Unit::Expert(..), None) => Ok(false),
        }
    }

    /// The same for the part of a unit that lies in one shard.
    fn read_segment(&mut self, segment: &Segment, visit: &mut dyn FnMut(&[u8])) -> Result<bool> {
        self.read(segment.unit, &mut |bytes| match segment.unit {
            Unit::Tensor(_) => visit(bytes),
            Unit::Expert(..) => visit(&bytes[segment.within..][..segment.range.len as usize]),
        })
    }

    /// The problems of the files that make up a shard, and whether it was compared with its hash.
    fn check_shard(
        &mut self,
        shard: usize,
        segments: &[Segment],
        hub: Option<(&Remote, &RemoteFile)>,
        meter: &Meter,
    ) -> Result<(Vec<String>, bool)> {
        let mut hashing = hub.map(|(remote, file)| (remote, file.digest.hasher(file.size)));
        let (mut problems, mut at) = (Vec::new(), 0);
        for segment in segments {
            if let Some((remote, hasher)) = &mut hashing {
                let gap =
                    ShardRange { shard, offset: at, len: segment.range.offset.saturating_sub(at) };
                remote.visit(&gap, &mut |bytes| hasher.update(bytes))?;
            }
            let read = self.read_segment(segment, &mut |bytes| {
                hashing.iter_mut().for_each(|(_, hasher)| hasher.update(bytes));
            });
            if !matches!(read, Ok(true)) {
                problems.extend(read.err().map(|error| error.to_string()));
                hashing = None;
            }
            meter.add(segment.range.len);
            at = segment.range.offset + segment.range.len;
        }
        let Some(((remote, hasher), (_, file))) = hashing.zip(hub) else {
            return Ok((problems, false));
        };
        if hasher.finish() != file.digest {
            tracing::warn!("{} fails its hash; comparing its parts with the hub's", file.name);
            problems = self.differences(segments, remote)?;
            if problems.is_empty() {
                problems.push(format!("the hub's own {} does not match its hash", file.name));
            }
        }
        Ok((problems, true))
    }

    /// A hash does not say where the damage is, so the shard is read from the hub.
    fn differences(&mut self, segments: &[Segment], remote: &Remote) -> Result<Vec<String>> {
        let mut problems = Vec::new();
        for segment in segments {
            let (mut ours, mut theirs) = (Sha256::new(), Sha256::new());
            self.read_segment(segment, &mut |bytes| ours.update(bytes))?;
            remote.visit(&segment.range, &mut |bytes| theirs.update(bytes))?;
            if ours.finalize() != theirs.finalize() {
                let file = match segment.unit {
                    Unit::Tensor(name) => name.to_owned(),
                    Unit::Expert(layer, expert) => format!("L{layer}-E{expert}.bin"),
                };
                problems.push(format!("the file {file} differs from the hub's bytes"));
            }
        }
        Ok(problems)
    }
}

fn are_finite(dtype: Dtype, bytes: &[u8]) -> bool {
    match dtype {
        Dtype::Bf16 => {
            bytes.as_chunks().0.iter().all(|&v| deltafin_storage::internal::widen(v).is_finite())
        }
        Dtype::F32 => bytes.as_chunks().0.iter().all(|&v| f32::from_le_bytes(v).is_finite()),
        _ => true,
    }
}
