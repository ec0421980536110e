//! The order in which the spine gives way, when a model is opened and whenever memory is needed later.

use std::cmp::Reverse;

use deltafin_storage::Encoding;

use super::MatrixEntry;

/// A step frees at least one part in this many of the spine.
const STEPS: u64 = 256;

/// One way to share a memory with the spine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    /// Where it cuts the [order].
    pub(crate) cut: usize,
    /// The memory that the spine then takes, with its buffers.
    pub(crate) memory: u64,
    /// The bytes that each pass must then bring in.
    pub(crate) absent: u64,
}

/// The matrices that may leave, first to last. However far that goes, every layer has lost about as
/// much, which keeps the drives evenly busy and the buffers small.
pub(super) fn order(entries: &[MatrixEntry], encoding: Encoding) -> Vec<usize> {
    let mut order: Vec<_> = (0..entries.len()).filter(|&index| !entries[index].pinned).collect();
    order.sort_by_key(|&index| Reverse(entries[index].bytes(encoding)));
    let (mut layers, mut lost_by_then) = (empty_layers(entries), vec![0; entries.len()]);
    for &index in &order {
        layers[entries[index].layer] += entries[index].bytes(encoding);
        lost_by_then[index] = layers[entries[index].layer];
    }
    order.sort_by_key(|&index| lost_by_then[index]);
    order
}

/// For each cut of `order`, the most bytes that one layer has before the cut.
pub(super) fn widest_layers(
    entries: &[MatrixEntry],
    order: &[usize],
    bytes: impl Fn(&MatrixEntry) -> u64,
) -> Vec<u64> {
    let (mut layers, mut widest) = (empty_layers(entries), vec![0]);
    for entry in order.iter().map(|&index| &entries[index]) {
        layers[entry.layer] += bytes(entry);
        widest.push(layers[entry.layer].max(widest[widest.len() - 1]));
    }
    widest
}

/// For each cut of `order`, the bytes before it.
pub(super) fn bytes_before(
    entries: &[MatrixEntry],
    order: &[usize],
    bytes: impl Fn(&MatrixEntry) -> u64,
) -> Vec<u64> {
    let mut sums = vec![0];
    for &index in order {
        sums.push(sums[sums.len() - 1] + bytes(&entries[index]));
    }
    sums
}

/// The steps that a plan may start from: the first of `all`, and of the others those that are a step
/// apart, down to the one that takes least. The second may take more than the first, for its buffers.
pub(super) fn thinned(all: &[Step]) -> Vec<Step> {
    let least = (1..all.len()).min_by_key(|&index| all[index].memory).unwrap_or(0);
    let (apart, mut steps) = (all[0].memory / STEPS, vec![all[0]]);
    let mut above = u64::MAX;
    for (index, &step) in all.iter().enumerate().take(least + 1).skip(1) {
        if index == least || step.memory + apart < above {
            steps.push(step);
            above = step.memory;
        }
    }
    steps
}

fn empty_layers(entries: &[MatrixEntry]) -> Vec<u64> {
    vec![0; entries.last().map_or(0, |entry| entry.layer + 1)]
}
