//! A layer's routed experts as a graph sees them: request, then mix.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

use candle_core::Tensor;
use deltafin_kernels::{
    Activation, Backend, Exposed, Gpu, Matrix, Mixture, Mlp, Placed, Routes, Routing,
};
use deltafin_storage::cache::{Expert, ExpertCache, ExpertMatrix, Fetch, Order, Wanted};

use crate::batch::TILE_ROWS;
use crate::conveyor::{Card, Conveyor};
use crate::model::Parts;
use crate::stats::Work;
use crate::{Error, Result};

/// An expert that is guessed for this many rows is all but sure to be chosen by one.
const SURE_ROWS: usize = 4;

pub(crate) struct LayerExperts<'a> {
    cache: Option<&'a ExpertCache>,
    card: Option<&'a Card>,
    layer: usize,
    top_k: usize,
    /// What the guess at this layer's routes is sure of, if there is a card to upload it to.
    sure: RefCell<Vec<Wanted>>,
    /// What the layer's router chose.
    pub(crate) routes: RefCell<Option<Routes>>,
    pub(crate) work: Cell<Work>,
}

/// Reads that are under way, or will be once a graphics card has told its routes.
pub(crate) struct Reads<'a> {
    experts: &'a LayerExperts<'a>,
    state: State,
}

enum State {
    Routing(Routing),
    Started(Started, Routes),
}

struct Started {
    on_card: Vec<OnGpu>,
    fetch: Fetch,
}

impl<'a> LayerExperts<'a> {
    pub(crate) fn new(model: Option<&'a Parts>, layer: usize) -> Self {
        let cache = model.and_then(|model| model.cache.as_deref());
        let card = model.and_then(|model| model.card.as_deref());
        let top_k = model.map_or(0, |model| model.graph.outline().top_k);
        let (sure, routes, work) = Default::default();
        Self { cache, card, layer, top_k, sure, routes, work }
    }

    /// Whether a guess at a layer's routes for `rows` is worth working out.
    pub(crate) fn wants_hints(&self, layer: usize, rows: usize) -> bool {
        self.card.is_none_or(|card| rows > 1 || card.cache.missed(layer))
            && self.cache.is_some_and(|cache| cache.wants_hints(layer))
    }

    pub(crate) fn hint(&self, layer: usize, guess: &Routes) {
        let mut experts = ranked(guess);
        self.card.iter().for_each(|card| card.cache.strike(layer, &mut experts));
        self.cache.iter().for_each(|cache| cache.hint(layer, &experts));
        if self.card.is_some() && layer == self.layer {
            self.sure.replace(uses(guess).filter(|wanted| wanted.rows >= SURE_ROWS).collect());
        }
    }

    /// Starts reading each chosen expert, once however many rows chose it.
    pub(crate) fn request(&self, routing: Routing) -> Result<Reads<'_>> {
        if !routing.is_known() {
            return Ok(Reads { experts: self, state: State::Routing(routing) });
        }
        let routes = routing.wait()?;
        let started = self.start(uses(&routes).collect(), routes.ids.len() / routes.top_k)?;
        Ok(Reads { experts: self, state: State::Started(started, routes) })
    }

    fn start(&self, mut wanted: Vec<Wanted>, rows: usize) -> Result<Started> {
        let cache =
            self.cache.ok_or_else(|| Error::Internal("a dense model asked for experts".into()))?;
        let on_card = self.card.map(|card| card.cache.take(self.layer, &mut wanted, rows));
        let fetch = cache.request(self.layer, &wanted)?;
        Ok(Started { on_card: on_card.unwrap_or_default(), fetch })
    }

    /// Waits for a card's routes, and starts their reads. A long pass leaves the card in attention for
    /// a good while yet, so the sure experts are requested first, and uploaded as far as there is room.
    fn await_routes(
        &self,
        routing: Routing,
        conveyor: Option<&mut Conveyor<'_>>,
        rows: usize,
    ) -> Result<(Vec<Started>, Routes)> {
        let (mut requests, mut early) = (Vec::new(), Vec::new());
        if let Some(conveyor) = conveyor.filter(|conveyor| conveyor.has_borrowed()) {
            early = self.sure.take();
            if !early.is_empty() {
                requests.push(self.start(early.clone(), rows)?);
                conveyor.preload(&mut requests[0].fetch)?;
            }
        }
        let routes = routing.wait()?;
        let is_late = |wanted: &Wanted| {
            early.binary_search_by_key(&wanted.expert, |early| early.expert).is_err()
        };
        let late: Vec<_> = uses(&routes).filter(is_late).collect();
        if !late.is_empty() {
            requests.push(self.start(late, rows)?);
        }
        Ok((requests, routes))
    }
}

fn uses(routes: &Routes) -> impl Iterator<Item = Wanted> + use<> {
    let counts = tally(routes, |_| 1);
    counts.into_iter().map(|(expert, rows)| Wanted { expert, rows })
}

