//! Running one layer of a pass, or its head.

use std::ops::Range;
use std::time::Instant;

use deltafin_cache::Depth;
use deltafin_kernels::Routes;

use super::{Chunk, Pass};
use crate::arch::graph::{Context, Residual};
use crate::exec::experts::LayerExperts;
use crate::state::batch::{Batch, RowLayout};
use crate::{Error, Result};

impl Pass {
    pub(super) fn run_next(&mut self) -> Result<()> {
        if !self.has_begun() {
            self.begin()?;
        }
        self.model.0.ops.check(self.losses)?;
        if self.has_spans() {
            self.claim(self.rows())?;
            if self.run_tower()? {
                return Ok(());
            }
            self.embed_spans()?;
        }
        // A pass that was split off may have yet to claim the room for a layer's temporaries.
        self.claim(self.rows())?;
        self.ask_for_cache();
        self.model.0.wire();
        self.join_chunks()?;
        let (model, layer, asked) = (self.model.clone(), self.layer(), Instant::now());
        model.0.ops.limit_threads(model.0.threads_for(self.rows()));
        let weights = model.0.spine.layer(layer, &model.0.ops, self.rows())?;
        self.work.spine_wait += asked.elapsed();
        let cx = Context { ops: &model.0.ops, weights: &weights };

        self.routes = None;
        let mut chunks = std::mem::take(&mut self.chunks);
        let ahead = chunks.partition_point(|chunk| chunk.layer > layer);
        let result = match layer < model.layers() {
            true => self.run_layer(&cx, layer, &mut chunks[ahead..]),
            false => self.run_head(&cx, &chunks),
        };
        if result.is_ok() {
            for chunk in &mut chunks[ahead..] {
                chunk.layer += 1;
            }
        }
        self.chunks = chunks;
        result
    }

    fn run_layer(&mut self, cx: &Context<'_>, layer: usize, chunks: &mut [Chunk]) -> Result<()> {
        let (rows, count) = (chunks.iter().map(|chunk| chunk.rows.len()).sum(), chunks.len());
        let (model, depth) = (self.model.clone(), Depth::for_rows(rows));
        let set_depth = |depth| {
            if let Some(experts) = &model.0.experts {
                experts.cache().set_depth(depth);
            }
        };
        set_depth(if count > 1 { Depth::Keeping(layer) } else { depth });
        let result = chunks.iter_mut().enumerate().try_for_each(|(index, chunk)| {
            // The next layer's experts must not take the room of those that are to be kept.
            let predicted = if count > 1 && index == 0 { 1 } else { depth.layers_to_predict(rows) };
            self.run_chunk(cx, chunk, predicted)
        });
        set_depth(depth);
        if rows < self.rows() {
            self.routes = None;
        }
        self.work.layers += 1;
        result
    }

    fn run_chunk(&mut self, cx: &Context<'_>, chunk: &mut Chunk, predicted: usize) -> Result<()> {
        if !self.spills() {
            self.run_rows(cx, chunk.layer, &chunk.rows, &mut chunk.residual, predicted)?;
            return self.capture(cx, chunk);
        }
        let mut residual = chunk.residual.map(|tensor| cx.ops.to_device(tensor))?;
        self.run_rows(cx, chunk.layer, &chunk.rows, &mut residual, predicted)?;
        // A finished block never changes.
        for block in &residual.blocks[chunk.residual.blocks.len()..] {
            chunk.residual.blocks.push(cx.ops.to_ram(block)?);
        }
        chunk.residual.sum = cx.ops.to_ram(&residual.sum)?;
        self.capture(cx, chunk)
    }

