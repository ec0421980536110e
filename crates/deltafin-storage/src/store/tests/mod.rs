//! Stores of a small model whose experts have several pieces, on drives that fail.

mod damage;
mod drives;

mod format;
mod nothing_lost;
mod packing;
mod placing;
mod sparse;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use deltafin_cache::{CacheError, CacheOptions, ExpertCache, ExpertSource, SourceError};
use deltafin_sys::file::PositionedIo;
use deltafin_tests::full_size::{self, Shard};
use half::bf16;
use tempfile::TempDir;

use super::format::catalog::Catalog;
use super::format::faults;
use super::format::geometry::ALIGN;
use super::{Changes, DriveOptions, Pack, Repair, Report, StoreOptions, rebalance, verify};
use crate::testing::{open, spec_of, through_cache};
use crate::{Downloader, Encoding, Origin, Result, Weights};

const HEAD: &str = "language_model.lm_head.weight";
const EMBEDDING: &str = "language_model.model.embed_tokens.weight";
const SHARD: &str = "model.safetensors";

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (z ^ z >> 31) % bound
    }
}

/// Writes a checkpoint with K3's experts in layers 1 and 2, and a few spine tensors.
fn write_model(dir: &Path, seed: u64, experts: usize, [latent, inner, vocab]: [usize; 3]) {
    fs::create_dir_all(dir).unwrap();
    let config = serde_json::json!({"model_type": "kimi_k3", "text_config": {
        "first_k_dense_replace": 1, "num_hidden_layers": 3, "num_experts": experts,
        "routed_expert_hidden_size": latent, "moe_intermediate_size": inner,
    }});
    fs::write(dir.join("config.json"), config.to_string()).unwrap();
    let mut tensors = vec![
        (HEAD.to_owned(), "BF16", vec![vocab, 130]),
        (EMBEDDING.to_owned(), "BF16", vec![vocab, 130]),
        ("language_model.model.norm.weight".to_owned(), "F32", vec![130]),
    ];
    for layer in 1..3 {
        for (name, dtype, shape) in full_size::experts(experts, latent, inner) {
            tensors.push((format!("language_model.model.layers.{layer}.{name}"), dtype, shape));
        }
    }
    let shard = Shard::new(SHARD.into(), tensors);
    let file = shard.write(dir).unwrap();
    let mut random = Random(seed);
    for tensor in &shard.tensors {
        // Some planes of scales are too wide for four bits.
        let span = if random.below(4) == 0 { 40 } else { 5 };
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < tensor.bytes {
            let value = random.below(2001) as f32 / 1000.0 - 1.0;
            match tensor.dtype {
                "F32" => bytes.extend(value.to_le_bytes()),
                "BF16" => bytes.extend(bf16::from_f32(value).to_le_bytes()),
                _ if tensor.name.ends_with("scale") => bytes.push(100 + random.below(span) as u8),
                _ => bytes.extend(random.below(u64::MAX).to_le_bytes()),
            }
        }
        file.write_all_at(&bytes, tensor.offset).unwrap();
    }
}

/// A checkpoint in `source`, and room for a store in `a` with drives `b`, `c` and so on.
struct Bench {
    root: PathBuf,
    source: Weights,
    expected: Snapshot,
    _dir: TempDir,
}

impl Bench {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let root = dir.path().canonicalize().unwrap();
        write_model(&root.join("source"), 1, 12, [128, 256, 600]);
        let source = open(root.join("source")).unwrap();
        Self { expected: snapshot(&source).unwrap(), source, root, _dir: dir }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    fn store(&self) -> PathBuf {
        self.path("a")
    }

    fn drive(&self, name: &str, speed: u64) -> DriveOptions {
        DriveOptions::new(self.path(name)).speed(speed)
    }

    /// A store on as many drives as there are `speeds`.
    fn options(&self, speeds: &[u64], copies: usize) -> StoreOptions {
        let mut options = StoreOptions::new(self.store()).copies(copies).allow_same_disk(true);
        options.piece_bytes = ALIGN;
        let drives = ["a", "b", "c", "d"].into_iter().zip(speeds);
        drives.fold(options, |options, (name, &speed)| options.drive(self.drive(name, speed)))
    }

    fn pack(&self, options: &StoreOptions) -> Result<()> {
        Pack::new(&self.source, options)?.run(&|_, _| ())
    }

    /// Deletes the store and its drives.
    fn clear(&self) {
        ["a", "b", "c", "d"].iter().for_each(|name| _ = fs::remove_dir_all(self.path(name)));
    }

    fn catalog(&self) -> Catalog {
        Catalog::load(&self.store()).unwrap()
    }

    /// Each drive's file of weights.
    fn weight_files(&self) -> Vec<PathBuf> {
        self.catalog().drives.values().map(|found| found.weights()).collect()
    }

