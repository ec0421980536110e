//! Softmax attention: one fused kernel on tensor cores, and elsewhere two matmuls with the cache.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::catalog::{
    ADD_SPANS, ATTEND, ATTENTION_SPAN, AddSpans, Attend, F32, MERGE_SPANS, Matmul, MergeSpans,
    SEGMENT, SOFTMAX, Softmax,
};
use super::driver::Arg;
use super::matmul::Task;
use super::{Arithmetic, Gpu};
use crate::KvCache;
use crate::op::ensure;

/// The matmuls sum values in spans of this many positions, counted from the first, and the spans are
/// then added in order. That lets one row use the whole GPU on a long context.
const SPAN: usize = 512;

/// The most scores, or sums of spans, that exist at once, unless one row has more.
const MOST_SCORES: usize = 1 << 26;

/// A cache's `[position][group][stride]`, with room to grow. Clones share it until one appends.
pub(crate) type Entries = Arc<Tensor>;

impl Gpu {
    /// Writes each part's runs of `width` at `start` of the entries after the cache's last.
    pub(crate) fn append(
        &self,
        cache: &mut KvCache,
        parts: [(&Tensor, usize, usize); 2],
    ) -> Result<()> {
        let (len, rows, each) = (cache.len, parts[0].0.dim(0)?, cache.groups * cache.stride);
        ensure!(parts.iter().all(|(part, width, _)| part.dims() == [rows, cache.groups * width]));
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
                    for (_, width, start) in parts {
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
        for (part, width, start) in parts {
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
        causal: bool,
    ) -> Result<Tensor> {
        let Some(entries) = &cache.entries else { bail!("the cache is not on this GPU") };
        let fits = cache.key_width.is_multiple_of(32) && cache.value_width.is_multiple_of(4);
        match self.arithmetic() == Arithmetic::TensorCores && fits {
            true => self.attend_fused(q, (cache, entries), scale, causal),
            false => self.attend_by_matmuls(q, (cache, entries), scale, causal),
        }
    }

    fn attend_fused(
        &self,
        q: &Tensor,
        (cache, entries): (&KvCache, &Tensor),
        scale: f32,
        causal: bool,
    ) -> Result<Tensor> {
        const MOST_QUERIES: usize = 128;
        ensure!(q.layout().start_offset().is_multiple_of(4));
        let (rows, heads) = (q.dim(0)?, q.dim(1)? / cache.key_width);
        let (out, processors) =
            (self.tensor(rows, heads * cache.value_width)?, self.driver.properties().processors);
        let (queries, spans) = (rows * heads / cache.groups, cache.len.div_ceil(ATTENTION_SPAN));
        // Few queries leave processors idle unless each span has groups of its own.
        let is_split = cache.groups * queries.div_ceil(MOST_QUERIES) < 2 * processors
            && (rows == 1 || spans * out.elem_count() <= MOST_SCORES);
        let spans = if is_split { spans } else { 1 };
        let tiles = (processors / (cache.groups * spans)).max(queries.div_ceil(MOST_QUERIES));
        let attend = Attend {
            queries: queries as u32,
            tile: queries.div_ceil(tiles).next_multiple_of(16) as u32,
            spans: spans as u32,
            groups: cache.groups as u32,
            sharing: (heads / cache.groups) as u32,
            key_width: cache.key_width as u32,
            value_start: cache.value_start as u32,
            value_width: cache.value_width as u32,
            stride: cache.stride as u32,
            first_sees: (if causal { cache.len - rows + 1 } else { cache.len }) as u32,
            causal: causal.into(),
            scale,
        };
        if spans == 1 {
            // SAFETY: the cache has the positions that the rows see, and `out` has a value for each head.
            unsafe { self.launch(ATTEND, &[q, entries, &out, &out].map(Arg::Tensor), attend) }?;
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
            self.launch(ATTEND, &[q, entries, &sums, &softmaxes].map(Arg::Tensor), attend)?;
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

            let between = |matmul: Matmul, from: usize, to: usize| Matmul {
                x_stride: (batches * from) as u32,
                x_batch: from as u32,
                out_batch: to as u32,
                ..matmul
            };
            let task = |at: usize, outputs, to: usize| Task {
                weights: (Arg::Tensor(entries), at * bytes),
                scales: (Arg::Tensor(entries), 0),
                outputs,
                first_x: 0,
                count: count * items,
                out_at: 0,
                out_stride: batches * to,
            };
            let depth = cache.key_width as u32;
            let keys = Matmul { depth, span: depth, ..between(matmul, cache.key_width, stride) };
            let softmax = Softmax {
                queries: (count * heads) as u32,
                heads: heads as u32,
                stride: stride as u32,
                first_sees: first_sees as u32,
                causal: causal.into(),
                scale,
            };
            let values = Matmul {
                transposed: 1,
                depth: seen as u32,
                span: SPAN as u32,
                out_span: out.elem_count() as u32,
                ..between(matmul, stride, value_width)
            };
            // SAFETY: the cache has `seen` positions, each query has `stride` scores, which the
            // softmax pads with zeros, and `sums` has an output for each span.
            unsafe {
                self.multiply(keys, &[task(0, seen, stride)], &q, None, &scores)?;
                self.launch(SOFTMAX, &[Arg::Tensor(&scores)], softmax)?;
                let task = task(cache.value_start, value_width, value_width);
                self.multiply(values, &[task], &scores, None, &sums)?;
                if spans > 1 {
                    let params = AddSpans { len: values.out_span, spans: spans as u32 };
                    self.launch(ADD_SPANS, &[&sums, &out].map(Arg::Tensor), params)?;
                }
            }
        }
        Ok(out)
    }
}
