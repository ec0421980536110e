//! A store as a model reads it.

mod sparse;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_cache::{ExpertRead, ExpertSource, SourceError};
use deltafin_io::{ReadError, ReadPlan, Readers, checksum};

use super::format::catalog::{Catalog, Home};
use super::format::command;
use super::format::lock::Lock;
use super::format::manifest::Stage;
use super::format::recency::Recency;
use super::read::sparse::OnDemand;
use crate::blob::Blob;
use crate::fingerprint::{DownloadLog, Fingerprint};
use crate::layout::{Int8Blobs, Layout};
use crate::{Contents, Error, ExpertSpec, OpenOptions, Origin, Result, TensorInfo, scale4};

/// The first folder in which all of the model's own files are sound.
pub(crate) fn meta_dir(dir: &Path) -> Result<PathBuf> {
    sound_meta_dir(&Home::load(dir)?)
}

/// Where the weights of the store in `dir` were released, if that is known.
pub fn origin(dir: &Path) -> Result<Option<Origin>> {
    Ok(Home::load(dir)?.manifest.origin)
}

fn sound_meta_dir(home: &Home) -> Result<PathBuf> {
    let mut first_damage = None;
    for folder in home.folders() {
        let mut names =
            home.manifest.files.keys().filter(|name| crate::store::format::is_model_file(name));
        match names.find(|name| home.read_in(&folder, name).is_none()) {
            Some(name) => _ = first_damage.get_or_insert(folder.join(name)),
            None => {
                first_damage.inspect(|path| home.warn(path));
                return Ok(folder);
            }
        }
    }
    Err(Error::Damaged {
        what: "the model's configuration or tokenizer".into(),
        causes: format!("{} is missing or changed", first_damage.unwrap_or_default().display()),
        repair: home.remedy(),
    })
}

pub(crate) struct Store {
    meta_dir: PathBuf,
    experts: Arc<StoreExperts>,
}

struct StoreExperts {
    catalog: Catalog,
    lock: Arc<Lock>,

    recency: Arc<Recency>,
    on_demand: Option<OnDemand>,
}

impl Store {
    pub(crate) fn open(dir: &Path, options: &OpenOptions) -> Result<Self> {
        let lock = Arc::new(Lock::read(dir)?);
        let mut catalog = Catalog::load(dir)?;
        catalog.home.read_with(options)?;
        let unfinished = |command| Err(Error::Unfinished { path: dir.to_owned(), command });
        match catalog.manifest.stage {
            Stage::Packing => return unfinished("`deltafin pack`"),
            Stage::Downloading => return unfinished("`deltafin setup`"),
            Stage::Sparse | Stage::Complete => {}
        }

        let recency = Arc::new(Recency::load(&catalog));
        let on_demand =
            options.fetch.clone().map(|fetch| OnDemand::new(&catalog, fetch, recency.clone()));
        let meta_dir = sound_meta_dir(&catalog)?;
        let experts = Arc::new(StoreExperts { catalog, lock, recency, on_demand });
        Ok(Self { meta_dir, experts })
    }

    fn catalog(&self) -> &Catalog {
        &self.experts.catalog
    }

    /// A blob holds the read lock, since a table may outlive the store's handle.
    fn blob(&self, entry: usize) -> Result<Blob> {
        Ok(self.catalog().spine_blob(entry)?.holding(self.experts.lock.clone()))
    }

    /// The same for the values of the tensor `name`, in either form.
    fn values(&self, name: &str, entry: usize) -> Result<Blob> {
        let (catalog, blob) = (self.catalog(), self.blob(entry)?);
        if catalog.manifest.checked {
            return Ok(blob);
        }
        Ok(blob.refusing_zeros(name, &catalog.contents.spine[name], &catalog.zeros_remedy()))
    }

    fn check(&self, spec: &ExpertSpec) -> Result<()> {
        let stored = &self.catalog().geometry.spec;
        if stored == spec {
            return Ok(());
        }
        Err(Error::mismatch(&self.catalog().dir, format!("it has {stored:?} instead of {spec:?}")))
    }
}

impl Layout for Store {
    fn meta_dir(&self) -> &Path {
        &self.meta_dir
    }

    fn readers(&self) -> &Readers {
        &self.catalog().readers
    }

    fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.catalog().contents.spine.get(name)
    }

    fn names(&self) -> Vec<&str> {
        self.catalog().contents.spine.keys().map(String::as_str).collect()
    }

    /// Every read is checked, so the checksums decide the bytes, wherever they lie.
    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        let catalog @ Catalog { geometry, index, .. } = self.catalog();
        fingerprint.add(&catalog.read("config.json")?);
        self.names().into_iter().for_each(|name| fingerprint.add(name.as_bytes()));
        let mut fixed = geometry.entries();
        if self.experts.on_demand.is_some()
            && (catalog.manifest.stage == Stage::Sparse
                || !catalog.has_all(geometry.expert_entries()))
        {
            let stamps: Vec<_> =
                geometry.entries().map(|entry| self.experts.stamp(entry)).collect();
            fingerprint.add(&DownloadLog::in_folder(&catalog.dir).id(&stamps));
            fixed = geometry.spine_entries();
        }
        for entry in fixed {
            fingerprint.add(&index.get(entry).map_or(Vec::new(), |record| record.to_bytes()));
        }
        Ok(())
    }

    fn released(&self, name: &str) -> Result<Blob> {
        self.values(
            name,
            self.catalog().geometry.tensor(name).next().ok_or_else(|| self.lacks(name))?,
        )
    }

    fn has_int8(&self) -> bool {
        true
    }

    fn int8(&self, name: &str) -> Result<Option<Int8Blobs>> {
        let entries = self.catalog().geometry.tensor(name);
        if entries.len() < 3 {
            return Ok(None);
        }
        let (values, scales) =
            (self.values(name, entries.start + 1)?, self.blob(entries.start + 2)?);
        Ok(Some(Int8Blobs { values, scales, is_sidecar: false }))
    }

    fn experts(&self, spec: &ExpertSpec) -> Result<Arc<dyn ExpertSource>> {
        self.check(spec)?;
        Ok(self.experts.clone())
    }

    fn contents(&self, spec: &ExpertSpec) -> Result<Contents> {
        self.check(spec)?;
        Ok(Contents::clone(&self.catalog().contents))
    }

    fn origin(&self) -> Option<Origin> {
        self.catalog().manifest.origin.clone()
    }
}

