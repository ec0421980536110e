//! What the steps of a run are taken on: a cache's planner in virtual time.

use deltafin_cache::planner::{Command, End, Key, Planner, Take};
use deltafin_cache::{Delivery, Depth, ExpertUse, Usage};
use deltafin_io::{BLOCK, DriveStats, Outcome, Priority, ReadPlan, Simulation};

use super::Rig;
use crate::store::Sketch;
use crate::{Error, ExpertSpec, Result};

/// A layer of K3's released spine is as large as 70 experts.
const MOST_SPINE_READS: f64 = 1024.0;

/// The clock and the counters at one moment.
pub(super) struct Reading {
    pub(super) seconds: f64,
    pub(super) hits: u64,
    pub(super) misses: u64,
    pub(super) drives: Vec<DriveStats>,
}

/// Layers are indices from 0, and one fetch is open at a time.
pub(super) trait Machine {
    type Error;

    fn reading(&self) -> Reading;
    fn request(&mut self, layer: usize, wanted: &[ExpertUse]) -> Result<(), Self::Error>;
    /// Drops the batch before, and waits for the ids of the next.
    fn next(&mut self, order: Delivery) -> Result<Vec<usize>, Self::Error>;
    fn set_depth(&mut self, depth: Depth);
    fn wants_prediction(&self, layer: usize) -> bool;
    fn prefetch(&mut self, layer: usize, experts: &[usize]);
    fn compute(&mut self, seconds: f64);
    fn wait_for_spine(&mut self) {}
    /// While steps are not timed, reads may be skipped.
    fn set_timed(&mut self, _timed: bool) {}
}

pub(super) struct Virtual {
    planner: Planner,
    drives: Simulation<ReadPlan>,
    store: Sketch,
    experts: usize,
    /// The number of keys. Jobs with higher ids are reads of the spine.
    keys: usize,
    prefetch: bool,
    timed: bool,
    claim: u64,
    batch: Vec<Key>,
    /// The streamed spine is read as so many experts would be: this many for each layer.
    spine_per_layer: f64,
    spine_due: f64,
    spine_started: usize,
    spine_in_flight: usize,
    /// The latest reads of the spine, which nothing waits for yet.
    spine_unpromoted: usize,
}

impl Virtual {
    pub(super) fn new(spec: &ExpertSpec, rig: &Rig) -> Result<Self> {
        let store = Sketch::new(spec, &rig.rates, rig.copies)?;
        let slot = spec.expert_bytes().next_multiple_of(BLOCK) as u64;
        let capacity = (rig.cache_bytes / slot).min(spec.count() as u64) as usize;
        let layer_bytes = rig.streamed_spine as f64 / spec.layers().len() as f64;
        let spine_per_layer = layer_bytes / store.plan(0).payload_bytes() as f64;
        if spine_per_layer > MOST_SPINE_READS {
            return Err(Error::Invalid(format!(
                "a projection streams no more spine for a layer than {MOST_SPINE_READS} experts take"
            )));
        }
        Ok(Self {
            planner: Planner::new(
                Usage::new(spec.layers(), spec.experts()),
                capacity,
                rig.read_slots,
            ),
            drives: Simulation::new(&rig.rates),
            spine_per_layer,
            store,
            experts: spec.experts(),
            keys: spec.count(),
            prefetch: rig.prefetch,
            timed: true,
            claim: 0,
            batch: Vec::new(),
            spine_due: 0.0,
            spine_started: 0,
            spine_in_flight: 0,
            spine_unpromoted: 0,
        })
    }

    fn obey(&mut self) {
        while let Some(command) = self.planner.next_command() {
            let (key, outcome) = match command {
                Command::Start(key, _) if !self.timed => (key, Some(Outcome::Read)),
                Command::Start(key, priority) => {
                    (key, self.drives.submit(key as u64, priority, self.store.plan(key)))
                }
                Command::Cancel(key) => (key, self.drives.cancel(key as u64)),
                Command::Promote(key) => {
                    self.drives.promote(key as u64);
                    continue;
                }
                Command::Free(_) => continue,
            };
            if let Some(outcome) = outcome {
                self.ended(key, &outcome);
            }
        }
    }

    fn ended(&mut self, id: usize, outcome: &Outcome) {
        match outcome {
            _ if id >= self.keys => self.spine_in_flight -= 1,
            Outcome::Read => self.planner.ended(id, End::Read),
            Outcome::Cancelled => self.planner.ended(id, End::Cancelled),
            Outcome::Failed(_) => self.planner.ended(id, End::Failed),
        }
    }

    /// Lets time pass until a job ends, which gives `true`, or until `deadline`.
    fn advance(&mut self, deadline: f64) -> bool {
        let Some((id, outcome)) = self.drives.advance(deadline) else { return false };
        self.ended(id as usize, &outcome);
        self.obey();
        true
    }

    fn stream_spine(&mut self) {
        self.spine_due += self.spine_per_layer;
        while (self.spine_started as f64) < self.spine_due {
            let id = (self.keys + self.spine_started) as u64;
            let plan = self.store.plan(self.spine_started % self.keys);
            self.spine_in_flight +=
                usize::from(self.drives.submit(id, Priority::ReadAhead, plan).is_none());
            self.spine_started += 1;
            self.spine_unpromoted += 1;
        }
    }
}

impl Machine for Virtual {
    type Error = Error;

    fn reading(&self) -> Reading {
        let counts = self.planner.counts();
        let (seconds, drives) = (self.drives.now(), self.drives.stats());
        Reading { seconds, hits: counts.hits, misses: counts.misses, drives }
    }

    fn request(&mut self, layer: usize, wanted: &[ExpertUse]) -> Result<()> {
        self.planner.close(self.claim);
        self.claim = self.planner.request(layer, wanted, |key| self.drives.progress(key as u64));
        self.obey();
        if self.timed {
            self.stream_spine();
        }
        Ok(())
    }

    fn next(&mut self, order: Delivery) -> Result<Vec<usize>> {
        self.batch.drain(..).for_each(|key| self.planner.release(key));
        loop {
            self.obey();
            let taken = self.planner.take(self.claim, order);
            self.obey();
            match taken {
                Take::Ready(keys) => {
                    self.batch = keys;
                    return Ok(self.batch.iter().map(|key| key % self.experts).collect());
                }
                Take::Wait if self.planner.wakes() || self.advance(f64::INFINITY) => {}
                Take::Wait | Take::Failed(_) => unreachable!("simulated drives finish every read"),
            }
        }
    }

    fn set_depth(&mut self, depth: Depth) {
        self.planner.set_depth(depth);
        self.obey();
    }

    fn wants_prediction(&self, layer: usize) -> bool {
        self.prefetch && self.planner.wants_prediction(layer)
    }

    fn prefetch(&mut self, layer: usize, experts: &[usize]) {
        self.planner.prefetch(layer, experts);
        self.obey();
    }

    fn compute(&mut self, seconds: f64) {
        let deadline = self.drives.now() + seconds;
        while self.timed && self.advance(deadline) {}
    }

    fn wait_for_spine(&mut self) {
        for started in self.spine_started - self.spine_unpromoted..self.spine_started {
            self.drives.promote((self.keys + started) as u64);
        }
        self.spine_unpromoted = 0;
        while self.spine_in_flight > 0 && self.advance(f64::INFINITY) {}
    }

    fn set_timed(&mut self, timed: bool) {
        self.timed = timed;
    }
}
