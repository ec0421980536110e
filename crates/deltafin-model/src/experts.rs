//! A layer's routed experts as a graph sees them: request, then mix.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use candle_core::Tensor;
use deltafin_kernels::{Activation, Backend, Fence, Gpu, Matrix, Mixture, Mlp, Placed, Routes};
use deltafin_storage::cache::{Expert, ExpertCache, ExpertMatrix, Fetch, Order, Wanted};

use crate::batch::TILE_ROWS;
use crate::card_cache::CardCache;
use crate::model::Parts;
use crate::stats::Work;
use crate::{Error, Result};

pub(crate) struct LayerExperts<'a> {
    cache: Option<&'a ExpertCache>,
    card: Option<&'a CardCache>,
    layer: usize,
    /// What the layer's router chose.
    pub(crate) routes: RefCell<Option<Routes>>,
    pub(crate) work: Cell<Work>,
}

/// Reads that are under way.
pub(crate) struct Reads<'a> {
    experts: &'a LayerExperts<'a>,
    on_card: Vec<(u32, Arc<Placed>)>,
    fetch: Fetch,
    routes: Routes,
}

impl<'a> LayerExperts<'a> {
    pub(crate) fn new(model: Option<&'a Parts>, layer: usize) -> Self {
        let cache = model.and_then(|model| model.cache.as_deref());
        let card = model.and_then(|model| model.card_cache.as_deref());
        Self { cache, card, layer, routes: RefCell::default(), work: Cell::default() }
    }

    /// Whether a guess at a layer's routes for `rows` is worth working out.
    pub(crate) fn wants_hints(&self, layer: usize, rows: usize) -> bool {
        self.card.is_none_or(|card| rows > 1 || card.missed(layer))
            && self.cache.is_some_and(|cache| cache.wants_hints(layer))
    }

    pub(crate) fn hint(&self, layer: usize, guess: &Routes) {
        let mut experts = ranked(guess);
        self.card.iter().for_each(|card| card.strike(layer, &mut experts));
        self.cache.iter().for_each(|cache| cache.hint(layer, &experts));
    }

    /// Starts reading each chosen expert, once however many rows chose it.
    pub(crate) fn request(&self, routes: Routes) -> Result<Reads<'_>> {
        let cache =
            self.cache.ok_or_else(|| Error::Internal("a dense model asked for experts".into()))?;
        let mut uses = BTreeMap::new();
        routes.ids.iter().for_each(|&id| *uses.entry(id as usize).or_default() += 1);
        let mut wanted: Vec<_> =
            uses.into_iter().map(|(expert, rows)| Wanted { expert, rows }).collect();
        let rows = routes.ids.len() / routes.top_k;
        let on_card = self.card.map(|card| card.take(self.layer, &mut wanted, rows));
        Ok(Reads {
            experts: self,
            on_card: on_card.unwrap_or_default(),
            fetch: cache.request(self.layer, &wanted)?,
            routes,
        })
    }
}

/// The experts of guessed `routes`, surest first: by how many rows chose them, and how high.
fn ranked(routes: &Routes) -> Vec<usize> {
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
        // for that on the CPU, and enough to compute while it waits.
        let order =
            if rows <= TILE_ROWS || ops.gpu().is_some() { Order::Arrival } else { Order::Listed };
        let mut mixture = Mixture::new(ops, x, &self.routes, activation)?;
        let mut work = Work { expert_rows: rows as u64, ..Work::default() };
        add_placed(&mut mixture, &std::mem::take(&mut self.on_card))?;
        let mut computing = None;
        loop {
            let asked = Instant::now();
            let ready = self.fetch.next(order)?;
            let arrived = Instant::now();
            work.expert_wait += arrived - asked;
            if ready.is_empty() {
                break;
            }
            if let Some(gpu) = ops.gpu() {
                self.add_on(gpu, &mut mixture, ready, width, &mut computing)?;
            } else {
                let mlps = ready.iter().map(|expert| Ok((expert.id() as u32, mlp(expert, width)?)));
                mixture.add(&mlps.collect::<Result<Vec<_>>>()?)?;
            }
            work.experts += arrived.elapsed();
            work.expert_batches += 1;
        }
        self.experts.work.set(work);
        self.experts.routes.replace(Some(self.routes));
        Ok(mixture.finish()?)
    }

    /// Hands experts to a GPU, and keeps each slot until the GPU has let go of it.
    ///
    /// A card uploads one batch while it computes the one before, whose end is `computing`. The
    /// plan has room for those two.
    fn add_on(
        &self,
        gpu: &Gpu,
        mixture: &mut Mixture<'_>,
        ready: Vec<Expert>,
        width: usize,
        computing: &mut Option<Fence>,
    ) -> Result<()> {
        let size = if gpu.shares_memory() { ready.len() } else { self.routes.top_k };
        let mut ready = ready.into_iter().peekable();
        while ready.peek().is_some() {
            let batch: Vec<_> = ready.by_ref().take(size).collect();
            let place = |expert: &Expert| {
                let Mlp { gate, up, down } = mlp(expert, width)?;
                // SAFETY: an attachment is dropped before its slot's pages. `batch` keeps the slot
                // as it is until `placed` has been dropped or, on a card, waited for.
                let placed = unsafe {
                    let exposed = expert.attachment(|slot| gpu.expose(slot).ok());
                    gpu.place(&[gate, up, down], exposed.and_then(Option::as_ref))?
                };
                Ok((expert.id() as u32, Arc::new(placed)))
            };
            let placed = batch.iter().map(place).collect::<Result<Vec<_>>>()?;
            add_placed(mixture, &placed)?;
            if let Some(card) = self.experts.card {
                let earlier = computing.replace(gpu.fence()?);
                for (id, placed) in &placed {
                    placed.wait()?;
                    card.offer(self.experts.layer, *id as usize, placed);
                }
                drop((placed, batch));
                earlier.iter().try_for_each(Fence::wait)?;
            } else {
                placed.iter().try_for_each(|(_, placed)| placed.wait())?;
            }
        }
        Ok(())
    }
}

fn add_placed(mixture: &mut Mixture<'_>, experts: &[(u32, Arc<Placed>)]) -> Result<()> {
    let mlps = experts.iter().map(|(id, placed)| {
        (*id, Mlp { gate: placed.matrix(0), up: placed.matrix(1), down: placed.matrix(2) })
    });
    Ok(mixture.add(&mlps.collect::<Vec<_>>())?)
}

fn mlp(expert: &Expert, width: usize) -> Result<Mlp<'_>> {
    let matrix = |stored, cols| match stored {
        ExpertMatrix::Mxfp4 { packed, scales } => Matrix::mxfp4(packed, scales, cols),
        ExpertMatrix::Bf16(bytes) => Matrix::bf16(bytes, cols),
    };
    let (gate, up) = (matrix(expert.gate(), width)?, matrix(expert.up(), width)?);
    Ok(Mlp { gate, up, down: matrix(expert.down(), gate.rows())? })
}