impl StoreExperts {
    fn spec(&self) -> &ExpertSpec {
        &self.catalog.geometry.spec
    }

    /// Identifies the bytes of an entry that is present.
    fn stamp(&self, entry: usize) -> Option<u32> {
        self.catalog.index.get(entry).map(|record| checksum(&record.to_bytes()))
    }

    /// The read of what `plan` has, in a slot with room to expand it.
    fn read(&self, mut plan: ReadPlan) -> ExpertRead {
        plan.reserve(self.slot_bytes() - plan.slot_bytes());
        self.spec().read(plan, &scale4::parts(self.spec()))
    }
}

impl ExpertSource for StoreExperts {
    fn layers(&self) -> Range<usize> {
        self.spec().layers()
    }

    fn experts(&self) -> usize {
        self.spec().experts
    }

    fn expert_bytes(&self) -> usize {
        self.spec().expert_bytes()
    }

    fn slot_bytes(&self) -> usize {
        self.expert_bytes().next_multiple_of(deltafin_io::BLOCK)
    }

    fn readers(&self) -> &Readers {
        &self.catalog.readers
    }

    fn locate(&self, layer: usize, expert: usize) -> Result<Option<ExpertRead>, SourceError> {
        let catalog = &self.catalog;
        let entry = catalog.geometry.expert(layer, expert)?;
        let record = match &self.on_demand {
            Some(on_demand) => on_demand.begin_read(catalog, entry),
            None => catalog.index.get(entry),
        };
        let Some(record) = record else { return Ok(None) };
        Ok(Some(self.read(catalog.expert_plan(entry, record))))
    }

    fn download(
        &self,
        layer: usize,
        expert: usize,
        slot: &mut [u8],
    ) -> Result<ExpertRead, SourceError> {
        let catalog = &self.catalog;
        let entry = catalog.geometry.expert(layer, expert)?;
        let Some(on_demand) = &self.on_demand else {
            if catalog.manifest.stage == Stage::Complete {
                return Err(catalog.absent(entry).into());
            }
            let (what, finish) =
                (catalog.geometry.describe(entry), command("setup --full", &catalog.dir));
            return Err(
                format!("{what} is not on disk, and downloads are off; run {finish}").into()
            );
        };
        on_demand.refresh(catalog, entry);
        let log = DownloadLog::in_folder(&catalog.dir);
        if let Some(read) = self.locate(layer, expert)? {
            log.record(entry, self.stamp(entry));
            return Ok(read);
        }
        let bytes = on_demand.download(catalog, entry)?;
        let path = catalog.shard_of(layer, expert)?;
        let bases = scale4::encode(self.spec(), &[&bytes], slot);
        scale4::expand(self.spec(), bases.ok_or(Error::BadScale { path, layer, expert })?, slot);
        let read = self.read(ReadPlan::new());
        let remedy = || "set HF_ENDPOINT to another mirror".into();
        self.spec().check_zeros((layer, expert), &read, slot, remedy)?;
        on_demand.keep(catalog, &self.lock, entry, &bytes);
        log.record(entry, self.stamp(entry));
        Ok(read)
    }

    fn finish(
        &self,
        layer: usize,
        expert: usize,
        read: &ExpertRead,
        slot: &mut [u8],
    ) -> Result<(), SourceError> {
        let Some(first) = read.plan.pieces().first() else { return Ok(()) };
        let entry = self.catalog.geometry.expert(layer, expert)?;
        let record = self.catalog.index.get(entry).ok_or_else(|| self.catalog.absent(entry))?;
        if let Some(on_demand) = &self.on_demand {
            on_demand.end_read(entry);
        }
        scale4::expand(self.spec(), record.bases, slot);
        // Our writer refuses such scales, but anyone can make a store.
        if read.has_nan_scale(slot) {
            let path = first.copies[0].path.to_path_buf();
            return Err(Error::BadScale { path, layer, expert }.into());
        }
        if !self.catalog.manifest.checked {
            self.spec().check_zeros((layer, expert), read, slot, || self.catalog.zeros_remedy())?;
        }
        Ok(())
    }

    fn abandon(&self, layer: usize, expert: usize) {
        if let (Some(on_demand), Ok(entry)) =
            (&self.on_demand, self.catalog.geometry.expert(layer, expert))
        {
            on_demand.end_read(entry);
        }
    }

    fn used(&self, layer: usize, expert: usize) {
        if self.catalog.manifest.stage == Stage::Sparse
            && let Ok(entry) = self.catalog.geometry.expert(layer, expert)
        {
            self.recency.touch(entry);
        }
    }

    fn save(&self) {
        self.recency.save();
    }

    fn remedy(&self, _: &ReadError) -> String {
        self.catalog.remedy()
    }
}
