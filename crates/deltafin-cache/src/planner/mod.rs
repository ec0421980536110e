//! The state of every expert, and every decision about it.
//!
//! The planner counts slots and never touches one. Its owner reports what happens, and carries out
//! the [`Command`]s that result, in order. Layers are indices from 0 here.
//!
//! An expert is read into a slot of the *ring*. If it is worth keeping, that slot is then counted
//! as part of the cache and the evicted expert's slot as part of the ring, so nothing is copied.

mod accuracy;
#[cfg(test)]
mod invariants;
mod prefetch;

use std::collections::VecDeque;

use deltafin_io::{JobProgress, Priority};

use self::accuracy::Accuracy;
use self::prefetch::Prediction;
use crate::policy::Policy;
pub use crate::request::Key;
use crate::{Delivery, Depth, ExpertUse, Undelivered, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Read the expert into a free slot, and report its [`End`].
    Start(Key, Priority),
    Promote(Key),
    /// Stop reading the expert, and report its [`End`] all the same.
    Cancel(Key),
    /// Drop the expert's bytes, or its error.
    Free(Key),
}

/// How a read ended. Unless it was [`Read`](End::Read), its slot is free again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Read,
    Cancelled,
    Failed,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Take {
    /// These are leased until they are released. If there are none, the fetch is complete.
    Ready(Vec<Key>),
    Failed(Key),
    Wait,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
    pub prefetches: u64,
    pub prefetches_used: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Absent,
    Loading(Priority),
    Cancelling,
    Failed,
    InRing,
    Cached,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    state: State,
    /// The fetches that have yet to deliver it.
    claims: u32,
    /// The deliveries that are being computed on.
    leases: u32,
    /// A prediction names it.
    held: bool,
    /// A prefetch started its read, and nothing has asked for it yet.
    prefetched: bool,
}

impl Entry {
    fn is_ready(self) -> bool {
        matches!(self.state, State::InRing | State::Cached)
    }
}

struct Claim {
    id: u64,
    undelivered: VecDeque<Key>,
    waiting: Option<Delivery>,
}

pub struct Planner {
    experts: usize,
    entries: Vec<Entry>,
    policy: Policy,
    accuracy: Accuracy,
    ring: Vec<Key>,
    ring_slots: usize,
    cached: usize,
    capacity: usize,
    depth: Depth,
    claims: Vec<Claim>,
    next_claim: u64,
    /// Claimed experts that wait for a slot, among others that no longer do.
    unstarted: VecDeque<Key>,
    predictions: Vec<Prediction>,
    commands: VecDeque<Command>,
    counts: Counts,
}

impl Planner {
    /// `usage` gives the shape of the model as well as what is known of its routes.
    pub fn new(usage: Usage, capacity: usize, ring_slots: usize) -> Self {
        let (layers, experts) = (usage.layers().len(), usage.experts());
        Self {
            experts,
            entries: vec![Entry::default(); layers * experts],
            policy: Policy::new(usage),
            accuracy: Accuracy::new(layers),
            ring: Vec::new(),
            ring_slots,
            cached: 0,
            capacity,
            depth: Depth::Ring,
            claims: Vec::new(),
            next_claim: 0,
            unstarted: VecDeque::new(),
            predictions: Vec::new(),
            commands: VecDeque::new(),
            counts: Counts::default(),
        }
    }

