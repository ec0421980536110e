//! Softmax attention: one fused kernel on tensor cores, and elsewhere two matmuls with the cache.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::catalog::{
    ADD_SPANS, ATTEND, ATTEND_CHOSEN, ATTENTION_SPAN, AddSpans, Attend, F32, GATHER_ENTRIES,
    GatherEntries, MERGE_SPANS, Matmul, MergeSpans, SEGMENT, SOFTMAX, Softmax,
};
use super::driver::Arg;
use super::matmul::Task;
use super::{Arithmetic, Gpu};
use crate::KvCache;
use crate::attention::Sees;
use crate::op::ensure;

/// The matmuls sum values in spans of this many positions, counted from the first, and the spans are
/// then added in order. That lets one row use the whole GPU on a long context.
const SPAN: usize = 512;

/// The most scores, or sums of spans, that exist at once, unless one row has more.
pub(super) const MOST_SCORES: usize = 1 << 26;

/// A cache's `[position][group][stride]`, with room to grow. Clones share it until one appends.
pub(crate) type Entries = Arc<Tensor>;

/// The rows that take attention's two matmuls at once.
struct Part {
    /// How the batches find their entries.
    matmul: Matmul,
    /// The queries in a batch.
    count: usize,
    /// How many queries lie from one of a batch to its next, and from one batch to the next.
    row_step: usize,
    batch_step: usize,
    /// The most entries that a query sees.
    seen: usize,
    softmax: Softmax,
}

impl Gpu {
    /// Writes `parts`, whose shapes the caller has checked, into the entries after the cache's last.
    pub(crate) fn append(&self, cache: &mut KvCache, parts: &[&Tensor]) -> Result<()> {
        let (len, rows, each) = (cache.len, parts[0].dim(0)?, cache.groups * cache.stride);
        let needed = len + rows;
        if needed * each >= u32::MAX as usize / size_of::<f32>() {
            bail!("a GPU holds less than 4 GiB of one layer's attention cache");
        }
        let planned = needed.max(cache.expected);
        let room = (planned + planned / KvCache::SLACK_ONE_IN).next_multiple_of(KvCache::PAGE);
        let fits = |old: &&Entries| {
            Arc::strong_count(old) == 1 && (planned..=room + KvCache::PAGE).contains(&old.dims()[0])
        };
        let entries = match cache.entries.as_ref().filter(fits) {
            Some(entries) => Arc::clone(entries),
            None => {
                let new = self.lasting_tensor(room, each)?;
                if let Some(old) = &cache.entries {
                    let losses = self.losses();
                    for (width, start) in cache.parts() {
                        let [from, to] = [&**old, &new].map(|all| (all, start, cache.stride));
                        // SAFETY: both have at least `len` positions.
                        unsafe { self.copy_runs(len * cache.groups, width, from, to) }?;
                    }
                    // The earlier positions must outlast a pass that is lost.
                    self.confirm(losses)?;
                }
                Arc::new(new)
            }
        };
        for (part, (width, start)) in parts.iter().zip(cache.parts()) {
            let to = (&*entries, len * each + start, cache.stride);
            // SAFETY: there is room for the rows, and no clone of the cache has these entries.
            unsafe { self.copy_runs(rows * cache.groups, width, (part, 0, width), to) }?;
        }
        (cache.entries, cache.len) = (Some(entries), needed);
        Ok(())
    }

    /// The caller has checked that the rows are in `cache`, and that its groups share the heads.
    pub(crate) fn attend(
        &self,
        q: &Tensor,
        cache: &KvCache,
        scale: f32,
        sees: Sees<&Tensor>,
    ) -> Result<Tensor> {
        let Some(entries) = &cache.entries else { bail!("the cache is not on this GPU") };
        let fits = cache.key_width.is_multiple_of(32) && cache.value_width.is_multiple_of(4);
        match sees {
            _ if self.arithmetic() == Arithmetic::TensorCores && fits => {
                self.attend_fused(q, (cache, entries), scale, sees)
            }
            Sees::Earlier => self.attend_by_matmuls(q, (cache, entries), scale, true),
            Sees::All => self.attend_by_matmuls(q, (cache, entries), scale, false),
            Sees::Chosen(chosen) => self.attend_to_copies(q, (cache, entries), scale, chosen),
        }
    }

