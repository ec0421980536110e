//! What holds of the planner after every step. The tests check it each time.

use super::{Planner, State};

impl Planner {
    /// Panics if the counts, the lists and the experts' states disagree.
    pub(super) fn check_invariants(&self) {
        let mut claims = vec![0; self.entries.len()];
        for &key in self.claims.iter().flat_map(|claim| &claim.undelivered) {
            claims[key] += 1;
        }
        let (mut cached, mut in_ring) = (0, 0);
        for (key, entry) in self.entries.iter().enumerate() {
            let has_ring_slot =
                matches!(entry.state, State::Loading(_) | State::Cancelling | State::InRing);
            cached += usize::from(entry.state == State::Cached);
            in_ring += usize::from(has_ring_slot);
            assert_eq!(self.ring.contains(&key), has_ring_slot, "expert {key}");
            assert_eq!(entry.claims, claims[key], "expert {key}");
            assert!(entry.leases == 0 || entry.is_ready(), "expert {key} is in use without bytes");
            assert!(entry.claims > 0 || entry.state != State::Failed, "expert {key}");
            let is_needed = entry.claims > 0 || entry.held || self.is_kept(key);
            let is_evictable = entry.state == State::Cached && !is_needed;
            assert_eq!(self.policy.is_evictable(key), is_evictable, "expert {key}");
            if entry.state == State::Absent && entry.claims > 0 {
                assert!(self.unstarted.contains(&key), "expert {key} would never be read");
            }
        }
        assert_eq!((self.cached, self.ring.len()), (cached, in_ring));
    }
}
