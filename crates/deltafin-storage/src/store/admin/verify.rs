//! Reading every copy of everything, and restoring what is damaged.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_cache::ExpertSource;
use deltafin_io::Slot;
use deltafin_sys::size::decimal;
use parking_lot::Mutex;

use crate::blob::CHUNK;
use crate::expert_reader::ExpertReader;
use crate::parallel::Meter;
use crate::release::is_indexers;
use crate::store::format::catalog::{Catalog, Home};
use crate::store::format::index;
use crate::store::format::lock::Lock;
use crate::store::format::manifest::Stage;
use crate::store::format::status::Status;
use crate::store::write::parallel;
use crate::store::write::writer::{Mode, Need, StoreWriter};
use crate::{Downloader, Error, Progress, Result, ShardRange, Weights};

#[cfg(feature = "download")]
use deltafin_hub::Hub;

/// Where a repair may turn when a store has no sound copy left.
#[derive(Clone, Default)]
pub struct Repair {
    source: Option<Weights>,
    fetch: Option<Arc<dyn Downloader>>,
}

impl Repair {
    /// The same model in another place. This goes before downloading.
    pub fn source(mut self, weights: Weights) -> Self {
        self.source = Some(weights);
        self
    }

    /// Downloads from the store's origin on `hub`.
    #[cfg(feature = "download")]
    pub fn hub(self, hub: Hub) -> Self {
        self.fetch(crate::download::from_hub(hub))
    }

    #[cfg(feature = "download")]
    pub(crate) fn fetch(mut self, fetch: Arc<dyn Downloader>) -> Self {
        self.fetch = Some(fetch);
        self
    }
}

/// What [`verify`] found, and what it did. It displays as a few lines.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The bytes of weights that were read, counting every copy.
    pub checked_bytes: u64,
    /// The files that were found damaged, and the number of bad pieces in each.
    pub damaged: BTreeMap<PathBuf, usize>,
    /// The tensors and experts of which the store has no sound copy now.
    pub lost: BTreeSet<String>,
    /// Why some damage remains, and what to do about it. `None` if the store is sound now.
    pub problem: Option<String>,
    /// Whether a change of drives was interrupted, which is not damage.
    pub moving: bool,
    /// Whether the only problem is that the store has yet to be finished.
    unfinished: bool,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (path, &pieces) in &self.damaged {
            match pieces {
                0 => writeln!(f, "{}: damaged or missing", path.display())?,
                1 => writeln!(f, "{}: 1 damaged or missing piece", path.display())?,
                _ => writeln!(f, "{}: {pieces} damaged or missing pieces", path.display())?,
            }
        }
        if let Some(first) = self.lost.first() {
            let more = match self.lost.len() - 1 {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            writeln!(f, "No sound copy is left of {first}{more}.")?;
        }
        if self.moving {
            writeln!(
                f,
                "A change of drives was interrupted. `deltafin drives rebalance` finishes it."
            )?;
        }
        let verdict = match (&self.problem, self.damaged.is_empty()) {
            (Some(_), _) if self.unfinished => "the store is unfinished",
            (Some(_), _) => "the store is damaged",
            (None, true) => "the store is sound",
            (None, false) => "the store is repaired",
        };
        write!(f, "Checked {}: {verdict}.", decimal(self.checked_bytes))
    }
}

