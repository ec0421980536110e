//! Getting a layer's routed experts from the cache, and computing them as they arrive.
//!
//! [`Experts`] has an implementation for each kind of machine: [`host`] computes on the CPU,
//! [`unified`] on a GPU that shares RAM, and [`discrete`] on one with VRAM of its own.

pub(crate) mod discrete;
mod gpu;
pub(crate) mod host;
pub(crate) mod unified;

use std::time::Instant;

use candle_core::Tensor;
use deltafin_cache::{Delivery, Expert, ExpertCache, ExpertMatrix, ExpertUse, Fetch};
use deltafin_kernels::{Activation, Backend, Losses, Matrix, Mixture, Mlp, Routes, Routing};

use self::gpu::{OnGpu, add_on_gpu};
use super::work::Work;
use crate::arch::graph::{Context, RoutedExperts};
use crate::{Error, Result};

/// An expert that is predicted for this many rows is all but sure to be chosen by one.
const SURE_ROWS: usize = 4;

/// A model's routed experts on one kind of machine.
pub(crate) trait Experts: Send + Sync {
    /// The cache in RAM, through which every expert comes.
    fn cache(&self) -> &ExpertCache;

    /// What computes one layer's experts with `ops`, for `rows` rows of `width` values.
    fn sink<'a>(
        &'a self,
        ops: &'a Backend,
        layer: usize,
        rows: usize,
        width: usize,
    ) -> Box<dyn ExpertSink + 'a>;

    /// Whether predicting a layer's routes for `rows` is worth the time.
    fn wants_prediction(&self, layer: usize, _rows: usize) -> bool {
        self.cache().wants_prediction(layer)
    }

    /// Has these experts read while the drives would be idle, the surest first.
    fn prefetch(&self, layer: usize, experts: Vec<usize>) {
        self.cache().prefetch(layer, &experts);
    }

    /// Starts reading those of `wanted` that are not in memory.
    fn request(&self, layer: usize, wanted: Vec<ExpertUse>) -> Result<Request> {
        Ok(Request { in_vram: Vec::new(), fetch: self.cache().request(layer, &wanted)? })
    }

    /// Opens the cache's slots to a GPU that reads them in place, as far as they are not open yet.
    fn open_slots(&self) {}

    /// Waits until such a GPU has finished with the experts that it was given, and lets them go.
    fn release_all(&self) {}

    /// How many requested experts were found in VRAM.
    fn vram_hits(&self) -> u64 {
        0
    }
}

/// Computes one layer's experts as they arrive.
pub(crate) trait ExpertSink {
    /// Adds these experts to `mixture`. It may keep their slots only if it [makes way](Self::make_way).
    fn add(&mut self, mixture: &mut Mixture<'_>, ready: Vec<Expert>) -> Result<()>;

    /// Is called before `fetch` is asked for more, and frees the slots without which none could come.
    fn make_way(&mut self, _mixture: &mut Mixture<'_>, _fetch: &Fetch) -> Result<()> {
        Ok(())
    }

    fn delivery(&self) -> Delivery {
        Delivery::AsReady
    }

    /// Whether it has room for experts before the routes are known.
    fn can_preload(&self) -> bool {
        false
    }

    /// Fills that room from `fetch` while `routing` is pending. After that the GPU would soon be idle.
    /// The next call of [`add`](Self::add) computes them.
    fn preload(&mut self, _fetch: &mut Fetch, _routing: &Routing) -> Result<()> {
        Ok(())
    }

    /// Adds whatever it has held back.
    fn finish(&mut self, _mixture: &mut Mixture<'_>) -> Result<()> {
        Ok(())
    }
}

/// Experts that have been asked for.
pub(crate) struct Request {
    in_vram: Vec<OnGpu>,
    fetch: Fetch,
}

/// One layer's experts in one pass.
pub(crate) struct LayerExperts<'a> {
    experts: Option<&'a dyn Experts>,
    ops: &'a Backend,
    /// Those of the pass.
    losses: Losses,
    layer: usize,
    /// Whether the CPU has matrices to multiply, which must not keep the drives from starting.
    is_split: bool,
    predicted: Option<Routes>,
    reads: Option<Reads>,
    /// What the layer's router chose, once the layer has run.
    pub(crate) routes: Option<Routes>,
    pub(crate) work: Work,
}

enum Reads {
    /// A GPU has yet to tell the routes.
    Routing(Routing),
    Started(Request, Routes),
}

impl<'a> LayerExperts<'a> {
    pub(crate) fn new(
        experts: Option<&'a dyn Experts>,
        cx: &Context<'a>,
        layer: usize,
        losses: Losses,
    ) -> Self {
        Self {
            experts,
            ops: cx.ops,
            losses,
            layer,
            is_split: cx.weights.is_split(),
            predicted: None,
            reads: None,
            routes: None,
            work: Work::default(),
        }
    }

    /// Starts on the experts that this layer and later ones are predicted to choose. Each is asked
    /// for in its turn.
    pub(crate) fn prefetch(
        &mut self,
        predictions: impl Iterator<Item = Result<(usize, Routing)>>,
    ) -> Result<()> {
        let mut queued = Vec::new();
        for prediction in predictions {
            match prediction? {
                (layer, routing) if routing.is_known() => {
                    self.follow(layer, self.wait_for(routing)?)
                }
                prediction => queued.push(prediction),
            }
        }
        // One wait for a GPU's last prediction serves for them all.
        let mut known = Vec::new();
        while let Some((layer, routing)) = queued.pop() {
            known.push((layer, self.wait_for(routing)?));
        }
        for (layer, routes) in known.into_iter().rev() {
            self.follow(layer, routes);
        }
        Ok(())
    }