    fn attend_fused(
        &self,
        q: &Tensor,
        (cache, entries): (&KvCache, &Tensor),
        scale: f32,
        sees: Sees<&Tensor>,
    ) -> Result<Tensor> {
        const MOST_QUERIES: usize = 128;
        ensure!(q.layout().start_offset().is_multiple_of(4));
        let (rows, heads) = (q.dim(0)?, q.dim(1)? / cache.key_width);
        let (out, processors) =
            (self.tensor(rows, heads * cache.value_width)?, self.driver.properties().processors);
        let (kernel, chosen, seen) = match sees {
            Sees::Chosen(chosen) => (ATTEND_CHOSEN, chosen, chosen.dim(1)?),
            _ => (ATTEND, q, cache.len),
        };
        let causal = matches!(sees, Sees::Earlier);
        let (queries, spans) = (rows * heads / cache.groups, seen.div_ceil(ATTENTION_SPAN));
        // Few queries leave processors idle unless each span has groups of its own.
        let is_split = cache.groups * queries.div_ceil(MOST_QUERIES) < 2 * processors
            && (rows == 1 || spans * out.elem_count() <= MOST_SCORES);
        let spans = if is_split { spans } else { 1 };
        let tiles = (processors / (cache.groups * spans)).max(queries.div_ceil(MOST_QUERIES));
        let mut tile = queries.div_ceil(tiles).next_multiple_of(16);
        // Each row has its own chosen positions, so a tile must not hold heads of two.
        while matches!(sees, Sees::Chosen(_)) && !heads.is_multiple_of(tile) {
            tile -= 1;
        }
        let attend = Attend {
            queries: queries as u32,
            tile: tile as u32,
            spans: spans as u32,
            groups: cache.groups as u32,
            sharing: (heads / cache.groups) as u32,
            key_width: cache.key_width as u32,
            value_start: cache.value_start as u32,
            value_width: cache.value_width as u32,
            stride: cache.stride as u32,
            first_sees: (if causal { seen - rows + 1 } else { seen }) as u32,
            causal: causal.into(),
            scale,
            positions: cache.len as u32,
        };
        if spans == 1 {
            // SAFETY: the cache has the positions that the rows see, and `out` has a value for each head.
            unsafe {
                self.launch(kernel, &[q, entries, chosen, &out, &out].map(Arg::Tensor), attend)
            }?;
            return Ok(out);
        }
        let (sums, softmaxes) =
            (self.tensor(spans, out.elem_count())?, self.tensor(spans, 2 * rows * heads)?);
        let Attend { value_width: width, first_sees, causal, .. } = attend;
        let merge = MergeSpans {
            len: out.elem_count() as u32,
            width,
            heads: heads as u32,
            first_sees,
            causal,
        };
        // SAFETY: as above, and each span has its own sums and softmaxes.
        unsafe {
            self.launch(kernel, &[q, entries, chosen, &sums, &softmaxes].map(Arg::Tensor), attend)?;
            self.launch(MERGE_SPANS, &[&sums, &softmaxes, &out].map(Arg::Tensor), merge)?;
        }
        Ok(out)
    }

    fn attend_by_matmuls(
        &self,
        q: &Tensor,
        (cache, entries): (&KvCache, &Tensor),
        scale: f32,
        causal: bool,
    ) -> Result<Tensor> {
        let (rows, heads) = (q.dim(0)?, q.dim(1)? / cache.key_width);
        let (value_width, bytes) = (cache.value_width, size_of::<f32>());
        let out = self.tensor(rows, heads * value_width)?;
        // With one group, all heads of all rows are the rows of one matmul.
        let (batches, items) = if cache.groups == 1 { (1, heads) } else { (heads, 1) };
        let matmul = Matmul {
            format: F32 as u32,
            row_bytes: (cache.groups * cache.stride * bytes) as u32,
            batches: batches as u32,
            sharing: (heads / cache.groups) as u32,
            weights_batch: (cache.stride * bytes) as u32,
            ..Matmul::single()
        };
        let step = (MOST_SCORES / (heads * cache.len.next_multiple_of(SPAN))).max(1);
        // Room for the scores of the pass's last rows, since memory of one size can be used again.
        let longest = heads * cache.len.max(cache.expected).next_multiple_of(SPAN);
        let room = (rows * longest).min(MOST_SCORES.max(longest));
        let all_scores = self.tensor(1, room)?;
        let all_sums =
            (longest > heads * SPAN).then(|| self.tensor(1, room.div_ceil(SPAN) * value_width));
        let all_sums = all_sums.transpose()?;
        for start in (0..rows).step_by(step) {
            let count = step.min(rows - start);
            let first_sees = if causal { cache.len - rows + start + 1 } else { cache.len };
            let seen = if causal { first_sees + count - 1 } else { cache.len };
            let (stride, spans) = (seen.next_multiple_of(SEGMENT), seen.div_ceil(SPAN));
            let (q, out) = (q.narrow(0, start, count)?, out.narrow(0, start, count)?);
            let scores = all_scores.narrow(1, 0, count * heads * stride)?;
            let sums = match &all_sums {
                Some(all) if spans > 1 => all.narrow(1, 0, spans * out.elem_count())?,
                _ => out.clone(),
            };
            let softmax = Softmax {
                queries: (count * heads) as u32,
                heads: heads as u32,
                stride: stride as u32,
                first_sees: first_sees as u32,
                causal: causal.into(),
                scale,
            };
            let count = count * items;
            let part = Part { matmul, count, row_step: batches, batch_step: 1, seen, softmax };
            // SAFETY: the cache has `seen` positions, each query has `stride` scores, and `sums` has an
            // output for each span.
            unsafe { self.attend_part(part, cache, [&q, entries, &scores, &sums, &out]) }?;
        }
        Ok(out)
    }

