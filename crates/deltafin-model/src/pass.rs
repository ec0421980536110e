//! The one forward pass. Decoding, prefill, draft checks and batches differ only in their rows.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use candle_core::Tensor;
use deltafin_kernels::Routes;

use crate::batch::{Batch, TILE_ROWS};
use crate::experts::LayerExperts;
use crate::graph::{Context, Stream};
use crate::ledger::Lease;
use crate::stats::Work;
use crate::{Error, Model, Result, Sequence, Taps};

/// Rows that continue one sequence.
pub struct Feed {
    sequence: Sequence,
    rows: Rows,
}

struct Rows {
    input: Input,
    count: usize,
    logits: usize,
    staged: usize,
    keep: Vec<usize>,
    tapped: Vec<usize>,
    taps: Option<Taps>,
}

enum Input {
    Ids(Vec<u32>),
    Embeddings(Vec<f32>),
}

impl Feed {
    /// The most rows that a feed can [stage](Self::stage).
    pub const MAX_STAGED: usize = TILE_ROWS;

    /// A row for each token.
    pub fn ids(sequence: Sequence, ids: &[u32]) -> Self {
        Self::new(sequence, Input::Ids(ids.to_vec()), ids.len())
    }

    /// A row for each embedding, which stands in for a token's. They lie one after another.
    pub fn embeddings(sequence: Sequence, values: Vec<f32>) -> Self {
        let count = values.len() / sequence.model.0.common().hidden;
        Self::new(sequence, Input::Embeddings(values), count)
    }

    fn new(sequence: Sequence, input: Input, count: usize) -> Self {
        let (keep, tapped, taps) = Default::default();
        Self { sequence, rows: Rows { input, count, logits: 1, staged: 0, keep, tapped, taps } }
    }

    /// Asks for the logits of the last `rows` rows, instead of the last one.
    pub fn logits(mut self, rows: usize) -> Self {
        self.rows.logits = rows;
        self
    }

    /// Computes the last `rows` rows without keeping them, until [`Sequence::commit`] says how many.
    pub fn stage(mut self, rows: usize) -> Self {
        self.rows.staged = rows;
        self
    }

    /// Saves the recurrent state at these lengths, for [`Sequence::take_kept`]. They ascend, and lie
    /// among its rows that are not staged.
    #[doc(hidden)]
    pub fn keep(mut self, lengths: &[usize]) -> Self {
        self.rows.keep = lengths.to_vec();
        self
    }

    /// Keeps every row's running sum after each of these layers, in [`Output::taps`].
    pub fn tap(mut self, layers: &[usize]) -> Self {
        self.rows.tapped = layers.to_vec();
        self
    }
}

/// What a finished pass gives back for one [`Feed`].
#[non_exhaustive]
pub struct Output {
    /// The sequence, now longer.
    pub sequence: Sequence,
    /// A vocabulary-wide row for each row that asked for one.
    pub logits: Vec<Vec<f32>>,
    /// Present if the feed [tapped](Feed::tap) any layer.
    pub taps: Option<Taps>,
}

/// A forward pass over any rows of any sequences.
///
/// It moves only when [`advance`](Self::advance) is called, so its owner can report progress, or
/// park it and run other passes. A row's logits do not depend on the other rows.
pub struct Pass {
    model: Model,
    batch: Batch,
    feeds: Vec<Rows>,
    /// Present from the first layer on.
    stream: Option<Stream>,
    stage: usize,
    failed: bool,
    routes: Option<Routes>,
    logits: Vec<Vec<f32>>,
    /// Of the latest layer.
    pub(crate) work: Work,
    lease: Lease,
}