/// Checks every copy of every byte of the store in `dir`.
///
/// With `repair`, damaged copies are written again from sound ones, or else from where it says.
/// Without, nothing is written. Damage is not an error here: see [`Report::problem`].
pub fn verify(
    dir: impl AsRef<Path>,
    repair: Option<&Repair>,
    progress: Progress,
) -> Result<Report> {
    let dir = dir.as_ref();
    if !crate::store::format::is_store(dir) {
        return Err(Error::NotAStore { path: dir.to_owned() });
    }
    let _reading = Lock::read(dir)?;
    let lock = repair.map(|_| Lock::write(dir)).transpose()?;
    let catalog = Catalog::load(dir)?;
    if let Some(source) = repair.and_then(|repair| repair.source.as_ref()) {
        refuse_twin(&catalog, source)?;
    }
    let command = match catalog.manifest.stage {
        Stage::Packing => Some("`deltafin pack`"),
        Stage::Downloading => Some("`deltafin setup`"),
        Stage::Sparse | Stage::Complete => None,
    };
    // The report says it all.
    catalog.drives.values().for_each(|found| catalog.warned.silence(found.weights()));
    let report = Mutex::new(Report {
        damaged: catalog.damaged_small_files().into_iter().map(|path| (path, 0)).collect(),
        moving: Status::of(&catalog).moving,
        ..Report::default()
    });
    let repairer = match repair.zip(lock) {
        Some((repair, lock)) => Some(Repairer::new(&catalog, lock, repair)?),
        None => None,
    };

    let geometry = &catalog.geometry;
    let meter =
        Meter::new(catalog.room(catalog.present(geometry.entries())).iter().sum(), progress);
    let scratch = || catalog.scratch();
    let lost = Mutex::new(BTreeSet::new());
    parallel::for_each(&catalog, geometry.entries(), scratch, |scratch, entry| {
        let expected = match catalog.manifest.stage {
            Stage::Complete => true,
            Stage::Sparse => geometry.spine_entries().contains(&entry),
            Stage::Packing | Stage::Downloading => false,
        };
        if catalog.index.has(entry) {
            if !check(&catalog, entry, repairer.as_ref(), scratch, &report) {
                lost.lock().insert(entry);
            }
            meter.add(catalog.room(entry..entry + 1).iter().sum());
        } else if expected {
            report.lock().damaged.entry(catalog.dir.join(index::FILE)).or_default();
            lost.lock().insert(entry);
        }
        Ok(())
    })?;

    let mut report = report.into_inner();
    let mut lost = lost.into_inner();
    match repairer {
        Some(repairer) => {
            if let Err(error) = repairer.restore(&mut lost, progress) {
                report.problem = Some(error.to_string());
            }
            repairer.writer.flush()?;
            let Home { drives, unusable, .. } = &repairer.writer.catalog.home;
            let is_damaged = |id| report.damaged.keys().any(|path| drives[id].holds(path));
            if !unusable.is_empty() {
                let error = catalog.unusable_error(unusable);
                match unusable.keys().any(is_damaged) {
                    true => report.problem = Some(error.to_string()),
                    false => tracing::warn!("{error}"),
                }
            }
        }
        None if report.damaged.is_empty() => {}
        None => report.problem = Some(format!("the store is damaged; {}", catalog.remedy())),
    }
    report.lost = lost.into_iter().map(|entry| geometry.describe(entry)).collect();
    let unfinished = command.map(|command| Error::Unfinished { path: dir.to_owned(), command });
    report.unfinished = report.problem.is_none() && unfinished.is_some();
    report.problem = report.problem.or(unfinished.map(|error| error.to_string()));
    Ok(report)
}

/// K3's weights fit K3.1's places, and where a checksum is lost too, nothing else would tell them apart.
fn refuse_twin(catalog: &Catalog, source: &Weights) -> Result<()> {
    let is_k31 = catalog.contents.spine.keys().any(|name| is_indexers(name));
    if source.names().into_iter().any(is_indexers) == is_k31 {
        return Ok(());
    }
    let [with, without] = if is_k31 {
        [&*catalog.dir, source.meta_dir()]
    } else {
        [source.meta_dir(), &*catalog.dir]
    };
    Err(Error::Invalid(format!(
        "{} holds Kimi K3.1 and {} does not; repair a store only from the same model",
        with.display(),
        without.display()
    )))
}

/// Checks an entry's copies, and mends bad ones from the others. Returns whether it can be read.
fn check(
    catalog: &Catalog,
    entry: usize,
    repairer: Option<&Repairer>,
    scratch: &mut Slot,
    report: &Mutex<Report>,
) -> bool {
    let mut readable = true;
    for stored in catalog.pieces(entry) {
        let places = catalog.placement.of(stored.piece);
        let (mut bad, mut failure) = (Vec::new(), None);
        for &place in places {
            let (is_sound, zeros) = catalog.read_copy(&stored, place, scratch);
            bad.extend((!is_sound).then_some(place));
            failure = failure.or(zeros);
        }
        // Copies that are damaged in different blocks still add up to a sound one.
        let whole = bad.len() < places.len()
            || places.len() > 1 && catalog.is_sound(&stored, places, scratch);
        readable &= whole;
        if let Some(repairer) = repairer.filter(|_| whole) {
            for &place in bad.iter().filter(|p| repairer.writer.weights.contains_key(&p.drive())) {
                failure = repairer.writer.rewrite(&stored, place, scratch).err().or(failure);
            }
        }
        let mut report = report.lock();
        report.checked_bytes += stored.len * places.len() as u64;
        report.problem = report.problem.take().or(failure.map(|error| error.to_string()));
        for place in bad {
            *report.damaged.entry(catalog.drives[&place.drive()].weights()).or_default() += 1;
        }
    }
    readable
}

struct Repairer<'a> {
    writer: StoreWriter,
    source: Option<(&'a Weights, Arc<dyn ExpertSource>)>,
    fetch: Option<&'a dyn Downloader>,
}

