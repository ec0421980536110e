//! Making a store from weights that are on disk already.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use deltafin_cache::ExpertSource;

use super::options::StoreOptions;
use super::parallel;
use super::plan::StorePlan;
use super::tensor_writer::TensorWriter;
use super::writer::{Mode, StoreWriter};
use crate::blob::Warned;
use crate::expert_reader::ExpertReader;
use crate::parallel::Meter;
use crate::store::format::manifest::MAX_FILES_BYTES;
use crate::store::format::{PACK_STAMP, disk};
use crate::{Error, ExpertSpec, Progress, Result, Weights};

/// The files that a store takes over from a model, where it has them.
pub const MODEL_FILES: [&str; 13] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
    "preprocessor_config.json",
    "LICENSE",
];

/// The copying of a checkpoint, an upstream install or a store into a store.
///
/// It can be interrupted at any point. The same pack then goes on where it stopped.
pub struct Pack {
    source: Weights,
    experts: Arc<dyn ExpertSource>,
    /// The source lacks some experts, and so will the store.
    sparse: bool,
    plan: StorePlan,
}

impl Pack {
    /// Plans the store. Nothing is written yet.
    pub fn new(source: &Weights, options: &StoreOptions) -> Result<Self> {
        let mut files = BTreeMap::new();
        for name in MODEL_FILES {
            let path = source.meta_dir().join(name);
            match disk::read(&path, MAX_FILES_BYTES / 4) {
                Ok(bytes) if bytes.len() as u64 > MAX_FILES_BYTES / 4 => {
                    return Err(Error::bad_file(&path, "is larger than the limit of 128 MiB"));
                }
                Ok(bytes) => _ = files.insert(name.to_owned(), bytes),
                Err(e) if e.kind() == io::ErrorKind::NotFound && name != "config.json" => {}
                Err(e) => return Err(Error::io("read", &path)(e)),
            }
        }
        let config = source.meta_dir().join("config.json");
        let spec = ExpertSpec::from_config(&config, &files["config.json"])?;
        let experts = source.experts(&spec)?;

        let mut options = options.clone();
        options.packing = true;
        options.origin = options.origin.or_else(|| source.layout.origin());
        options.usage = options.usage.or_else(|| source.inherited_usage());
        let absent = spec.ids().find(|&(l, e)| matches!(experts.locate(l, e), Ok(None)));
        if let (Some((layer, expert)), None) = (absent, &options.origin) {
            return Err(Error::Invalid(format!(
                "the source lacks expert {expert} of layer {layer}, and does not say where it \
                 can be downloaded; complete it first"
            )));
        }
        options.sparse = absent.is_some();
        let plan = StorePlan::new(source.layout.contents(&spec)?, files, &options)?;
        Ok(Self { source: source.clone(), experts, sparse: options.sparse, plan })
    }

    /// What will be written where.
    pub fn plan(&self) -> &StorePlan {
        &self.plan
    }

    /// Writes whatever the store lacks, and finishes it.
    pub fn run(self, progress: Progress) -> Result<()> {
        let Self { source, experts, sparse, plan } = self;
        let writer = plan.start()?;
        // Two models can have the same headers. Unless the source's files are just as they were,
        // what the store has already is compared with them.
        let (stamp_path, stamp) = (
            writer.dir().join(PACK_STAMP),
            format!("deltafin-packing 1 {}\n", source.fingerprint()?),
        );
        if disk::read(&stamp_path, 100).ok().as_deref() != Some(stamp.as_bytes()) {
            copy(&source, &*experts, &writer, Mode::Compare, progress)?;
            disk::replace(&stamp_path, stamp.as_bytes())?;
        }
        copy(&source, &*experts, &writer, Mode::Write, progress)?;
        disk::remove(&stamp_path)?;
        if sparse { writer.finish_sparse() } else { writer.finish() }
    }
}

/// Writes the entries that are absent, or compares those that are present.
fn copy(
    source: &Weights,
    experts: &dyn ExpertSource,
    writer: &StoreWriter,
    mode: Mode,
    progress: Progress,
) -> Result<()> {
    let (catalog, geometry) = (&writer.catalog, &writer.catalog.geometry);
    // A tensor's forms go together, under its first entry.
    let bytes_due = |entry: usize| match geometry.tensor_of(entry).map(|name| geometry.tensor(name))
    {
        Some(forms) if entry != forms.start => None,
        Some(forms) if mode == Mode::Write => {
            geometry.spine_len(entry).filter(|_| !catalog.has_all(forms))
        }
        Some(forms) => geometry.spine_len(entry).filter(|_| catalog.present(forms).count() > 0),
        None => (catalog.index.has(entry) == (mode == Mode::Compare))
            .then_some(geometry.spec.expert_bytes() as u64),
    };
    let meter = Meter::new(geometry.entries().filter_map(bytes_due).sum(), progress);
    let warned = Warned::default();
    let reader = || ExpertReader::new(experts, &warned);
    parallel::for_each(catalog, geometry.entries(), reader, |reader, entry| {
        let Some(bytes) = bytes_due(entry) else { return Ok(()) };
        if let Some(name) = geometry.tensor_of(entry) {
            let mut tensor = TensorWriter::new(writer, name, mode)?;
            source.layout.released(name)?.stream(1, |bytes| {
                meter.add(bytes.len() as u64);
                tensor.write(bytes)
            })?;
            return tensor.finish();
        }
        let (layer, expert) = geometry.expert_of(entry);
        if let Some(runs) = reader.read(layer, expert)? {
            writer.put_expert(entry, &runs, mode)?;
        }
        meter.add(bytes);
        Ok(())
    })
}
