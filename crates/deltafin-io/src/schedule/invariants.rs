//! What holds of the scheduler after every step. The tests check it each time.

use super::job::PartState;
use super::{LEAST_DEPTH, MOST_DEPTH, Scheduler};
use crate::ReadPlan;

impl<T: AsRef<ReadPlan>> Scheduler<T> {
    /// Panics if the counts and the states of the parts disagree.
    pub(crate) fn check_invariants(&self) {
        for drive in &self.drives {
            assert!(drive.sure_reads <= drive.reads && drive.reads <= MOST_DEPTH);
            assert!(drive.large_reads <= drive.reads);
            assert!(drive.reads - drive.sure_reads <= LEAST_DEPTH);
            assert_eq!(drive.reads == 0, drive.bytes_in_flight == 0);
        }
        let jobs: Vec<_> = self.queues.iter().flatten().collect();
        for (index, job) in jobs.iter().enumerate() {
            assert!(jobs[..index].iter().all(|other| other.id != job.id), "a job is queued twice");
            assert!(!job.is_over(), "job {} is over, and still queued", job.id);
            let (mut pending, mut reading) = (0, 0);
            for part in &job.parts {
                match part.state {
                    PartState::Pending => {
                        pending += 1;
                        assert!(job.stopped.is_some() || !part.holders.is_empty());
                        assert!(job.has_unshared || part.holders.sole().is_none());
                    }
                    PartState::Reading { drive, .. } => {
                        reading += 1;
                        assert!(part.holders.contains(drive));
                    }
                    PartState::Done => {}
                }
            }
            assert_eq!((job.pending, job.reading), (pending, reading));
        }
    }
}
