//! The one forward pass. Decoding, prefill, draft checks and batches differ only in their rows.

use std::ops::Range;
use std::time::Instant;

use candle_core::Tensor;
use deltafin_kernels::Routes;

use crate::state::batch::{Batch, RowLayout};

use super::experts::LayerExperts;
use super::feed::{Feed, RowSpan, Rows};
use super::work::Work;
use crate::arch::graph::{Context, Residual};
use crate::memory::budget::Lease;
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
    layout: RowLayout,
    feeds: Vec<Rows>,
    /// Present from the first layer on.
    residual: Option<Residual>,
    /// The next layer to run. The head counts as the layer after the last.
    layer: usize,
    failed: bool,
    routes: Option<Routes>,
    logits: Vec<Vec<f32>>,
    /// Of the latest layer.
    pub(crate) work: Work,
    lease: Lease,
}

impl Pass {
    pub(crate) fn new(model: Model, feeds: Vec<Feed>) -> Self {
        let (sequences, feeds) = feeds.into_iter().map(|feed| (feed.sequence, feed.rows)).unzip();
        Self {
            sequences,
            layout: RowLayout::new(model.0.plan.costs.tile_rows),
            feeds,
            residual: None,
            layer: 0,
            failed: false,
            routes: None,
            logits: Vec::new(),
            work: Work::default(),
            lease: model.0.working.lease(),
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

    /// How many layers have run.
    pub fn layers_done(&self) -> usize {
        self.layer.min(self.model.layers())
    }

    /// Whether the logits are ready.
    pub fn is_done(&self) -> bool {
        self.layer > self.model.layers()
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
            self.model.clone().0.ops.take_turn(|| self.run_next())?;
            (self.failed, self.layer) = (false, self.layer + 1);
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
        let read = |residual: &Residual| ops.take_turn(|| ops.read(&residual.sum));
        Ok(self.residual.as_ref().map(read).transpose()?.unwrap_or_default())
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
        if self.residual.is_some() {
            self.sequences.iter_mut().for_each(Sequence::recover);
        }
        self.sequences
    }

    /// Moves one of several feeds into a pass of its own, at the same layer. This pass must have
    /// run a layer, and not be done. After an error it is as it was.
    #[doc(hidden)]
    pub fn split_off(&mut self, feed: usize) -> Result<Self> {
        let is_divisible = !self.failed && !self.is_done() && self.feeds.len() > 1.max(feed);
        let Some(residual) = self.residual.as_ref().filter(|_| is_divisible) else {
            return Err(Error::Invalid("this pass cannot be split; abandon it".into()));
        };
        let (model, leaving) = (self.model.clone(), self.rows_of(feed));
        let select = |leaves: bool| {
            let rows = (0..self.rows()).filter(|row| leaving.contains(row) == leaves);
            let rows: Vec<_> = rows.map(|row| row as u32).collect();
            model.0.ops.take_turn(|| residual.select(&Tensor::new(rows, model.0.ops.device())?))
        };
        let (left, taken) = (select(false)?, select(true)?);

        let (sequence, rows) = (self.sequences.remove(feed), self.feeds.remove(feed));
        let mut other = Self::new(model, vec![Feed { sequence, rows }]);
        (self.residual, self.routes) = (Some(left), None);
        (other.residual, other.layer) = (Some(taken), self.layer);
        self.lay_out();
        other.lay_out();
        other.lease = self.lease.split_off(self.lease.bytes.saturating_sub(self.bytes()));
        _ = other.lease.resize(other.bytes());
        Ok(other)
    }

    fn lay_out(&mut self) {
        self.layout = RowLayout::new(self.model.0.plan.costs.tile_rows);
        for (index, (rows, sequence)) in self.feeds.iter().zip(&self.sequences).enumerate() {
            self.layout.push(index, sequence.len(), rows.count, rows.staged, &rows.snapshots);
        }
    }

    fn bytes(&self) -> u64 {
        self.model.0.plan.costs.pass(self.rows(), self.feeds.iter().map(|rows| rows.logits).sum())
    }

    fn run_next(&mut self) -> Result<()> {
        let mut residual = match self.residual.take() {
            Some(residual) => residual,
            None => self.begin()?,
        };
        let result = self.run_on(&mut residual);
        self.residual = Some(residual);
        result
    }

    fn run_on(&mut self, residual: &mut Residual) -> Result<()> {
        // A pass that was split off may have yet to claim the room for a layer's temporaries.
        self.lease.resize(self.bytes())?;
        let (model, asked) = (self.model.clone(), Instant::now());
        let weights = model.0.spine.layer(self.layer)?;
        self.work.spine_wait += asked.elapsed();
        let cx = Context { ops: &model.0.ops, weights: &weights };
        self.routes = None;
        if self.layer < model.layers() {
            self.run_layer(&cx, residual)
        } else {
            self.run_head(&cx, residual)
        }
    }

    fn run_layer(&mut self, cx: &Context<'_>, residual: &mut Residual) -> Result<()> {
        let (model, index, rows) = (&*self.model.0, self.layer, self.rows());
        let mut experts = LayerExperts::new(model.experts.as_deref(), cx.ops, index);
        // The drives would be idle during attention, so they start on the router's likely picks.
        // One row leaves them time for a first, rougher prediction for the next layer too.
        let reach = if rows == 1 { 2 } else { 1 };
        for layer in (index..model.common().layers).take(reach) {
            if experts.wants_prediction(layer, rows)
                && let Some(routes) = model.graph.predict_routes(cx, layer, residual)?
            {
                experts.prefetch(layer, routes);
            }
        }
        let states =
            self.sequences.iter_mut().map(|sequence| &mut sequence.layers[index]).collect();
        model.graph.layer(
            cx,
            index,
            residual,
            &mut Batch { layout: &self.layout, states },
            &mut experts,
        )?;
        self.routes = experts.routes;
        self.work += experts.work;
        self.work.layers += 1;
        let mut start = 0;
        for rows in &mut self.feeds {
            if let Some(hidden) = &mut rows.hidden
                && rows.hidden_layers.contains(&index)
            {
                // Copied, because a view would keep the other feeds' rows alive.
                hidden.sums.push(residual.sum.narrow(0, start, rows.count)?.force_contiguous()?);
            }
            start += rows.count;
        }
        Ok(())
    }

    fn run_head(&mut self, cx: &Context<'_>, residual: &Residual) -> Result<()> {
        let (mut end, mut wanted) = (0, Vec::new());
        for rows in &self.feeds {
            end += rows.count as u32;
            wanted.extend(end - rows.logits as u32..end);
        }
        if !wanted.is_empty() {
            let residual = residual.select(&Tensor::new(wanted, cx.ops.device())?)?;
            self.logits = cx.ops.read(&self.model.0.graph.logits(cx, &residual)?)?;
        }
        if !self.logits.iter().flatten().all(|logit| logit.is_finite()) {
            return Err(Error::NotFinite);
        }
        Ok(())
    }

    /// Checks the feeds, claims their memory and looks up their embeddings. No state changes.
    fn begin(&mut self) -> Result<Residual> {
        if self.feeds.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        for (index, rows) in self.feeds.iter_mut().enumerate() {
            rows.check(&self.model, &self.sequences[index])?;
            self.sequences[index].reserve(rows.count, rows.staged)?;
            if !rows.hidden_layers.is_empty() {
                let start = self.sequences[index].len();
                rows.hidden = Some(HiddenStates::new(
                    &self.model,
                    start,
                    rows.count,
                    rows.hidden_layers.len(),
                )?);
            }
        }
        self.lay_out();
        self.lease.resize(self.bytes())?;

        let (model, hidden, total) = (&self.model.0, self.model.0.common().hidden, self.rows());
        let mut values = Vec::with_capacity(total * hidden);
        for span in self.feeds.iter_mut().flat_map(|rows| std::mem::take(&mut rows.spans)) {
            match span {
                RowSpan::Embeddings(given) => values.extend(given),
                RowSpan::Ids(ids) => model.graph.embedding().read_rows(&ids, &mut values)?,
            }
        }
        let sum =
            model.graph.enter(Tensor::from_vec(values, (total, hidden), model.ops.device())?)?;
        Ok(Residual { blocks: Vec::new(), sum })
    }
}