/// Each chosen expert in ascending id, with the sum of `points` for the ranks that rows gave it.
fn tally(routes: &Routes, points: impl Fn(usize) -> usize) -> Vec<(usize, usize)> {
    let mut sums = vec![0; routes.ids.iter().max().map_or(0, |&last| last as usize + 1)];
    for (entry, &id) in routes.ids.iter().enumerate() {
        sums[id as usize] += points(entry % routes.top_k);
    }
    sums.into_iter().enumerate().filter(|&(_, sum)| sum > 0).collect()
}

/// The experts of guessed `routes`, surest first: by how many rows chose them, and how high.
fn ranked(routes: &Routes) -> Vec<usize> {
    let mut votes = tally(routes, |rank| routes.top_k - rank);
    votes.sort_by_key(|&(_, votes)| std::cmp::Reverse(votes));
    votes.into_iter().map(|(id, _)| id).collect()
}

impl Reads<'_> {
    /// `Σₑ weightₑ · expertₑ(x)` for each row, computing experts as they become ready.
    pub(crate) fn mix(self, ops: &Backend, x: Tensor, activation: Activation) -> Result<Tensor> {
        let (LayerExperts { card, layer, top_k, .. }, (rows, width)) = (self.experts, x.dims2()?);
        let mut conveyor = card.map(|card| Conveyor::new(card, *layer, (rows, width), *top_k));
        let (mut requests, routes) = match self.state {
            State::Started(started, routes) => (vec![started], routes),
            State::Routing(routing) => {
                self.experts.await_routes(routing, conveyor.as_mut(), rows)?
            }
        };
        // An expert that comes early must keep its outputs until its turn. A long pass has no room
        // for that on the CPU, and enough to compute while it waits.
        let order =
            if rows <= TILE_ROWS || ops.gpu().is_some() { Order::Arrival } else { Order::Listed };
        let mut mixture = Mixture::new(ops, x, &routes, activation)?;
        let mut work = Work { expert_rows: rows as u64, ..Work::default() };
        for request in &mut requests {
            add_placed(&mut mixture, &std::mem::take(&mut request.on_card))?;
        }
        conveyor.iter_mut().try_for_each(|conveyor| conveyor.feed(&mut mixture, Vec::new()))?;
        for Started { mut fetch, .. } in requests {
            loop {
                let asked = Instant::now();
                let ready = fetch.next(order)?;
                let arrived = Instant::now();
                work.expert_wait += arrived - asked;
                match &mut conveyor {
                    _ if ready.is_empty() => break,
                    Some(conveyor) => conveyor.feed(&mut mixture, ready)?,
                    None => add_in_place(ops, &mut mixture, &ready, width)?,
                }
                work.experts += arrived.elapsed();
                work.expert_batches += 1;
            }
        }
        conveyor.iter_mut().try_for_each(|conveyor| conveyor.finish(&mut mixture))?;
        self.experts.work.set(work);
        self.experts.routes.replace(Some(routes));
        Ok(mixture.finish()?)
    }
}

/// Computes experts where they were read, and returns once a GPU has let go of them.
fn add_in_place(
    ops: &Backend,
    mixture: &mut Mixture<'_>,
    ready: &[Expert],
    width: usize,
) -> Result<()> {
    let Some(gpu) = ops.gpu() else {
        let mlps = ready.iter().map(|expert| Ok((expert.id() as u32, mlp(expert, width)?)));
        return Ok(mixture.add(&mlps.collect::<Result<Vec<_>>>()?)?);
    };
    // SAFETY: `ready` outlives `placed`.
    let placed = ready.iter().map(|expert| unsafe { place(gpu, expert, width) });
    let placed = placed.collect::<Result<Vec<_>>>()?;
    add_placed(mixture, &placed)?;
    Ok(placed.iter().try_for_each(|(_, placed)| placed.wait())?)
}

/// An expert's id, and its matrices on a GPU.
pub(crate) type OnGpu = (u32, Arc<Placed>);

/// What opens a read slot to `gpu`, as the slot's attachment.
///
/// # Safety
/// The result must be dropped before the slot's pages, as an attachment is.
pub(crate) unsafe fn expose(gpu: &Gpu, slot: &[u8]) -> Option<Exposed> {
    // SAFETY: the caller's promise.
    unsafe { gpu.expose(slot) }.ok()
}

/// # Safety
/// `expert` must be kept until the result has been dropped or, on a card, waited for.
pub(crate) unsafe fn place(gpu: &Gpu, expert: &Expert, width: usize) -> Result<OnGpu> {
    let Mlp { gate, up, down } = mlp(expert, width)?;
    // SAFETY: the slot's handle is its attachment, and the slot stays as it is while `expert` lives.
    let placed = unsafe {
        let exposed = expert.attachment(|slot| expose(gpu, slot));
        gpu.place(&[gate, up, down], exposed.and_then(Option::as_ref))?
    };
    Ok((expert.id() as u32, Arc::new(placed)))
}

pub(crate) fn add_placed(mixture: &mut Mixture<'_>, experts: &[OnGpu]) -> Result<()> {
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