impl Pass {
    pub(crate) fn new(model: Model, feeds: Vec<Feed>) -> Self {
        let (mut batch, lease) = (Batch::new(model.0.plan.costs.tile_rows), model.0.ledger.lease());
        let (sequences, feeds) = feeds.into_iter().map(|feed| (feed.sequence, feed.rows)).unzip();
        batch.sequences = sequences;
        let (routes, logits, work) = Default::default();
        Self {
            model,
            batch,
            feeds,
            stream: None,
            stage: 0,
            failed: false,
            routes,
            logits,
            work,
            lease,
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

    /// How many layers have run.
    pub fn layers_done(&self) -> usize {
        self.stage.min(self.model.layers())
    }

    /// Whether the logits are ready.
    pub fn is_done(&self) -> bool {
        self.stage > self.model.layers()
    }

    /// Runs the next layer, or the head after the last. After an error, [`abandon`](Self::abandon)
    /// still returns the sequences.
    pub fn advance(&mut self) -> Result<()> {
        if self.failed {
            return Err(Error::Invalid(
                "this pass has failed; abandon it and start another".into(),
            ));
        }
        if !self.is_done() {
            let start = Instant::now();
            (self.failed, self.work) = (true, Work::default());
            self.model.clone().0.ops.take_turn(|| self.run_stage())?;
            (self.failed, self.stage) = (false, self.stage + 1);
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
        let read = |stream: &Stream| ops.take_turn(|| ops.read(&stream.sum));
        Ok(self.stream.as_ref().map(read).transpose()?.unwrap_or_default())
    }

    /// Runs what is left, and returns an output for each feed in order.
    pub fn finish(mut self) -> Result<Vec<Output>> {
        while !self.is_done() {
            self.advance()?;
        }
        let mut logits = self.logits.into_iter();
        let outputs =
            self.batch.sequences.into_iter().zip(self.feeds).map(|(mut sequence, rows)| {
                sequence.grow(rows.count, rows.staged);
                let logits = logits.by_ref().take(rows.logits).collect();
                Output { sequence, logits, taps: rows.taps }
            });
        Ok(outputs.collect())
    }

    /// Gives the sequences back without this pass's rows. Once a layer has run, a K3 sequence falls
    /// back to its [mark](Sequence::mark), or to its start.
    pub fn abandon(mut self) -> Vec<Sequence> {
        if self.stream.is_some() {
            self.batch.sequences.iter_mut().for_each(Sequence::recover);
        }
        self.batch.sequences
    }

    /// Moves one of several feeds into a pass of its own, at the same layer. This pass must have
    /// run a layer, and not be done. After an error it is as it was.
    #[doc(hidden)]
    pub fn split_off(&mut self, feed: usize) -> Result<Self> {
        let is_divisible = !self.failed && !self.is_done() && self.feeds.len() > 1.max(feed);
        let Some(stream) = self.stream.as_ref().filter(|_| is_divisible) else {
            return Err(Error::Invalid("this pass cannot be split; abandon it".into()));
        };
        let (model, leaving) = (self.model.clone(), self.rows_of(feed));
        let select = |leaves: bool| {
            let rows = (0..self.rows()).filter(|row| leaving.contains(row) == leaves);
            let rows: Vec<_> = rows.map(|row| row as u32).collect();
            model.0.ops.take_turn(|| stream.select(&Tensor::new(rows, model.0.ops.device())?))
        };
        let (left, taken) = (select(false)?, select(true)?);

        let (sequence, rows) = (self.batch.sequences.remove(feed), self.feeds.remove(feed));
        let mut other = Self::new(model, vec![Feed { sequence, rows }]);
        (self.stream, self.routes) = (Some(left), None);
        (other.stream, other.stage) = (Some(taken), self.stage);
        self.lay_out();
        other.lay_out();
        other.lease = self.lease.split_off(self.lease.bytes.saturating_sub(self.bytes()));
        _ = other.lease.resize(other.bytes());
        Ok(other)
    }

    fn lay_out(&mut self) {
        self.batch.clear_layout();
        for (index, rows) in self.feeds.iter().enumerate() {
            self.batch.lay_out(index, rows.count, rows.staged, &rows.keep);
        }
    }

    fn bytes(&self) -> u64 {
        self.model.0.plan.costs.pass(self.rows(), self.feeds.iter().map(|rows| rows.logits).sum())
    }

    fn run_stage(&mut self) -> Result<()> {
        if self.stream.is_some() {
            // A pass that was split off may have yet to claim the room for a layer's temporaries.
            self.lease.resize(self.bytes())?;
        }
        let stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.begin()?,
        };
        let (model, index, stream) = (&*self.model.0, self.stage, self.stream.insert(stream));
        let asked = Instant::now();
        let stage = model.spine.stage(index)?;
        self.work.spine_wait += asked.elapsed();
        let cx = Context { ops: &model.ops, stage, experts: LayerExperts::new(Some(model), index) };

        if index < model.common().layers {
            // The drives would be idle during attention, so they start on the router's likely picks.
            // One row leaves them time for a first, rougher guess at the next layer too.
            let rows = stream.sum.dim(0)?;
            let reach = if rows == 1 { 2 } else { 1 };
            for layer in (index..model.common().layers).take(reach) {
                if cx.experts.wants_hints(layer, rows)
                    && let Some(routes) = model.graph.guess(&cx, layer, stream)?
                {
                    cx.experts.hint(layer, &routes);
                }
            }
            model.graph.layer(&cx, index, stream, &mut self.batch)?;
            self.work.layers += 1;
            let mut start = 0;
            for rows in &mut self.feeds {
                if let Some(taps) = rows.taps.as_mut().filter(|_| rows.tapped.contains(&index)) {
                    // Copied, because a view would keep the other feeds' rows alive.
                    taps.sums.push(stream.sum.narrow(0, start, rows.count)?.force_contiguous()?);
                }
                start += rows.count;
            }
        } else {
            let (mut end, mut wanted) = (0, Vec::new());
            for rows in &self.feeds {
                end += rows.count as u32;
                wanted.extend(end - rows.logits as u32..end);
            }
            if !wanted.is_empty() {
                let stream = stream.select(&Tensor::new(wanted, model.ops.device())?)?;
                self.logits = model.ops.read(&model.graph.logits(&cx, &stream)?)?;
            }
            if !self.logits.iter().flatten().all(|logit| logit.is_finite()) {
                return Err(Error::NotFinite);
            }
        }
        self.routes = cx.experts.routes.take();
        self.work += cx.experts.work.get();
        Ok(())
    }

    /// Checks the feeds, claims their memory and looks up their embeddings. No state changes.
    fn begin(&mut self) -> Result<Stream> {
        if self.feeds.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        for (index, rows) in self.feeds.iter_mut().enumerate() {
            rows.check(&self.model, &self.batch.sequences[index])?;
            self.batch.sequences[index].reserve(rows.count, rows.staged)?;
            if !rows.tapped.is_empty() {
                let start = self.batch.sequences[index].len();
                rows.taps = Some(Taps::new(&self.model, start, rows.count, rows.tapped.len())?);
            }
        }
        self.lay_out();
        self.lease.resize(self.bytes())?;

        let (model, hidden, total) = (&self.model.0, self.model.0.common().hidden, self.rows());
        let mut values = Vec::with_capacity(total * hidden);
        for rows in &mut self.feeds {
            match &mut rows.input {
                Input::Embeddings(given) => values.extend(std::mem::take(given)),
                Input::Ids(ids) => {
                    for &id in &*ids {
                        let start = values.len();
                        values.resize(start + hidden, 0.0);
                        model.graph.embedding().row(id as usize, &mut values[start..])?;
                    }
                }
            }
        }
        let sum =
            model.graph.enter(Tensor::from_vec(values, (total, hidden), model.ops.device())?)?;
        Ok(Stream { blocks: Vec::new(), sum })
    }
}

impl Rows {
    fn check(&self, model: &Model, sequence: &Sequence) -> Result<()> {
        let refuse = |reason: String| Err(Error::Invalid(reason));
        let Self { count, logits, staged, .. } = *self;
        let hidden = model.0.common().hidden;
        match &self.input {
            Input::Ids(ids) => model.check_ids(ids)?,
            Input::Embeddings(values) if count > 0 && values.len() == count * hidden => {}
            Input::Embeddings(_) => {
                return refuse(format!(
                    "the embeddings are not whole rows; give {hidden} values for each"
                ));
            }
        }
        if !Arc::ptr_eq(&model.0, &sequence.model.0) {
            return refuse(
                "the sequence belongs to another model; start one with `Model::sequence`".into(),
            );
        }
        if sequence.staged > 0 {
            return refuse(
                "the sequence has staged rows; call `commit` before the next pass".into(),
            );
        }
        if logits > count || staged > count.min(Feed::MAX_STAGED) {
            return refuse(format!(
                "a feed of {count} rows cannot give {logits} rows of logits and stage {staged}; \
                 neither may exceed its rows, and at most {} can be staged",
                Feed::MAX_STAGED
            ));
        }
        let bounds = [sequence.len()].into_iter().chain(self.keep.iter().copied());
        if !bounds.chain([sequence.len() + count - staged + 1]).is_sorted_by(|a, b| a < b) {
            return refuse("a length to keep is not among the feed's rows; leave it out".into());
        }
        model.check_length(sequence.len() + count)
    }
}
