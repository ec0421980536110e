//! The steps of a prompt and its answer, as the model takes them.

use std::ops::Range;

use deltafin_cache::{Delivery, Depth};

use super::machine::{Machine, Reading};
use super::{Rig, Routes};
use crate::random::Random;

/// The decoding passes that are timed. Those before them only warm the cache.
const TIMED_PASSES: usize = 32;

/// What a [projection](super::project) found. The decode figures are
/// for the last 32 passes, and are 0 if there are none.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Figures {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The time that the prompt took.
    pub prefill_seconds: f64,
    /// The bytes that were read for it.
    pub prefill_bytes: u64,
    /// Generated tokens a second.
    pub decode_tokens_per_second: f64,
    /// The bytes read for each, wasted prefetches and streamed spine included.
    pub decode_bytes_per_token: f64,
    /// The share of their experts that were cached. Those that prefetch read do not count.
    pub hit_rate: f64,
    /// For each drive, the share of that time during which it was reading.
    pub drive_use: Vec<f64>,
}

pub(super) fn run<M: Machine>(
    machine: &mut M,
    routes: &Routes,
    rig: &Rig,
) -> Result<Figures, M::Error> {
    let mut random = Random(1);
    let start = machine.reading();
    if routes.prompt > 0 {
        pass(machine, routes, rig, &Rows::of(0..routes.prompt), Some(&mut random))?;
    }
    let prefilled = machine.reading();

    // A rejected row takes a position of the routes too, since its token is not computed again.
    let rows = 1 + rig.drafts.length;
    let passes = (routes.positions - routes.prompt) / rows;
    let timed = passes.saturating_sub(TIMED_PASSES)..passes;
    let block =
        |index: usize| Rows::of(routes.prompt + index * rows..routes.prompt + (index + 1) * rows);
    machine.set_timed(false);
    for index in 0..timed.start {
        pass(machine, routes, rig, &block(index), None)?;
    }
    machine.set_timed(true);
    let warm = machine.reading();
    for index in timed.clone() {
        if rig.drafts.seconds > 0.0 {
            machine.compute(rig.drafts.seconds);
        }
        pass(machine, routes, rig, &block(index), Some(&mut random))?;
    }
    let end = machine.reading();

    let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
    let bytes = |reading: &Reading| reading.drives.iter().map(|drive| drive.bytes).sum::<u64>();
    let (seconds, tokens) =
        (end.seconds - warm.seconds, timed.len() as f64 * rig.drafts.tokens_per_pass);
    let (hits, misses) = ((end.hits - warm.hits) as f64, (end.misses - warm.misses) as f64);
    let busy = end.drives.iter().zip(&warm.drives).map(|(end, warm)| end.busy - warm.busy);
    Ok(Figures {
        prompt_tokens: routes.prompt,
        prefill_seconds: prefilled.seconds - start.seconds,
        prefill_bytes: bytes(&prefilled) - bytes(&start),
        decode_tokens_per_second: ratio(tokens, seconds),
        decode_bytes_per_token: ratio((bytes(&end) - bytes(&warm)) as f64, tokens),
        hit_rate: ratio(hits, hits + misses),
        drive_use: busy.map(|busy| ratio(busy.as_secs_f64(), seconds).min(1.0)).collect(),
    })
}

/// The rows of one pass.
pub(super) struct Rows {
    /// Those of the routes.
    pub(super) positions: Range<usize>,
    /// How many each of them stands for.
    pub(super) scale: f64,
    pub(super) chunks: usize,
}

impl Rows {
    fn of(positions: Range<usize>) -> Self {
        Self { positions, scale: 1.0, chunks: 1 }
    }
}

/// One pass over all the layers. Without `predictions` to draw from, it gives none, and is not timed.
pub(super) fn pass<M: Machine>(
    machine: &mut M,
    routes: &Routes,
    rig: &Rig,
    Rows { positions, scale, chunks }: &Rows,
    mut predictions: Option<&mut Random>,
) -> Result<(), M::Error> {
    let (layers, is_timed) = (routes.layers.len(), predictions.is_some());
    let compute = |machine: &mut M, seconds| {
        if is_timed {
            machine.compute(seconds);
        }
    };
    let is_prompt = positions.start < routes.prompt && positions.len() > 1;
    let order = if is_prompt { Delivery::InOrder } else { Delivery::AsReady };
    let rows = positions.len() as f64 * scale;
    let earlier = (rig.context + positions.start) as f64 + rows / 2.0;
    let context = earlier * rig.decode.context.max(rig.prefill.context * rows);
    let spine_upload =
        rig.spine_upload(rig.bus.map_or(0, |bus| bus.spine) as f64 / layers as f64, rows);
    let expert_upload =
        |chose| rig.expert_upload((chunks * routes.spec.expert_bytes()) as f64, chose, rows);

    let depth = Depth::for_rows(positions.len());
    machine.set_depth(depth);
    for layer in 0..layers {
        machine.wait_for_spine();
        // One row's rough prediction of the next layer is left out, since its precision is not known.
        for layer in (layer..layers).take(if depth == Depth::Ring { 1 } else { 2 }) {
            if let Some(random) =
                predictions.as_deref_mut().filter(|_| machine.wants_prediction(layer))
            {
                machine.prefetch(layer, &routes.prefetch(layer, positions.clone(), random));
            }
        }
        let attention = rig.seconds(|compute| compute.attention, rows) + context;
        compute(machine, attention);
        let wanted = routes.wanted(layer, positions.clone());
        machine.request(layer, &wanted)?;
        // The next layer's spine is uploaded meanwhile, and the experts wait behind it.
        compute(machine, rig.seconds(|compute| compute.shared, rows).max(spine_upload - attention));
        let rows_of =
            |id: &usize| wanted[wanted.partition_point(|w| w.expert < *id)].rows as f64 * scale;
        loop {
            let batch = machine.next(order)?;
            if batch.is_empty() {
                break;
            }
            let seconds = |id| {
                rig.seconds(|compute| compute.expert, rows_of(id)).max(expert_upload(rows_of(id)))
            };
            compute(machine, batch.iter().map(seconds).sum());
        }
    }
    Ok(())
}