    pub fn next_command(&mut self) -> Option<Command> {
        // Every step ends with the owner asking for its commands.
        #[cfg(test)]
        self.check_invariants();
        self.commands.pop_front()
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn usage(&self) -> &Usage {
        self.policy.usage()
    }

    pub fn cached(&self) -> usize {
        self.cached
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Experts that are in use leave once they are released.
    pub fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
        self.pump();
    }

    pub fn set_depth(&mut self, depth: Depth) {
        let before = std::mem::replace(&mut self.depth, depth);
        if before == depth {
            return;
        }
        for kept in [before, depth] {
            if let Depth::Keeping(layer) = kept {
                for key in layer * self.experts..(layer + 1) * self.experts {
                    self.settle(key);
                }
            }
        }
        self.pump();
    }

    /// Opens a fetch of experts in ascending order. `progress` tells how far a prefetch has been read.
    pub fn request(
        &mut self,
        layer: usize,
        wanted: &[ExpertUse],
        progress: impl Fn(Key) -> JobProgress,
    ) -> u64 {
        self.policy.record(layer, wanted);
        let keys: VecDeque<_> = wanted.iter().map(|w| layer * self.experts + w.expert).collect();
        let is_hit = |key: &&Key| self.entries[**key].is_ready() && !self.entries[**key].prefetched;
        let misses = keys.len() - keys.iter().filter(is_hit).count();
        self.counts.hits += (keys.len() - misses) as u64;
        self.counts.misses += misses as u64;
        self.accuracy.visit(layer, wanted.iter().any(|wanted| wanted.rows > 1), misses);
        self.judge_prediction(layer, wanted, progress);

        for &key in &keys {
            let entry = &mut self.entries[key];
            entry.claims += 1;
            self.counts.prefetches_used += u64::from(std::mem::take(&mut entry.prefetched));
            if entry.state == State::Absent {
                self.unstarted.push_back(key);
            }
            // All hits are protected before any prefetch can be admitted in the place of one.
            self.policy.set_evictable(key, false);
        }
        for &key in &keys {
            self.settle(key);
        }
        self.drop_passed_predictions(layer);
        self.next_claim += 1;
        self.claims.push(Claim { id: self.next_claim, undelivered: keys, waiting: None });
        self.pump();
        self.next_claim
    }

    /// Delivers what a fetch has ready. After [`Take::Wait`], ask again when [`wakes`](Self::wakes).
    pub fn take(&mut self, id: u64, order: Delivery) -> Take {
        let Some(claim) = self.claims.iter_mut().find(|claim| claim.id == id) else {
            return Take::Ready(Vec::new());
        };
        claim.waiting = None;
        let entries = &self.entries;
        if let Some(&key) = claim.undelivered.iter().find(|&&k| entries[k].state == State::Failed) {
            return Take::Failed(key);
        }
        let mut ready = Vec::new();
        match order {
            Delivery::AsReady => claim.undelivered.retain(|&key| {
                if entries[key].is_ready() {
                    ready.push(key);
                }
                !entries[key].is_ready()
            }),
            Delivery::InOrder => {
                let next = || claim.undelivered.pop_front_if(|key| entries[*key].is_ready());
                ready.extend(std::iter::from_fn(next).take((self.ring_slots / 2).max(1)));
            }
        }
        if ready.is_empty() && !claim.undelivered.is_empty() {
            claim.waiting = Some(order);
            self.pump();
            return Take::Wait;
        }
        for &key in &ready {
            self.entries[key].claims -= 1;
            self.entries[key].leases += 1;
            self.settle(key);
        }
        self.pump();
        Take::Ready(ready)
    }

    pub fn undelivered(&self, id: u64) -> Undelivered {
        let mut left = Undelivered::default();
        let claims = self.claims.iter().filter(|claim| claim.id == id);
        for &key in claims.flat_map(|claim| &claim.undelivered) {
            left.count += 1;
            match self.entries[key].state {
                State::Absent | State::Cancelling => left.unstarted += 1,
                State::Failed | State::InRing | State::Cached => left.ready += 1,
                State::Loading(_) => {}
            }
        }
        left
    }

    /// Whether a fetch that was told to wait has something to take now.
    pub fn wakes(&self) -> bool {
        self.claims.iter().any(|claim| self.is_due(claim))
    }

    /// The same for one fetch.
    pub fn can_take(&self, id: u64) -> bool {
        self.claims.iter().any(|claim| claim.id == id && self.is_due(claim))
    }

    fn is_due(&self, claim: &Claim) -> bool {
        let Some(order) = claim.waiting else { return false };
        claim.undelivered.iter().enumerate().any(|(place, &key)| {
            let entry = self.entries[key];
            let in_turn = place == 0 || order == Delivery::AsReady;
            entry.state == State::Failed || (in_turn && entry.is_ready())
        })
    }

    pub fn release(&mut self, key: Key) {
        self.entries[key].leases -= 1;
        self.settle(key);
        self.pump();
    }

    /// Ends a fetch, complete or not.
    pub fn close(&mut self, id: u64) {
        let Some(at) = self.claims.iter().position(|claim| claim.id == id) else { return };
        for key in self.claims.remove(at).undelivered {
            self.entries[key].claims -= 1;
            self.settle(key);
        }
        self.pump();
    }

    pub fn ended(&mut self, key: Key, end: End) {
        let entry = &mut self.entries[key];
        entry.state = match end {
            End::Read => State::InRing,
            End::Cancelled => State::Absent,
            End::Failed => State::Failed,
        };
        if end != End::Read {
            entry.prefetched = false;
            self.ring.retain(|&other| other != key);
        }
        if end == End::Cancelled && entry.claims > 0 {
            self.unstarted.push_front(key);
        }
        self.settle(key);
        self.pump();
    }

    /// Brings an expert's state into line with who needs it.
    fn settle(&mut self, key: Key) {
        let Entry { state, claims, leases, held, .. } = self.entries[key];
        let needed = claims > 0 || held;
        match state {
            State::Loading(_) if !needed => {
                self.command(key, State::Cancelling, Command::Cancel(key))
            }
            State::Loading(Priority::Prefetch) if claims > 0 => {
                self.command(key, State::Loading(Priority::Demand), Command::Promote(key));
            }
            State::Failed if claims == 0 => self.free(key),
            State::InRing => {
                // A prefetch may fill an empty place, but must prove right before it takes another's.
                let unproven = held && claims == 0 && leases == 0;
                let waits = self.depth != Depth::Ring && (needed || self.is_kept(key));
                if self.cached < self.capacity
                    || waits && self.evict_below(f32::INFINITY)
                    || !unproven && self.evict_below(self.policy.worth(key))
                {
                    self.ring.retain(|&other| other != key);
                    self.entries[key].state = State::Cached;
                    self.cached += 1;
                } else if !needed && leases == 0 {
                    self.free(key);
                }
            }
            _ => {}
        }
        let may_go = !needed && !self.is_kept(key);
        self.policy.set_evictable(key, self.entries[key].state == State::Cached && may_go);
    }

    fn is_kept(&self, key: Key) -> bool {
        self.depth == Depth::Keeping(key / self.experts)
    }

    /// Evicts the weakest expert if it is worth less than this, and says whether it did.
    fn evict_below(&mut self, worth: f32) -> bool {
        match self.policy.weakest() {
            Some((least, victim)) if least < worth => {
                self.evict(victim);
                true
            }
            _ => false,
        }
    }

    fn evict(&mut self, key: Key) {
        self.policy.set_evictable(key, false);
        self.cached -= 1;
        if self.entries[key].leases == 0 {
            self.free(key);
        } else {
            self.entries[key].state = State::InRing;
            self.ring.push(key);
        }
    }

    fn free(&mut self, key: Key) {
        self.ring.retain(|&other| other != key);
        self.entries[key].prefetched = false;
        self.command(key, State::Absent, Command::Free(key));
    }

    fn start(&mut self, key: Key, priority: Priority) {
        self.ring.push(key);
        self.command(key, State::Loading(priority), Command::Start(key, priority));
    }

    fn command(&mut self, key: Key, state: State, command: Command) {
        self.entries[key].state = state;
        self.commands.push_back(command);
    }

    /// Starts every read that has a slot.
    fn pump(&mut self) {
        if !self.shrink() {
            // Memory that is asked back comes before saving a read.
            self.drop_predictions(|_| true);
            if !self.shrink() && matches!(self.depth, Depth::Keeping(_)) {
                return self.set_depth(Depth::Cache);
            }
        }
        if self.depth != Depth::Ring {
            self.make_way_in_the_ring();
        }
        self.break_deadlock();
        while self.ring.len() < self.ring_slots
            && let Some(key) = self.unstarted.pop_front()
        {
            if self.entries[key].state == State::Absent && self.entries[key].claims > 0 {
                self.start(key, Priority::Demand);
            }
        }
        self.start_prefetches();
    }

    /// Evicts what is beyond the capacity, and says whether it could.
    fn shrink(&mut self) -> bool {
        while self.cached > self.capacity && self.evict_below(f32::INFINITY) {}
        self.cached <= self.capacity
    }

    /// Moves the experts that wait in the ring to places in the cache that have come free.
    fn make_way_in_the_ring(&mut self) {
        for key in self.ring.clone() {
            let entry = self.entries[key];
            if entry.state == State::InRing && entry.leases == 0 {
                self.settle(key);
                if self.entries[key].state == State::InRing {
                    return;
                }
            }
        }
    }

    /// Fetches share the ring, so it can fill with experts that only an idle fetch could take, or a
    /// waiting one only later. One is then given up, to be read again. A lone fetch never needs this.
    fn break_deadlock(&mut self) {
        let idle =
            |&key: &Key| self.entries[key].state == State::InRing && self.entries[key].leases == 0;
        if self.ring.len() < self.ring_slots || !self.ring.iter().all(idle) || self.wakes() {
            return;
        }
        let Some(stuck) = self.claims.iter().find(|claim| claim.waiting.is_some()) else { return };
        for &key in stuck.undelivered.iter().rev() {
            self.unstarted.push_front(key);
        }
        while self.ring.len() >= self.ring_slots
            && let Some(&key) = self.ring.iter().max_by_key(|&&key| self.entries[key].claims == 0)
        {
            self.free(key);
            self.unstarted.push_back(key);
        }
    }
}
