//! The one forward pass. Decoding, prefill, draft checks and batches differ only in their rows.

mod compute;
mod embed;
mod images;
pub(crate) mod reshape;

use std::ops::Range;
use std::time::Instant;

use deltafin_cache::Depth;
use deltafin_kernels::{Losses, Routes};

use super::feed::{Feed, Rows};
use super::work::Work;
use crate::arch::graph::Residual;
use crate::memory::budget::Lease;
use crate::memory::prompt::Need;
use crate::{Error, HiddenStates, Model, Result, Sequence};

/// What a finished pass gives back for one [`Feed`].
#[non_exhaustive]
pub struct Output {
    /// The sequence, now longer.
    pub sequence: Sequence,
    /// A vocabulary-wide row for each row that asked for one.
    pub logits: Vec<Vec<f32>>,
    /// Present if the feed [captured](Feed::capture_hidden) any layer.
    pub hidden: Option<HiddenStates>,
}

/// A forward pass over any rows of any sequences.
///
/// It moves only when [`advance`](Self::advance) is called, so its owner can report progress, or
/// park it and run other passes. A row's logits do not depend on the other rows.
pub struct Pass {
    model: Model,
    sequences: Vec<Sequence>,
    feeds: Vec<Rows>,
    /// All its rows in order, from the first layer on.
    chunks: Vec<Chunk>,
    /// The most rows in a chunk.
    chunk_rows: usize,
    /// Whether it has had more rows than that from the start, so that their memory is `waiting`.
    is_chunked: bool,
    has_begun: bool,
    /// The vision tower's part of its arithmetic.
    tower_share: f64,
    /// What the vision tower needs, while any image is waiting for it.
    tower: Need,
    failed: bool,
    /// Those that a GPU had had when the pass began.
    losses: Losses,
    routes: Option<Routes>,
    logits: Vec<Vec<f32>>,
    /// Of the latest layer.
    pub(crate) work: Work,
    /// For the rows that are in a layer, where the model computes.
    lease: Lease,
    /// For the rows that are between layers, in RAM.
    waiting: Lease,
    /// The cache with which it reads far enough ahead.
    wished_cache: u64,
}

/// Consecutive rows that go through a layer together.
struct Chunk {
    rows: Range<usize>,
    /// Their next layer. The head counts as the layer after the last.
    layer: usize,
    /// In RAM if the pass [spills](Pass::spills).
    residual: Residual,
}

impl Pass {
    pub(crate) fn new(model: Model, feeds: Vec<Feed>) -> Self {
        let (sequences, feeds) = feeds.into_iter().map(|feed| (feed.sequence, feed.rows)).unzip();
        Self {
            sequences,
            feeds,
            chunks: Vec::new(),
            chunk_rows: model.0.plan.costs.chunk_rows,
            is_chunked: false,
            has_begun: false,
            tower_share: 0.0,
            tower: Need::default(),
            failed: false,
            losses: Losses::default(),
            routes: None,
            logits: Vec::new(),
            work: Work::default(),
            lease: model.0.budgets.working.lease(),
            waiting: model.0.budgets.ram.lease(),
            wished_cache: 0,
            model,
        }
    }

    /// The rows of all its feeds.
    pub fn rows(&self) -> usize {
        self.feeds.iter().map(|rows| rows.count).sum()
    }

    pub(crate) fn rows_of(&self, feed: usize) -> Range<usize> {
        let start = self.feeds[..feed].iter().map(|rows| rows.count).sum();
        start..start + self.feeds[feed].count
    }

    /// The next layer to run. Only the last rows can be behind the others.
    fn layer(&self) -> usize {
        self.chunks.last().filter(|_| !self.has_spans()).map_or(0, |chunk| chunk.layer)
    }

    /// Whether it has claimed its memory.
    #[doc(hidden)]
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// How many layers have run.
    pub fn layers_done(&self) -> usize {
        self.layer().min(self.model.layers())
    }

    /// Whether the logits are ready.
    pub fn is_done(&self) -> bool {
        self.layer() > self.model.layers()
    }

    /// Runs the next layer, or the head after the last. The vision tower's layers come first, for each
    /// image. After an error, [`abandon`](Self::abandon) still returns the sequences.
    pub fn advance(&mut self) -> Result<()> {
        if self.failed {
            return Err(Error::Invalid(
                "this pass has failed; abandon it and start another".into(),
            ));
        }
        if !self.is_done() {
            let start = Instant::now();
            (self.failed, self.work) = (true, Work::default());
            self.run_next().inspect_err(|_| self.model.0.make_room_on_gpu())?;
            self.failed = false;
            self.work.total = start.elapsed();
        }
        Ok(())
    }

    /// The experts that the latest layer chose and their weights: the same number for each row,
    /// best first. A dense layer has none.
    pub fn routes(&self) -> Option<(&[u32], &[f32])> {
        self.routes.as_ref().map(|routes| (&routes.ids[..], &routes.weights[..]))
    }