    fn verify(&self, repair: Option<&Repair>) -> Report {
        verify(self.store(), repair, &|_, _| ()).unwrap()
    }

    fn change(&self, changes: &Changes) -> Result<u64> {
        change(self.store(), changes)
    }

    fn hub(&self) -> Arc<MockHub> {
        let file = fs::read(self.path("source").join(SHARD)).unwrap();
        Arc::new(MockHub { file, bytes: AtomicU64::new(0) })
    }

    #[track_caller]
    fn assert_reads_right(&self) {
        assert!(snapshot(&open(self.store()).unwrap()).unwrap() == self.expected);
    }

    /// Asserts that every copy is sound, too.
    #[track_caller]
    fn assert_sound(&self) {
        self.assert_reads_right();
        let report = self.verify(None);
        assert!(report.problem.is_none(), "{report}");
    }
}

fn change(dir: PathBuf, changes: &Changes) -> Result<u64> {
    rebalance(dir, changes, &|_, _| (), &|_, _| ())
}

fn origin() -> Origin {
    Origin::new("tests/model", "0123abcd")
}

struct MockHub {
    file: Vec<u8>,
    bytes: AtomicU64,
}

impl MockHub {
    /// The bytes that were fetched since the last call.
    fn take_count(&self) -> u64 {
        self.bytes.swap(0, Relaxed)
    }
}

impl Downloader for MockHub {
    fn fetch(
        &self,
        from: &Origin,
        shard: &crate::Shard,
        offset: u64,
        out: &mut [u8],
    ) -> Result<(), SourceError> {
        assert_eq!((from, &*shard.name, shard.bytes), (&origin(), SHARD, self.file.len() as u64));
        out.copy_from_slice(&self.file[offset as usize..][..out.len()]);
        self.bytes.fetch_add(out.len() as u64, Relaxed);
        Ok(())
    }
}

/// Reads experts' released bytes through a cache of their own.
fn read_experts(source: &Arc<dyn ExpertSource>, ids: &[(usize, usize)]) -> Result<Vec<Vec<u8>>> {
    let holders = Arc::strong_count(source);
    let cache = ExpertCache::new(source.clone(), CacheOptions::new(0, 1)).unwrap();
    let read = |&(layer, expert): &_| Ok(through_cache(&cache, layer, expert)?.concat());
    let experts: Result<_, CacheError> = ids.iter().map(read).collect();
    drop(cache);
    // Until the cache's threads let go of the store, its locks are held.
    while Arc::strong_count(source) > holders {
        std::thread::yield_now();
    }
    experts.map_err(|error| crate::Error::Invalid(error.to_string()))
}

type Snapshot = BTreeMap<String, Vec<u8>>;

/// Every byte that a model could get from `weights`, by every means.
fn snapshot(weights: &Weights) -> Result<Snapshot> {
    let floats = |values: &[f32]| values.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>();
    let spec = spec_of(weights);
    let mut all = Snapshot::new();
    all.insert("config".into(), fs::read(weights.meta_dir().join("config.json")).unwrap());
    for (name, info) in &weights.layout.contents(&spec)?.spine {
        all.insert(name.clone(), floats(&weights.vector(name, &info.shape)?));
        let &[rows, cols] = &info.shape[..] else { continue };
        for encoding in [Encoding::Bf16, Encoding::RowInt8] {
            let matrix = weights.matrix(name, rows, cols, encoding)?;
            let scales = floats(&matrix.row_scales.unwrap_or_default());
            all.insert(format!("{name} {encoding:?}"), [matrix.bytes.as_ref(), &scales].concat());
        }
        let table = weights.table(name, rows, cols)?;
        // Row 252 of 130 values lies across two checked blocks.
        for index in [0, 252.min(rows - 1), rows - 1] {
            let mut row = Vec::new();
            table.read_rows(&[index as u32], &mut row)?;
            all.insert(format!("{name} row {index}"), floats(&row));
        }
    }
    let ids: Vec<_> = spec.ids().collect();
    for ((layer, expert), bytes) in spec.ids().zip(read_experts(&weights.experts(&spec)?, &ids)?) {
        all.insert(format!("expert {layer} {expert}"), bytes);
    }
    Ok(all)
}

/// The files under `dir`, by their paths from it.
fn files(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for entry in dir.read_dir().unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            all.extend(files(&entry.path()).into_iter().map(|(path, b)| (name.join(path), b)));
        } else {
            all.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    all
}

/// Steps at which to interrupt a run of `steps`: the first and last few, and some between.
fn interruptions(steps: i64, seed: u64) -> Vec<i64> {
    let mut random = Random(seed);
    let between = (0..10).map(|_| random.below(steps as u64) as i64);
    (0..8).chain(between).chain(steps - 8..steps).collect()
}