    fn run_rows(
        &mut self,
        cx: &Context<'_>,
        index: usize,
        rows: &Range<usize>,
        residual: &mut Residual,
        predicted: usize,
    ) -> Result<()> {
        let (model, layout) = (&*self.model.0, self.lay_out(rows));
        let mut experts = LayerExperts::new(model.experts.as_deref(), cx, index, self.losses);
        // The drives would be idle during attention, so they start on the router's likely picks.
        let is_wanted = |&layer: &usize| {
            model
                .experts
                .as_ref()
                .is_some_and(|experts| experts.wants_prediction(layer, rows.len()))
        };
        let predict =
            |layer| Ok(model.graph.predict_routes(cx, layer, residual)?.map(|it| (layer, it)));
        let layers = (index..model.common().layers).take(predicted).filter(is_wanted);
        experts.prefetch(layers.map(predict).filter_map(Result::transpose))?;
        let states =
            self.sequences.iter_mut().map(|sequence| &mut sequence.layers[index]).collect();
        model.graph.layer(
            cx,
            index,
            residual,
            &mut Batch { layout: &layout, states },
            &mut experts,
        )?;
        self.work += experts.work;
        if let Some(Routes { top_k, ids, weights }) = experts.routes {
            let all = self.routes.get_or_insert(Routes { top_k, ..Routes::default() });
            all.ids.extend(ids);
            all.weights.extend(weights);
        }
        Ok(())
    }

    /// Each feed that has any of `rows`, with the range of those.
    fn feeds_in(&self, rows: &Range<usize>) -> Vec<(usize, Range<usize>)> {
        let feeds = (0..self.feeds.len()).map(|feed| (feed, overlap(&self.rows_of(feed), rows)));
        feeds.filter(|(_, rows)| !rows.is_empty()).collect()
    }

    fn lay_out(&self, rows: &Range<usize>) -> RowLayout {
        let mut layout = RowLayout::new(self.model.0.plan.costs.tile_rows);
        for (feed, rows) in self.feeds_in(rows) {
            let start = self.sequences[feed].len() + rows.start - self.rows_of(feed).start;
            let lengths = &self.feeds[feed].snapshots;
            let [from, to] =
                [start, start + rows.len()].map(|end| lengths.partition_point(|&len| len <= end));
            layout.push(feed, start, rows.len(), self.feeds[feed].staged, &lengths[from..to]);
        }
        layout
    }

    /// Keeps the chunk's running sums for the feeds that want those of its layer.
    fn capture(&mut self, cx: &Context<'_>, chunk: &Chunk) -> Result<()> {
        for (feed, rows) in self.feeds_in(&chunk.rows) {
            let feed = &mut self.feeds[feed];
            if let Some(hidden) = &mut feed.hidden
                && let Ok(place) = feed.hidden_layers.binary_search(&chunk.layer)
            {
                let view =
                    chunk.residual.sum.narrow(0, rows.start - chunk.rows.start, rows.len())?;
                // Copied, because a view would keep the other feeds' rows alive.
                hidden.sums[place].push(cx.ops.copy(&view)?);
            }
        }
        Ok(())
    }

    fn run_head(&mut self, cx: &Context<'_>, chunks: &[Chunk]) -> Result<()> {
        for chunk in chunks {
            let mut wanted = Vec::new();
            for (feed, rows) in self.feeds.iter().enumerate() {
                let end = self.rows_of(feed).end;
                let rows = overlap(&(end - rows.logits..end), &chunk.rows);
                wanted.extend(rows.map(|row| (row - chunk.rows.start) as u32));
            }
            if !wanted.is_empty() {
                let residual = self.select(&chunk.residual, &wanted)?;
                self.logits.extend(cx.ops.read(&self.model.0.graph.logits(cx, &residual)?)?);
            }
        }
        // No sequence keeps anything of a pass until it is known that all its work was done.
        cx.ops.confirm(self.losses)?;
        self.model.0.release_experts();
        if !self.logits.iter().flatten().all(|logit| logit.is_finite()) {
            return Err(Error::NotFinite);
        }
        Ok(())
    }

    /// These rows, on the device.
    pub(super) fn select(&self, residual: &Residual, rows: &[u32]) -> Result<Residual> {
        let ops = &self.model.0.ops;
        residual.map(|tensor| ops.to_device(&ops.select(tensor, rows)?))
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