    /// Each row's running sum after the latest layer. In K3 that is the unfinished AttnRes block.
    pub fn hidden(&self) -> Result<Vec<Vec<f32>>> {
        let ops = &self.model.0.ops;
        let mut rows = Vec::new();
        for chunk in &self.chunks {
            rows.extend(ops.read(&chunk.residual.sum)?);
        }
        Ok(rows)
    }

    /// Runs what is left, and returns an output for each feed in order.
    pub fn finish(mut self) -> Result<Vec<Output>> {
        while !self.is_done() {
            self.advance()?;
        }
        let mut logits = self.logits.into_iter();
        let outputs = self.sequences.into_iter().zip(self.feeds).map(|(mut sequence, rows)| {
            sequence.grow(rows.count, rows.staged);
            let logits = logits.by_ref().take(rows.logits).collect();
            Output { sequence, logits, hidden: rows.hidden }
        });
        Ok(outputs.collect())
    }

    /// Gives the sequences back without this pass's rows. Once a layer has run, a K3 sequence falls
    /// back to its [rollback point](Sequence::set_rollback_point), or to its start.
    pub fn abandon(mut self) -> Vec<Sequence> {
        self.model.0.release_experts();
        if !self.chunks.is_empty() {
            self.sequences.iter_mut().for_each(Sequence::recover);
        } else if self.has_begun {
            for sequence in &mut self.sequences {
                sequence.rewind(sequence.len());
            }
        }
        self.sequences
    }

    /// Leaves the cache to others until it next advances.
    #[doc(hidden)]
    pub fn rest(&mut self) {
        self.model.0.release_experts();
        self.waiting.ask_for_cache(0, 0);
    }

    fn ask_for_cache(&mut self) {
        let kept = self.model.0.plan.costs.layer_experts.filter(|_| self.is_chunked);
        self.waiting.ask_for_cache(self.wished_cache, kept.unwrap_or(0));
    }

    /// Whether its rows wait in RAM while the model computes elsewhere.
    fn spills(&self) -> bool {
        self.is_chunked && self.model.0.plan.vram.is_some()
    }

    fn depth(&self) -> Depth {
        Depth::for_rows(self.rows())
    }

    /// The bytes of `lease` for this many rows.
    fn bytes(&self, rows: usize) -> u64 {
        let logits = self.feeds.iter().map(|rows| rows.logits).sum();
        let in_layer = if self.is_chunked { rows.min(self.chunk_rows) } else { rows };
        let layers = self.model.0.plan.costs.pass(in_layer, logits);
        // The rows of a reworded pass are there while its new images are in the tower.
        if self.chunks.is_empty() {
            layers.max(self.tower.working)
        } else {
            layers + self.tower.working
        }
    }

    fn claim(&mut self, rows: usize) -> Result<()> {
        self.lease.resize(self.bytes(rows))?;
        let waiting = if self.is_chunked { rows as u64 } else { 0 };
        self.waiting.resize(waiting * self.model.0.plan.costs.carried_row + self.tower.ram)
    }

    /// Checks the feeds and claims their memory. No state changes.
    fn begin(&mut self) -> Result<()> {
        if self.feeds.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        for (rows, sequence) in self.feeds.iter().zip(&self.sequences) {
            rows.check(&self.model, sequence)?;
        }
        let (model, total) = (self.model.clone(), self.rows());
        let asked = self.feeds.iter().map(|rows| rows.chunks).max().unwrap_or(1);
        if self.feeds.iter().any(|rows| rows.staged > 0) {
            // Staged rows must stay together.
            self.chunk_rows = self.chunk_rows.max(total);
        } else if let chunks @ 2.. = asked.max(total.div_ceil(self.chunk_rows)) {
            (self.chunk_rows, self.is_chunked) = (total.div_ceil(chunks), true);
        }
        model.0.release_experts();
        let free = model.free_memory();
        for (rows, sequence) in self.feeds.iter_mut().zip(&mut self.sequences) {
            sequence.reserve(rows.count, rows.staged)?;
            if let layers @ 1.. = rows.hidden_layers.len() {
                let hidden = HiddenStates::new(&model, sequence.len(), layers, self.is_chunked);
                rows.hidden.insert(hidden).reserve(rows.count)?;
            }
        }
        self.tower = self.tower_need(self.feeds.iter().flat_map(|rows| &rows.spans));
        self.claim(total)?;
        let unallocated = free.saturating_sub(model.free_memory());

        let (is_long, asked) = (self.depth() != Depth::Ring, Instant::now());
        if is_long {
            self.wished_cache = model.0.plan.cache_for_pass(total, model.free_ram());
        }
        self.ask_for_cache();
        model.0.settle_memory(is_long, unallocated)?;
        self.work.spine_wait += asked.elapsed();

        (self.losses, self.has_begun) = (model.0.ops.losses(), true);
        Ok(())
    }
}