    /// No expert is read, or counted as used, for routes that come of lost work.
    fn wait_for(&self, routing: Routing) -> Result<Routes> {
        let routes = routing.wait(self.ops)?;
        Ok(self.ops.check(self.losses).map(|()| routes)?)
    }

    fn follow(&mut self, layer: usize, predicted: Routes) {
        if let Some(experts) = self.experts {
            experts.prefetch(layer, ranked(&predicted));
        }
        if layer == self.layer {
            self.predicted = Some(predicted);
        }
    }

    fn experts(&self) -> Result<&'a dyn Experts> {
        self.experts.ok_or_else(|| Error::Internal("a dense model asked for experts".into()))
    }

    /// Waits for a GPU's routes, and starts their reads. A long pass leaves the GPU in attention for
    /// a good while yet, so the sure experts are requested first, and uploaded as far as there is room.
    fn await_routes(
        &self,
        routing: Routing,
        sink: &mut dyn ExpertSink,
    ) -> Result<(Vec<Request>, Routes)> {
        let (mut requests, mut early) = (Vec::new(), Vec::new());
        if let Some(predicted) = &self.predicted
            && sink.can_preload()
        {
            early = uses(predicted).filter(|wanted| wanted.rows >= SURE_ROWS).collect();
        }
        if !early.is_empty() {
            requests.push(self.experts()?.request(self.layer, early.clone())?);
            sink.preload(&mut requests[0].fetch, &routing)?;
        }
        let routes = self.wait_for(routing)?;
        let is_late = |wanted: &ExpertUse| {
            early.binary_search_by_key(&wanted.expert, |early| early.expert).is_err()
        };
        let late: Vec<_> = uses(&routes).filter(is_late).collect();
        if !late.is_empty() {
            requests.push(self.experts()?.request(self.layer, late)?);
        }
        Ok((requests, routes))
    }
}

impl RoutedExperts for LayerExperts<'_> {
    fn request(&mut self, routing: Routing) -> Result<()> {
        self.reads = Some(if routing.is_known() || self.is_split {
            let routes = self.wait_for(routing)?;
            Reads::Started(self.experts()?.request(self.layer, uses(&routes).collect())?, routes)
        } else {
            Reads::Routing(routing)
        });
        Ok(())
    }

    fn mix(&mut self, x: Tensor, activation: Activation) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let mut sink = self.experts()?.sink(self.ops, self.layer, rows, width);
        let (mut requests, routes) = match self.reads.take() {
            Some(Reads::Started(request, routes)) => (vec![request], routes),
            Some(Reads::Routing(routing)) => self.await_routes(routing, &mut *sink)?,
            None => return Err(Error::Internal("experts were mixed without a request".into())),
        };
        let mut mixture = Mixture::new(self.ops, x, &routes, activation)?;
        let began = Instant::now();
        for request in &mut requests {
            add_on_gpu(&mut mixture, &std::mem::take(&mut request.in_vram))?;
        }
        if sink.can_preload() {
            sink.add(&mut mixture, Vec::new())?;
        }
        self.work.experts += began.elapsed();
        for Request { mut fetch, .. } in requests {
            loop {
                let began = Instant::now();
                sink.make_way(&mut mixture, &fetch)?;
                let asked = Instant::now();
                self.work.experts += asked - began;
                let ready = fetch.next(sink.delivery())?;
                let arrived = Instant::now();
                self.work.expert_wait += arrived - asked;
                if ready.is_empty() {
                    break;
                }
                sink.add(&mut mixture, ready)?;
                self.work.experts += arrived.elapsed();
                self.work.expert_batches += 1;
            }
        }
        sink.finish(&mut mixture)?;
        self.work.expert_rows += rows as u64;
        let mixed = mixture.finish()?;
        self.routes = Some(routes);
        Ok(mixed)
    }
}

fn uses(routes: &Routes) -> impl Iterator<Item = ExpertUse> + use<> {
    let counts = tally(routes, |_| 1);
    counts.into_iter().map(|(expert, rows)| ExpertUse { expert, rows })
}

/// Each chosen expert in ascending id, with the sum of `points` for the ranks that rows gave it.
fn tally(routes: &Routes, points: impl Fn(usize) -> usize) -> Vec<(usize, usize)> {
    let mut sums = vec![0; routes.ids.iter().max().map_or(0, |&last| last as usize + 1)];
    for (entry, &id) in routes.ids.iter().enumerate() {
        sums[id as usize] += points(entry % routes.top_k);
    }
    sums.into_iter().enumerate().filter(|&(_, sum)| sum > 0).collect()
}

/// The experts of predicted `routes`, surest first: by how many rows chose them, and how high.
fn ranked(routes: &Routes) -> Vec<usize> {
    let mut votes = tally(routes, |rank| routes.top_k - rank);
    votes.sort_by_key(|&(_, votes)| std::cmp::Reverse(votes));
    votes.into_iter().map(|(id, _)| id).collect()
}

fn mlp(expert: &Expert, width: usize) -> Result<Mlp<'_>> {
    let matrix = |stored, cols| match stored {
        ExpertMatrix::Mxfp4 { packed, scales } => Matrix::mxfp4(packed, scales, cols),
        ExpertMatrix::Bf16(bytes) => Matrix::bf16(bytes, cols),
    };
    let (gate, up) = (matrix(expert.gate(), width)?, matrix(expert.up(), width)?);
    Ok(Mlp { gate, up, down: matrix(expert.down(), gate.rows())? })
}
