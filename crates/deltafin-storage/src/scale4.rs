//! An expert as a store keeps it.
//!
//! A K3 expert is its three matrices' packed weights, then their three planes of scales. A plane
//! whose bytes span at most 16 values is kept in *scale4* form: four bits a scale, counted from
//! the smallest, the even index in the low half. Other experts are kept as released.

use std::ops::Range;

use crate::ExpertSpec;
use crate::spec::ExpertKind;

/// For each plane, its smallest scale, or [`RAW`].
pub(crate) type Bases = [u8; 3];
/// In place of a base: the plane is kept as released. No scale has this value.
pub(crate) const RAW: u8 = u8::MAX;

/// The length of an expert that is stored with these bases.
pub(super) fn stored_len(spec: &ExpertSpec, bases: Bases) -> usize {
    let halved = bases.iter().filter(|&&base| base != RAW).count();
    spec.expert_bytes() - halved * (spec.scale_bytes() / 2)
}

/// Where each released part lies once the expert has been [expanded](expand).
pub(super) fn parts(spec: &ExpertSpec) -> Vec<Range<usize>> {
    let (weights, scales) = (spec.weight_bytes(), spec.scale_bytes());
    match spec.kind {
        ExpertKind::Granite => vec![0..2 * weights, 2 * weights..3 * weights],
        ExpertKind::K3 => (0..3)
            .flat_map(|i| [(i * weights, weights), (3 * weights + i * scales, scales)])
            .map(|(start, len)| start..start + len)
            .collect(),
    }
}

/// Writes the stored form of an expert to the start of `out`. `None` if a scale is 255.
///
/// `runs` are the released bytes, cut anywhere.
pub(crate) fn encode(spec: &ExpertSpec, runs: &[&[u8]], out: &mut [u8]) -> Option<Bases> {
    let mut runs = runs.iter().copied();
    let mut run: &[u8] = &[];
    for mut part in parts(spec) {
        while !part.is_empty() {
            if run.is_empty() {
                run = runs.next().expect("the caller checked the length");
            }
            let (now, later) = run.split_at(run.len().min(part.len()));
            out[part.start..][..now.len()].copy_from_slice(now);
            part.start += now.len();
            run = later;
        }
    }
    let mut bases = [RAW; 3];
    if spec.kind != ExpertKind::K3 {
        return Some(bases);
    }
    let len = spec.scale_bytes();
    let planes = &mut out[3 * spec.weight_bytes()..];
    let mut end = 0;
    for (index, base) in bases.iter_mut().enumerate() {
        let plane = planes[index * len..][..len].to_vec();
        let (low, high) = plane.iter().fold((u8::MAX, 0), |(l, h), &s| (l.min(s), h.max(s)));
        if high == RAW {
            return None;
        } else if high - low < 16 {
            *base = low;
            for (out, [even, odd]) in planes[end..].iter_mut().zip(plane.as_chunks().0) {
                *out = even.wrapping_sub(low) | odd.wrapping_sub(low) << 4;
            }
            end += len / 2;
        } else {
            planes[end..][..len].copy_from_slice(&plane);
            end += len;
        }
    }
    Some(bases)
}

/// Turns the stored form at the start of `slot` into the one that [`parts`] describes.
pub(crate) fn expand(spec: &ExpertSpec, bases: Bases, slot: &mut [u8]) {
    /// Scale4 bytes that are lifted out at a time, so that their place may be overwritten.
    const STEP: usize = 4096;
    let len = spec.scale_bytes();
    let mut end = stored_len(spec, bases);
    // Nothing moves towards the start, so going backwards overwrites nothing unread.
    for (index, base) in bases.into_iter().enumerate().rev() {
        let to = 3 * spec.weight_bytes() + index * len;
        if base == RAW {
            end -= len;
            slot.copy_within(end..end + len, to);
            continue;
        }
        end -= len / 2;
        let mut lifted = [0; STEP];
        for start in (0..len / 2).step_by(STEP).rev() {
            let lifted = &mut lifted[..STEP.min(len / 2 - start)];
            lifted.copy_from_slice(&slot[end + start..][..lifted.len()]);
            for (out, pair) in slot[to + 2 * start..].as_chunks_mut().0.iter_mut().zip(lifted) {
                *out = [base.wrapping_add(*pair & 15), base.wrapping_add(*pair >> 4)];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 64, ..Config::default() })]

        #[test]
        fn an_expert_comes_back_whole_and_only_narrow_planes_are_halved(
            planes in [(0..238u8, 15..=17usize), (0..238u8, 1..=17usize), (0..238u8, 15..=17usize)],
            groups in 1..20usize,
            cut in 0..1000usize,
        ) {
            let spec = ExpertSpec::k3(0..1, 1, 32 * groups, 544);
            let mut released = Vec::new();
            for (low, span) in planes {
                released.extend((0..spec.weight_bytes()).map(|i| (i / 3) as u8 ^ low));
                released.extend((0..spec.scale_bytes()).map(|i| low + ((i + i / 61) % span) as u8));
            }
            let mut slot = vec![0; released.len()];
            let bases = encode(&spec, &[&released[..cut], &released[cut..]], &mut slot).unwrap();
            prop_assert_eq!(bases, planes.map(|(low, span)| if span <= 16 { low } else { RAW }));

            slot[stored_len(&spec, bases)..].fill(0xee);
            expand(&spec, bases, &mut slot);
            let parts: Vec<_> = parts(&spec).into_iter().map(|part| &slot[part]).collect();
            prop_assert!(parts.concat() == released);
        }
    }
}
