//! The state of every expert, and every decision about it.
//!
//! The ledger counts slots and never touches one. Its owner reports what happens, and carries out
//! the [`Command`]s that result, in order. Layers are indices from 0 here.
//!
//! An expert is read into a slot of the *ring*. If it is worth keeping, that slot is then counted
//! as part of the cache and the evicted expert's slot as part of the ring, so nothing is copied.

mod hints;

use std::collections::VecDeque;

use deltafin_io::{Headway, Priority};

use self::hints::Hint;
use super::lookahead::Lookahead;
use super::policy::Policy;
use super::usage::Usage;

/// `layer * experts + expert`.
pub(crate) type Key = usize;

/// An expert that a pass needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    /// Its id within the layer.
    pub expert: usize,
    /// The rows of the pass that are routed to it.
    pub rows: usize,
}

/// The order in which a fetch delivers its experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Whichever are ready.
    Arrival,
    /// That of the request, and at most half the ring at a time, so that reads go on meanwhile.
    Listed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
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
pub(crate) enum End {
    Read,
    Cancelled,
    Failed,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Take {
    /// These are leased until they are released. If there are none, the fetch is complete.
    Ready(Vec<Key>),
    Failed(Key),
    Wait,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) guesses: u64,
    pub(crate) guesses_used: u64,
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
    /// A hint names it.
    held: bool,
    /// Lookahead started its read, and nothing has asked for it yet.
    guessed: bool,
}

impl Entry {
    fn is_ready(self) -> bool {
        matches!(self.state, State::InRing | State::Cached)
    }
}

struct Claim {
    id: u64,
    undelivered: VecDeque<Key>,
    waiting: Option<Order>,
}

pub(crate) struct Ledger {
    experts: usize,
    entries: Vec<Entry>,
    policy: Policy,
    lookahead: Lookahead,
    ring: Vec<Key>,
    ring_slots: usize,
    cached: usize,
    capacity: usize,
    claims: Vec<Claim>,
    next_claim: u64,
    /// Claimed experts that wait for a slot, among others that no longer do.
    unstarted: VecDeque<Key>,
    hints: Vec<Hint>,
    commands: VecDeque<Command>,
    counts: Counts,
}

impl Ledger {
    /// `usage` gives the shape of the model as well as what is known of its routes.
    pub(crate) fn new(usage: Usage, capacity: usize, ring_slots: usize) -> Self {
        let (layers, experts) = (usage.layers().len(), usage.experts());
        Self {
            experts,
            entries: vec![Entry::default(); layers * experts],
            policy: Policy::new(usage),
            lookahead: Lookahead::new(layers),
            ring: Vec::new(),
            ring_slots,
            cached: 0,
            capacity,
            claims: Vec::new(),
            next_claim: 0,
            unstarted: VecDeque::new(),
            hints: Vec::new(),
            commands: VecDeque::new(),
            counts: Counts::default(),
        }
    }

    pub(crate) fn next_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub(crate) fn counts(&self) -> Counts {
        self.counts
    }

    pub(crate) fn usage(&self) -> &Usage {
        self.policy.usage()
    }

    pub(crate) fn cached(&self) -> usize {
        self.cached
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Experts that are in use leave once they are released.
    pub(crate) fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
        self.pump();
    }

    /// Opens a fetch of experts in ascending order. `headway` tells how far a guess has been read.
    pub(crate) fn request(
        &mut self,
        layer: usize,
        wanted: &[Wanted],
        headway: impl Fn(Key) -> Headway,
    ) -> u64 {
        self.policy.record(layer, wanted);
        let keys: VecDeque<_> = wanted.iter().map(|w| layer * self.experts + w.expert).collect();
        let is_hit = |key: &&Key| self.entries[**key].is_ready() && !self.entries[**key].guessed;
        let misses = keys.len() - keys.iter().filter(is_hit).count();
        self.counts.hits += (keys.len() - misses) as u64;
        self.counts.misses += misses as u64;
        self.lookahead.visit(layer, wanted.iter().any(|wanted| wanted.rows > 1), misses);
        self.judge_hint(layer, wanted, headway);

        for &key in &keys {
            let entry = &mut self.entries[key];
            entry.claims += 1;
            self.counts.guesses_used += u64::from(std::mem::take(&mut entry.guessed));
            if entry.state == State::Absent {
                self.unstarted.push_back(key);
            }
            // All hits are protected before any guess can be admitted in the place of one.
            self.policy.set_evictable(key, false);
        }
        keys.iter().for_each(|&key| self.settle(key));
        self.drop_passed_hints(layer);
        self.next_claim += 1;
        self.claims.push(Claim { id: self.next_claim, undelivered: keys, waiting: None });
        self.pump();
        self.next_claim
    }