    /// Copies out each row's chosen entries. The rows are then the batches of the same two matmuls.
    fn attend_to_copies(
        &self,
        q: &Tensor,
        (cache, entries): (&KvCache, &Tensor),
        scale: f32,
        chosen: &Tensor,
    ) -> Result<Tensor> {
        let ((rows, top_k), heads) = (chosen.dims2()?, q.dim(1)? / cache.key_width);
        let (value_width, bytes) = (cache.value_width, size_of::<f32>());
        let (stride, spans) = (top_k.next_multiple_of(SEGMENT), top_k.div_ceil(SPAN));
        let widths = [top_k * cache.stride, heads * stride, spans * heads * value_width];
        let step = (MOST_SCORES / widths.iter().sum::<usize>()).clamp(1, rows);
        let out = self.tensor(rows, heads * value_width)?;
        let [copies, scores, all_sums] = widths.map(|width| self.tensor(step, width));
        let (copies, scores, all_sums) = (copies?, scores?, all_sums?);
        for start in (0..rows).step_by(step) {
            let count = step.min(rows - start);
            let [q, chosen, out] = [q, chosen, &out].map(|all| all.narrow(0, start, count));
            let (q, chosen, out) = (q?, chosen?, out?);
            let sums = if spans > 1 { &all_sums } else { &out };
            let gather = GatherEntries {
                fours: (count * widths[0] / 4) as u32,
                entry_fours: (cache.stride / 4) as u32,
                positions: cache.len as u32,
            };
            let matmul = Matmul {
                format: F32 as u32,
                row_bytes: (cache.stride * bytes) as u32,
                batches: count as u32,
                weights_batch: (widths[0] * bytes) as u32,
                ..Matmul::single()
            };
            let softmax = Softmax {
                queries: (count * heads) as u32,
                heads: heads as u32,
                stride: stride as u32,
                first_sees: top_k as u32,
                causal: 0,
                scale,
            };
            let part =
                Part { matmul, count: heads, row_step: 1, batch_step: heads, seen: top_k, softmax };
            // SAFETY: each row has `top_k` copies, each query has `stride` scores, and `sums` has an
            // output for each span.
            unsafe {
                self.launch(GATHER_ENTRIES, &[entries, &chosen, &copies].map(Arg::Tensor), gather)?;
                self.attend_part(part, cache, [&q, &copies, &scores, sums, &out])?;
            }
        }
        Ok(out)
    }

    /// The scores, their softmax, which pads them with zeros, and the sums of the values.
    ///
    /// # Safety
    /// The tensors must have all that `part` addresses, for entries that are laid out as in `cache`.
    /// With one span, `sums` must be `out`.
    unsafe fn attend_part(
        &self,
        Part { matmul, count, row_step, batch_step, seen, softmax }: Part,
        cache: &KvCache,
        [q, entries, scores, sums, out]: [&Tensor; 5],
    ) -> Result<()> {
        let (stride, value_width) = (softmax.stride as usize, cache.value_width);
        // rustc 1.95 crashes on a closure that captures `matmul` for this.
        let between = |matmul: Matmul, from: usize, to: usize| Matmul {
            x_stride: (row_step * from) as u32,
            x_batch: (batch_step * from) as u32,
            out_batch: (batch_step * to) as u32,
            ..matmul
        };
        let task = |at: usize, outputs, to: usize| Task {
            weights: (Arg::Tensor(entries), at * size_of::<f32>()),
            scales: (Arg::Tensor(entries), 0),
            outputs,
            first_x: 0,
            count,
            out_at: 0,
            out_stride: row_step * to,
        };
        let (depth, spans) = (cache.key_width as u32, seen.div_ceil(SPAN));
        let keys = Matmul { depth, span: depth, ..between(matmul, cache.key_width, stride) };
        let values = Matmul {
            transposed: 1,
            depth: seen as u32,
            span: SPAN as u32,
            out_span: out.elem_count() as u32,
            ..between(matmul, stride, value_width)
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.multiply(keys, &[task(0, seen, stride)], q, None, scores)?;
            self.launch(SOFTMAX, &[Arg::Tensor(scores)], softmax)?;
            let task = task(cache.value_start, value_width, value_width);
            self.multiply(values, &[task], scores, None, sums)?;
            if spans > 1 {
                let params = AddSpans { len: values.out_span, spans: spans as u32 };
                self.launch(ADD_SPANS, &[sums, out].map(Arg::Tensor), params)?;
            }
        }
        Ok(())
    }
}