impl<'a> Repairer<'a> {
    fn new(catalog: &Catalog, lock: Lock, repair: &'a Repair) -> Result<Self> {
        let source = match &repair.source {
            Some(weights) => Some((weights, weights.experts(&catalog.geometry.spec)?)),
            None => None,
        };
        let writer = StoreWriter::attach(catalog.clone(), lock, Need::Repair)?;
        Ok(Self { writer, source, fetch: repair.fetch.as_deref() })
    }

    /// Writes anew the entries that have no sound copy, and takes them off the list.
    fn restore(&self, lost: &mut BTreeSet<usize>, progress: Progress) -> Result<()> {
        let (catalog, geometry) = (&self.writer.catalog, &self.writer.catalog.geometry);
        let forms =
            |entry| geometry.tensor_of(entry).map_or(entry..entry + 1, |n| geometry.tensor(n));
        let firsts: BTreeSet<usize> = lost.iter().map(|&entry| forms(entry).start).collect();
        if firsts.is_empty() {
            return Ok(());
        }
        if lost.iter().any(|&entry| !catalog.index.has(entry)) {
            crate::store::format::forget_checks(&catalog.dir)?;
            if catalog.manifest.origin.is_some() {
                tracing::warn!(
                    "some checksums are lost, so what is restored is taken on trust; {} checks it",
                    crate::store::format::command("setup --full", &catalog.dir)
                );
            }
        }
        let bytes =
            |entry| geometry.spine_len(entry).unwrap_or(geometry.spec.expert_bytes() as u64);
        let meter = Meter::new(firsts.iter().map(|&entry| bytes(entry)).sum(), progress);
        let (lost, failure) = (Mutex::new(lost), Mutex::new(None));
        parallel::for_each(
            catalog,
            geometry.entries(),
            || Ok(()),
            |(), entry| {
                if !firsts.contains(&entry) {
                    return Ok(());
                }
                let restored = self.writer.reachable(forms(entry)).and_then(|()| {
                    match geometry.tensor_of(entry) {
                        Some(name) => self.tensor(name, entry),
                        None => self.expert(entry),
                    }
                });
                meter.add(bytes(entry));
                match restored {
                    Ok(()) => forms(entry).for_each(|entry| _ = lost.lock().remove(&entry)),
                    // The rest would only wait for the same network.
                    Err(error @ Error::Download(_)) => return Err(error),
                    Err(error) => _ = failure.lock().get_or_insert(error),
                }
                Ok(())
            },
        )?;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Takes from elsewhere only those parts of a tensor that the store cannot read.
    fn tensor(&self, name: &str, entry: usize) -> Result<()> {
        let catalog = &self.writer.catalog;
        let info = &catalog.contents.spine[name];
        let mut blobs: Vec<_> = catalog.spine_blob(entry).into_iter().collect();
        if let Some((source, _)) = self.source {
            blobs.push(source.released(name, info.dtype, &info.shape)?);
        }
        let mut scratch = Slot::default();
        let mut tensor = self.writer.tensor(name)?;
        'chunks: for offset in (0..info.range.len).step_by(CHUNK) {
            let len = (info.range.len - offset).min(CHUNK as u64);
            for blob in &blobs {
                if let Ok(bytes) = blob.read(&mut scratch, offset, len as usize) {
                    tensor.write(bytes)?;
                    continue 'chunks;
                }
            }
            let range = ShardRange { offset: info.range.offset + offset, len, ..info.range };
            tensor.write(&self.download(&[range])?)?;
        }
        tensor.finish()
    }

    fn expert(&self, entry: usize) -> Result<()> {
        let catalog = &self.writer.catalog;
        let (layer, expert) = catalog.geometry.expert_of(entry);
        if let Some((_, source)) = &self.source
            && let Some(runs) =
                ExpertReader::new(&**source, &catalog.warned)?.read(layer, expert)?
        {
            return self.writer.put_expert(entry, &runs, Mode::Write);
        }
        let bytes = match catalog.index.get(entry).zip(self.fetch) {
            Some((record, fetch)) => self.writer.salvage(entry, record, fetch)?,
            None => self.download(&catalog.contents.expert_ranges(layer, expert)?)?,
        };
        self.writer.put_expert(entry, &[&bytes], Mode::Write)
    }

    fn download(&self, ranges: &[ShardRange]) -> Result<Vec<u8>> {
        let catalog = &self.writer.catalog;
        catalog.download(self.fetch.ok_or_else(|| catalog.no_origin())?, ranges)
    }
}
