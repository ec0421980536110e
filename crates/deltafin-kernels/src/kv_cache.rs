//! What attention remembers of earlier positions.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use crate::Backend;
use crate::buffer::Aligned;
use crate::gpu::Entries;
use crate::math::LANES;
use crate::op::{self, ensure};

/// Positions in a page. Attention's softmax goes page by page, so its blocks are tied to absolute
/// positions and not to how a prompt was cut.
pub(crate) const PAGE: usize = 64;

/// Keys and values of one layer of one sequence. It grows a page at a time, and a clone shares
/// its pages.
#[derive(Clone)]
pub struct KvCache {
    /// Each is `[group][position][stride]`.
    pub(crate) pages: Vec<Arc<Aligned>>,
    /// In their place on a GPU.
    pub(crate) entries: Option<Entries>,
    pub(crate) len: usize,
    /// The positions that it is about to have.
    pub(crate) expected: usize,
    pub(crate) groups: usize,
    pub(crate) key_width: usize,
    pub(crate) value_start: usize,
    pub(crate) value_width: usize,
    pub(crate) stride: usize,
}

impl KvCache {
    /// Positions in a page.
    pub const PAGE: usize = PAGE;

    /// On a GPU it is one tensor, which grows to hold one more position for this many.
    pub const SLACK_ONE_IN: usize = 16;

    /// For MLA: all heads share one key `[latent; extra]`, whose latent is also the value.
    pub fn latent(latent: usize, extra: usize) -> Self {
        Self::new(1, latent + extra, 0, latent)
    }

    /// For grouped-query attention: each group of heads has a key and a value of `width`.
    pub fn grouped(groups: usize, width: usize) -> Self {
        Self::new(groups, width, width.next_multiple_of(LANES), width)
    }

    /// For an indexer: all heads share one key, and there is no value.
    pub fn keys(width: usize) -> Self {
        Self::latent(width, 0)
    }

    fn new(groups: usize, key_width: usize, value_start: usize, value_width: usize) -> Self {
        let stride = key_width.max(value_start + value_width).next_multiple_of(LANES);
        Self {
            pages: Vec::new(),
            entries: None,
            len: 0,
            expected: 0,
            groups,
            key_width,
            value_start,
            value_width,
            stride,
        }
    }

    /// How many positions it holds.
    pub fn positions(&self) -> usize {
        self.len
    }

    /// The memory that a position takes.
    pub fn bytes_per_position(&self) -> usize {
        self.groups * self.stride * size_of::<f32>()
    }

    /// Has a GPU make room for `positions` at the next append, and not step by step.
    pub fn expect(&mut self, positions: usize) {
        self.expected = positions;
    }

    /// Forgets all but the first `len` positions.
    pub fn truncate(&mut self, len: usize) {
        (self.len, self.expected) = (self.len.min(len), 0);
        self.pages.truncate(self.len.div_ceil(PAGE));
        // A GPU's tensor keeps its room, which the next append gives up if it is too much.
        self.entries.take_if(|_| len == 0);
    }

    /// The width of each of an entry's two parts, and where it starts.
    pub(crate) fn parts(&self) -> [(usize, usize); 2] {
        match self.value_start {
            0 => [(self.value_width, 0), (self.key_width - self.value_width, self.value_width)],
            start => [(self.key_width, 0), (self.value_width, start)],
        }
    }

    /// Adds a position for each row: a latent and its extra, or the groups' keys and values.
    pub fn append(&mut self, ops: &Backend, first: &Tensor, second: &Tensor) -> Result<()> {
        self.append_parts(ops, &[first, second])
    }

    /// The same for a cache of [`keys`](Self::keys).
    pub fn append_keys(&mut self, ops: &Backend, keys: &Tensor) -> Result<()> {
        ensure!(self.parts()[1].0 == 0);
        self.append_parts(ops, &[keys])
    }

    fn append_parts(&mut self, ops: &Backend, parts: &[&Tensor]) -> Result<()> {
        let (places, rows) = (self.parts(), parts[0].dim(0)?);
        for (part, (width, _)) in parts.iter().zip(places) {
            ensure!(part.dims() == [rows, self.groups * width]);
        }
        if let Some(gpu) = &ops.gpu {
            return gpu.append(self, parts);
        }
        op::borrow(parts, |parts| {
            for row in 0..rows {
                if self.len.is_multiple_of(PAGE) {
                    self.pages.push(Arc::new(Aligned::zeros(self.groups * PAGE * self.stride)));
                }
                let page = Arc::make_mut(&mut self.pages[self.len / PAGE]);
                for (part, (width, start)) in parts.iter().zip(places) {
                    for (group, values) in part.row(row).chunks(width).enumerate() {
                        let entry = (group * PAGE + self.len % PAGE) * self.stride;
                        page[entry + start..][..width].copy_from_slice(values);
                    }
                }
                self.len += 1;
            }
            Ok(())
        })
    }
}
