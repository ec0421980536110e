//! A layer's routed experts as a graph sees them: request, then mix.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Instant;

use candle_core::Tensor;
use deltafin_kernels::{Activation, Backend, Matrix, Mixture, Mlp, Routes};
use deltafin_storage::cache::{Expert, ExpertCache, ExpertMatrix, Fetch, Order, Wanted};

use crate::batch::TILE_ROWS;
use crate::stats::Work;
use crate::{Error, Result};

pub(crate) struct LayerExperts<'a> {
    cache: Option<&'a ExpertCache>,
    layer: usize,
    /// What the layer's router chose.
    pub(crate) routes: RefCell<Option<Routes>>,
    pub(crate) work: Cell<Work>,
}

/// Reads that are under way.
pub(crate) struct Reads<'a> {
    experts: &'a LayerExperts<'a>,
    fetch: Fetch,
    routes: Routes,
}

impl<'a> LayerExperts<'a> {
    pub(crate) fn new(cache: Option<&'a ExpertCache>, layer: usize) -> Self {
        Self { cache, layer, routes: RefCell::default(), work: Cell::default() }
    }

    /// Starts reading each chosen expert, once however many rows chose it.
    pub(crate) fn request(&self, routes: Routes) -> Result<Reads<'_>> {
        let cache =
            self.cache.ok_or_else(|| Error::Internal("a dense model asked for experts".into()))?;
        let mut uses = BTreeMap::new();
        routes.ids.iter().for_each(|&id| *uses.entry(id as usize).or_default() += 1);
        let wanted: Vec<_> =
            uses.into_iter().map(|(expert, rows)| Wanted { expert, rows }).collect();
        Ok(Reads { experts: self, fetch: cache.request(self.layer, &wanted)?, routes })
    }
}

/// The experts of guessed `routes`, surest first: by how many rows chose them, and how high.
pub(crate) fn ranked(routes: &Routes) -> Vec<usize> {
    let mut votes = BTreeMap::<usize, usize>::new();
    for (entry, &id) in routes.ids.iter().enumerate() {
        *votes.entry(id as usize).or_default() += routes.top_k - entry % routes.top_k;
    }
    let mut ids: Vec<_> = votes.keys().copied().collect();
    ids.sort_by_key(|id| std::cmp::Reverse(votes[id]));
    ids
}

impl Reads<'_> {
    /// `Σₑ weightₑ · expertₑ(x)` for each row, computing experts as they become ready.
    pub(crate) fn mix(
        mut self,
        ops: &Backend,
        x: Tensor,
        activation: Activation,
    ) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        // An expert that comes early must keep its outputs until its turn. A long pass has no room
        // for that, and enough to compute while it waits.
        let order = if rows <= TILE_ROWS { Order::Arrival } else { Order::Listed };
        let mut mixture = Mixture::new(ops, x, &self.routes, activation)?;
        let mut work = Work { expert_rows: rows as u64, ..Work::default() };
        loop {
            let asked = Instant::now();
            let ready = self.fetch.next(order)?;
            let arrived = Instant::now();
            work.expert_wait += arrived - asked;
            if ready.is_empty() {
                break;
            }
            let mlps = ready.iter().map(|expert| Ok((expert.id() as u32, mlp(expert, width)?)));
            mixture.add(&mlps.collect::<Result<Vec<_>>>()?)?;
            work.experts += arrived.elapsed();
            work.expert_batches += 1;
        }
        self.experts.work.set(work);
        self.experts.routes.replace(Some(self.routes));
        Ok(mixture.finish()?)
    }
}

fn mlp(expert: &Expert, width: usize) -> Result<Mlp<'_>> {
    let matrix = |stored, cols| match stored {
        ExpertMatrix::Mxfp4 { packed, scales } => Matrix::mxfp4(packed, scales, cols),
        ExpertMatrix::Bf16(bytes) => Matrix::bf16(bytes, cols),
    };
    let (gate, up) = (matrix(expert.gate(), width)?, matrix(expert.up(), width)?);
    Ok(Mlp { gate, up, down: matrix(expert.down(), gate.rows())? })
}
