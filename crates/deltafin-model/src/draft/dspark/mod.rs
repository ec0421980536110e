//! DSpark, the drafter that reads Kimi K3's hidden states and shares its embedding and head.

#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use deltafin_kernels::{KvCache, Saved};
use deltafin_storage::{Encoding, OpenOptions, Weights};

use crate::arch::catalog::Catalog;
use crate::arch::config::ConfigFile;
use crate::arch::dspark::DSparkGraph;
use crate::arch::dspark::config::Config;
use crate::arch::graph::{Context, Matrices};
use crate::exec::spine::{Cuts, SpineMemory};
use crate::memory::budget::Lease;
use crate::state::{LayerState, SavedLayers};
use crate::{Error, Family, HiddenStates, Model, Result, Settings, Spine};

/// Positions that are appended at once.
const APPEND_ROWS: usize = 64;
const FLOAT: u64 = size_of::<f32>() as u64;

/// DSpark's weights, loaded beside a Kimi K3 and out of its memory. Clones share them.
#[derive(Clone)]
pub struct DSpark(Arc<Inner>);

struct Inner {
    target: Model,
    graph: DSparkGraph,
    spine: SpineMemory,
    fingerprint: String,
    _memory: Lease,
}

/// What DSpark remembers of one sequence: an entry for each position that K3 has computed.
pub struct DSparkCache {
    dspark: DSpark,
    layers: Vec<KvCache>,
    lease: Lease,
}

/// A checkpoint that has been checked and not yet loaded.
struct Checked {
    file: ConfigFile,
    graph: DSparkGraph,
    catalog: Catalog,
    encoding: Encoding,
    fingerprint: String,
}

impl Checked {
    fn new(dir: &Path, spine: Spine) -> Result<Self> {
        let mut catalog = Catalog::new(Weights::open(dir, &OpenOptions::default())?);
        let fingerprint = catalog.weights.fingerprint()?;
        let file = ConfigFile::read(&catalog.weights.meta_dir().join("config.json"))?;
        let graph = DSparkGraph::new(Config::read(&file)?, &mut catalog)?;
        // Its copy of K3's embedding is the only tensor that may go unused.
        catalog.refuse_unclaimed(&file, |name| name == "embed_tokens.weight")?;
        let encoding = if spine == Spine::Bf16 { Encoding::Bf16 } else { Encoding::RowInt8 };
        Ok(Self { file, graph, catalog, encoding, fingerprint })
    }

    /// The weights, and the temporaries of an append or a block.
    fn bytes(&self) -> u64 {
        let Config { common, inner, heads, kv_rank, rope, target_layer_ids, .. } =
            &self.graph.config;
        let append = APPEND_ROWS * (2 * target_layer_ids.len() + 2) * common.hidden;
        let block = DSpark::BLOCK * 2 * (common.vocab + inner + heads * (kv_rank + rope));
        let matrices = self.catalog.entries.iter().map(|entry| entry.bytes(self.encoding));
        matrices.sum::<u64>() + self.catalog.vector_bytes + append.max(block) as u64 * FLOAT
    }
}

impl DSpark {
    /// The most tokens in a draft.
    pub const BLOCK: usize = 7;

    /// Whether the `config.json` in `dir` is a DSpark's.
    pub fn is_at(dir: &Path) -> bool {
        let file = ConfigFile::read(&dir.join("config.json"));
        file.and_then(|file| file.require("model_type", "k3_dspark")).is_ok()
    }

    /// The bytes that [`open`](Self::open) will take, for [`Builder::set_aside`](crate::Builder::set_aside).
    pub fn memory(dir: &Path, spine: Spine) -> Result<u64> {
        Ok(Checked::new(dir, spine)?.bytes())
    }

    /// Loads the DSpark in `dir`. [`Spine::Auto`] means row-int8, since K3 verifies every draft.
    pub fn open(target: &Model, dir: &Path, spine: Spine) -> Result<Self> {
        let checked = Checked::new(dir, spine)?;
        let (config, k3) = (&checked.graph.config, target.0.common());
        let made_for = (config.common.vocab, config.common.hidden, config.target_layers);
        if target.family() != Family::KimiK3 || made_for != (k3.vocab, k3.hidden, k3.layers) {
            return Err(checked.file.refuse("this DSpark was made for another model"));
        }
        let memory = target.lease_for_drafter(checked.bytes())?;
        let Checked { graph, catalog, encoding, fingerprint, .. } = checked;
        let (all_resident, gpu) = ((&[][..], Cuts::default()), target.0.ops.gpu().cloned());
        let spine = SpineMemory::load(catalog, encoding, all_resident, gpu, |_, _| ())?;
        let fingerprint = format!("{} {encoding:?} {fingerprint}", target.fingerprint());
        let target = target.clone();
        Ok(Self(Arc::new(Inner { target, graph, spine, fingerprint, _memory: memory })))
    }

    /// The layers of K3 that it needs [captured](crate::Feed::capture_hidden), in every pass.
    pub fn hidden_layers(&self) -> &[usize] {
        &self.0.graph.config.target_layer_ids
    }

    /// The cache of an empty sequence.
    pub fn cache(&self) -> DSparkCache {
        let (layers, lease) =
            (self.0.graph.empty_caches(), self.0.target.0.budgets.working.lease());
        DSparkCache { dspark: self.clone(), layers, lease }
    }
}

