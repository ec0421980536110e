//! What holds of the scheduler after every step. The tests check it each time.

use super::Scheduler;
use super::admission::MOST_ACTIVE;
use super::live::MOST_LIVE;
use super::parking::MOST_PARKED;

impl Scheduler {
    /// Panics if a job is in a list that its state does not fit.
    pub(super) fn check_invariants(&self) {
        let mut ages: Vec<_> = self.active().chain(&self.waiting).map(|job| job.age).collect();
        ages.sort_unstable();
        assert!(ages.is_sorted_by(|a, b| a < b), "a job is in two places");
        assert!(self.active().count() <= MOST_ACTIVE && self.parked.len() <= MOST_PARKED);
        for job in &self.waiting {
            assert!(job.state.sequence().is_none(), "a job holds memory in the queue");
        }
        assert!(self.live.len() <= MOST_LIVE && self.live.iter().all(|live| live.len() > 0));
        for job in self.computing() {
            assert!(job.state.stop().is_none(), "a job goes on after its end");
            assert!(!job.state.has_token_ready(), "a token has not been sent");
            assert!(job.state.waiting() > 0, "a job has nothing to compute");
        }
        for running in self.quick.iter().chain(&self.prompts) {
            assert!(!running.jobs.is_empty() && !running.pass.is_done());
            assert!(running.pass.has_begun(), "a pass has not claimed its memory");
            for job in &running.jobs {
                assert!(job.state.sequence().is_none(), "a pass lacks its job's sequence");
                assert!(running.jobs.len() == 1 || !job.state.is_retrying(), "a retry has company");
            }
        }
        for parked in &self.parked {
            assert!(parked.finished.state.is_prefilling(), "only a prefill is parked");
        }
    }
}
