//! Where in a prompt snapshots are worth taking.

use deltafin_model::internal::PAGE;

use crate::prefix::{Position, Reuse};

/// Tools, settings and the system prompt come first, in at most this many messages.
const PREAMBLE_MESSAGES: usize = 4;
/// A long message gets a snapshot this many tokens before its end, where a date or a question changes.
const NEAR_END: usize = 512;
/// Long messages also get one every so many tokens, or at a multiple of that if there would be more
/// than `MOST_ON_GRID`.
const GRID: usize = 2048;
const MOST_ON_GRID: usize = 9;

/// The positions for a prompt whose messages end at `ends`, best first: the last two ends for an edit,
/// the preamble for other conversations, then the insides of long messages, then the other ends. The
/// first `start` tokens are computed already, and the prompt parts from an earlier one at `parting`.
pub(crate) fn by_worth(ends: &[usize], start: usize, parting: usize) -> Vec<Position> {
    let preamble = PREAMBLE_MESSAGES.min(ends.len().saturating_sub(1));
    let end =
        |index: usize| (ends[index], if index < preamble { Reuse::Shared } else { Reuse::Inside });
    let near_end = |index: usize| {
        let begin = index.checked_sub(1).map_or(0, |before| ends[before]);
        let reuse = if index < preamble { Reuse::NearShared } else { Reuse::Inside };
        (ends[index] - begin >= 2 * NEAR_END)
            .then(|| ((ends[index] - NEAR_END) / PAGE * PAGE, reuse))
    };
    let latest_first = || (0..ends.len()).rev();
    let mut all: Vec<_> = latest_first().take(2).map(end).collect();
    all.push((parting, if parting >= start + NEAR_END { Reuse::Shared } else { Reuse::Inside }));
    all.extend((0..preamble).rev().map(end));
    all.extend((0..preamble).rev().chain(latest_first().take(2)).filter_map(near_end));

    let last = ends.last().copied().unwrap_or(0);
    let step = GRID * last.saturating_sub(start).div_ceil(GRID * MOST_ON_GRID).max(1);
    for len in (start / step + 1..=last / step).rev().map(|count| count * step) {
        if all.iter().all(|&(other, _)| other.abs_diff(len) >= NEAR_END) {
            all.push((len, Reuse::Inside));
        }
    }
    all.extend(latest_first().take_while(|&index| ends[index] > start).map(end));

    let mut seen = std::collections::HashSet::new();
    all.retain(|&(len, _)| len > start && seen.insert(len));
    all.into_iter().map(|(len, reuse)| Position { len, reuse }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths(ends: &[usize], start: usize) -> Vec<usize> {
        by_worth(ends, start, 0).iter().map(|at| at.len).collect()
    }

    #[test]
    fn the_ends_of_a_conversation_come_before_its_middle() {
        assert_eq!(lengths(&[1, 2, 3, 4, 5, 6, 7, 8], 0), [8, 7, 4, 3, 2, 1, 6, 5]);
        assert_eq!(lengths(&[1, 2, 3], 1), [3, 2]);
        assert!(lengths(&[], 0).is_empty());
    }

    #[test]
    fn a_long_system_prompt_has_snapshots_all_along_and_one_shortly_before_its_end() {
        assert_eq!(lengths(&[60, 7000, 7020], 0), [7020, 7000, 60, 6464, 4096, 2048]);
        assert_eq!(by_worth(&[60, 7000, 7020], 0, 0)[3].reuse, Reuse::NearShared);
        assert_eq!(lengths(&[100_000], 0).len(), 10);
    }
}