    /// Delivers what a fetch has ready. After [`Take::Wait`], ask again when [`wakes`](Self::wakes).
    pub(crate) fn take(&mut self, id: u64, order: Order) -> Take {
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
            Order::Arrival => claim.undelivered.retain(|&key| {
                ready.extend(entries[key].is_ready().then_some(key));
                !entries[key].is_ready()
            }),
            Order::Listed => {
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

    /// Whether a fetch that was told to wait has something to take now.
    pub(crate) fn wakes(&self) -> bool {
        self.claims.iter().any(|claim| self.is_due(claim))
    }

    /// The same for one fetch.
    pub(crate) fn can_take(&self, id: u64) -> bool {
        self.claims.iter().any(|claim| claim.id == id && self.is_due(claim))
    }

    fn is_due(&self, claim: &Claim) -> bool {
        let Some(order) = claim.waiting else { return false };
        claim.undelivered.iter().enumerate().any(|(place, &key)| {
            let entry = self.entries[key];
            let in_turn = place == 0 || order == Order::Arrival;
            entry.state == State::Failed || (in_turn && entry.is_ready())
        })
    }

    pub(crate) fn release(&mut self, key: Key) {
        self.entries[key].leases -= 1;
        self.settle(key);
        self.pump();
    }

    /// Ends a fetch, complete or not.
    pub(crate) fn close(&mut self, id: u64) {
        let Some(at) = self.claims.iter().position(|claim| claim.id == id) else { return };
        for key in self.claims.remove(at).undelivered {
            self.entries[key].claims -= 1;
            self.settle(key);
        }
        self.pump();
    }

    pub(crate) fn ended(&mut self, key: Key, end: End) {
        let entry = &mut self.entries[key];
        entry.state = match end {
            End::Read => State::InRing,
            End::Cancelled => State::Absent,
            End::Failed => State::Failed,
        };
        if end != End::Read {
            entry.guessed = false;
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
            State::Loading(Priority::Guess) if claims > 0 => {
                self.command(key, State::Loading(Priority::Demand), Command::Promote(key));
            }
            State::Failed if claims == 0 => self.free(key),
            State::InRing => {
                // A guess may fill an empty place, but must prove right before it takes another's.
                let unproven = held && claims == 0 && leases == 0;
                if self.cached < self.capacity || (!unproven && self.evict_for(key)) {
                    self.ring.retain(|&other| other != key);
                    self.entries[key].state = State::Cached;
                    self.cached += 1;
                } else if !needed && leases == 0 {
                    self.free(key);
                }
            }
            _ => {}
        }
        self.policy.set_evictable(key, self.entries[key].state == State::Cached && !needed);
    }

    fn evict_for(&mut self, key: Key) -> bool {
        let weaker = self.policy.weakest().filter(|(worth, _)| *worth < self.policy.worth(key));
        weaker.map(|(_, victim)| self.evict(victim)).is_some()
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
        self.entries[key].guessed = false;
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
        while self.cached > self.capacity
            && let Some((_, key)) = self.policy.weakest()
        {
            self.evict(key);
        }
        self.break_deadlock();
        while self.ring.len() < self.ring_slots
            && let Some(key) = self.unstarted.pop_front()
        {
            if self.entries[key].state == State::Absent && self.entries[key].claims > 0 {
                self.start(key, Priority::Demand);
            }
        }
        self.start_guesses();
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