/// For the prefix cache, as on [`Model`].
#[doc(hidden)]
impl DSpark {
    pub fn fingerprint(&self) -> &str {
        &self.0.fingerprint
    }

    pub fn page_bytes(&self) -> u64 {
        self.cache().bytes(1)
    }

    pub fn restore(&self, len: usize, pages: &[&[Saved]]) -> Result<DSparkCache> {
        let mut cache = self.cache();
        cache.lease.resize(cache.bytes(len))?;
        let mut saved = SavedLayers::new(len, pages, &[]);
        for layer in &mut cache.layers {
            LayerState::restore(layer, &self.0.target.0.ops, &mut saved)?;
        }
        saved.finish()?;
        Ok(cache)
    }
}

impl DSparkCache {
    /// How many positions it holds.
    pub fn positions(&self) -> usize {
        self.layers[0].positions()
    }

    /// Forgets all but the first `len` positions.
    pub fn truncate(&mut self, len: usize) {
        self.layers.iter_mut().for_each(|layer| layer.truncate(len));
        self.lease.shrink(self.bytes(self.positions()));
    }

    /// Every layer's page number `page`.
    #[doc(hidden)]
    pub fn save_page(&self, page: usize) -> Result<Vec<Saved>> {
        let ops = &self.dspark.0.target.0.ops;
        Ok(self.layers.iter().map(|layer| layer.save(ops, page)).collect::<Result<_, _>>()?)
    }

    /// Takes in the rows of a pass, in place of whatever it held at and after their positions.
    pub fn append(&mut self, hidden: &HiddenStates) -> Result<()> {
        if hidden.start > self.positions() || hidden.sums.len() != self.dspark.hidden_layers().len()
        {
            return Err(Error::Invalid(
                "DSpark has missed part of the sequence; capture its layers in every pass".into(),
            ));
        }
        self.truncate(hidden.start);
        self.lease.resize(self.bytes(hidden.start + hidden.rows))?;
        self.take_in(hidden).inspect_err(|_| self.truncate(hidden.start))
    }

    fn take_in(&mut self, hidden: &HiddenStates) -> Result<()> {
        let parts = &self.dspark.0;
        let weights = parts.spine.layer(0, &parts.target.0.ops, hidden.rows)?;
        let cx = Context { ops: &parts.target.0.ops, weights: &weights };
        let losses = cx.ops.losses();
        for start in (0..hidden.rows).step_by(APPEND_ROWS) {
            let sums = hidden.joined(cx.ops, start..hidden.rows.min(start + APPEND_ROWS))?;
            parts.graph.append(&cx, &sums, &mut self.layers)?;
        }
        Ok(cx.ops.confirm(losses)?)
    }

    /// Up to `width` tokens to follow `anchor`, the token at the next position. Each comes with the
    /// chance that it is right if those before it are.
    pub fn propose(&mut self, anchor: u32, width: usize) -> Result<Vec<(u32, f32)>> {
        let mut draft = Vec::new();
        let report = |id, confidence, _: &[f32], _: &[f32]| draft.push((id, confidence));
        self.run(anchor, width, report)?;
        Ok(draft)
    }

    /// Reports each row's token, confidence, hidden state and logits.
    fn run(
        &mut self,
        anchor: u32,
        width: usize,
        mut report: impl FnMut(u32, f32, &[f32], &[f32]),
    ) -> Result<()> {
        let (len, Inner { target, graph, .. }) = (self.positions(), &*self.dspark.0);
        let (k3, weights) = (&target.0, self.dspark.0.spine.layer(0, &target.0.ops, width)?);
        let cx = Context { ops: &k3.ops, weights: &weights };
        let (hidden, width) = (k3.common().hidden, width.min(DSpark::BLOCK));
        target.check_ids(&[anchor])?;
        if width == 0 {
            return Ok(());
        }
        let mut rows = Vec::new();
        k3.graph.embedding().read_rows(&[anchor, graph.config.mask_id], &mut rows)?;
        // Every row sees the others, so a narrower block would draft other tokens.
        rows.extend(rows[hidden..].repeat(DSpark::BLOCK - 2));
        let (x, losses) = (cx.ops.upload(rows, hidden)?, cx.ops.losses());
        let h = graph.block(&cx, x, &mut self.layers);
        self.layers.iter_mut().for_each(|layer| layer.truncate(len));

        let h = h?.narrow(0, 0, width)?;
        let head = k3.spine.layer(k3.common().layers, &k3.ops, width)?;
        let base = cx.ops.linear(&h, head.matrix(k3.graph.head())?)?;
        let mut id = anchor;
        for (row, hidden) in cx.ops.read(&h)?.iter().enumerate() {
            let (logits, confidence) = graph.heads(&cx, hidden, &base.narrow(0, row, 1)?, id)?;
            cx.ops.check(losses)?;
            if !logits.iter().chain([&confidence]).all(|value| value.is_finite()) {
                return Err(Error::NotFinite);
            }
            id = Settings::default().choose(&logits, 0);
            report(id, confidence, hidden, &logits);
        }
        Ok(())
    }

    /// The memory for `positions` and a block after them.
    fn bytes(&self, positions: usize) -> u64 {
        let each: usize = self.layers.iter().map(KvCache::bytes_per_position).sum();
        ((positions + DSpark::BLOCK).next_multiple_of(KvCache::PAGE) * each) as u64
    }
}
