//! Decides which drives hold which pieces. A new store is a rebalance from nothing.
//!
//! A layer waits for its slowest drive, so every expert's pieces are shared out in proportion to
//! speed, as far as space allows. Copies that exist stay, unless their drive has more than its
//! share.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use crate::store::format::geometry::Geometry;
use crate::store::format::placement::{DriveSet, MAX_DRIVES, Place, Placement};

/// What a drive offers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DriveOffer {
    pub(crate) drive: usize,
    /// The most bytes that it can hold, counting those that it holds already.
    pub(crate) capacity: u64,
    pub(crate) speed: u64,
}

/// What the user asks for.
pub(crate) struct Redundancy<'a> {
    pub(crate) copies: usize,
    /// Bytes for further copies of experts.
    pub(crate) spare: u64,
    /// Experts' entries in the order in which they get further copies.
    pub(crate) ranked: &'a [usize],
    /// Places may be promised beyond the drives' capacity, since not all experts will be kept.
    pub(crate) sparse: bool,
}

/// The new placement, or `None` if the required copies do not fit.
///
/// New places overlap none of `current`, so a move destroys nothing until it is recorded.
pub(crate) fn place(
    geometry: &Geometry,
    rooms: &[DriveOffer],
    current: &Placement,
    redundancy: &Redundancy,
) -> Option<Placement> {
    let mut placer = Placer::new(geometry, rooms, current, redundancy.copies);
    placer.spine()?;
    if redundancy.sparse {
        placer.overbook();
    }
    placer.experts()?;
    let spare = placer.spare(redundancy);
    placer.allocate(&spare)
}

/// Divides `total` between takers of the form (most, weight) in proportion to their weights.
/// What one cannot take goes to the others.
pub(crate) fn share(total: u64, takers: &[(u64, u64)]) -> Vec<u64> {
    let mut order: Vec<usize> = (0..takers.len()).collect();
    // Those that fill up first go first.
    let product = |a: usize, b: usize| u128::from(takers[a].0) * u128::from(takers[b].1);
    order.sort_by(|&a, &b| product(a, b).cmp(&product(b, a)));
    let mut weights: u128 = takers.iter().map(|taker| u128::from(taker.1)).sum();
    let mut left = total;
    let mut shares = vec![0; takers.len()];
    for taker in order {
        let (most, weight) = takers[taker];
        let fair = (u128::from(left) * u128::from(weight)).div_ceil(weights);
        shares[taker] = most.min(fair as u64);
        left -= shares[taker];
        weights -= u128::from(weight);
    }
    shares
}

type PerDrive<T> = [T; MAX_DRIVES];

struct Placer<'a> {
    geometry: &'a Geometry,
    current: &'a Placement,
    copies: usize,
    drives: DriveSet,
    speed: PerDrive<u64>,
    /// Bytes that are not given away yet.
    free: PerDrive<u64>,
    /// For each piece, the drives with its required copies.
    required: Vec<DriveSet>,
}

impl<'a> Placer<'a> {
    fn new(
        geometry: &'a Geometry,
        rooms: &[DriveOffer],
        current: &'a Placement,
        copies: usize,
    ) -> Self {
        let drives: DriveSet = rooms.iter().map(|room| room.drive).collect();
        let (mut speed, mut free) = ([0; MAX_DRIVES], [0; MAX_DRIVES]);
        for room in rooms {
            (speed[room.drive], free[room.drive]) = (room.speed, room.capacity);
        }
        let staying = |piece| {
            let places = current.of(piece).iter().map(|place| place.drive());
            places.filter(|&drive| drives.has(drive)).take(copies).collect()
        };
        let required = (0..geometry.piece_count()).map(staying).collect();
        Self { geometry, current, copies, drives, speed, free, required }
    }

    fn expert_pieces(&self) -> Range<usize> {
        self.geometry.spine_pieces().end..self.geometry.piece_count()
    }

    /// How many required copies of experts' pieces each drive should hold. They add up to less
    /// than is needed if space is short.
    fn quotas(&self) -> PerDrive<u64> {
        let pieces = self.expert_pieces().len() as u64;
        let most = |drive: usize| (self.free[drive] / self.geometry.piece_bytes as u64).min(pieces);
        let takers: Vec<_> = self.drives.iter().map(|d| (most(d), self.speed[d])).collect();
        let mut quotas = [0; MAX_DRIVES];
        for (drive, quota) in self.drives.iter().zip(share(pieces * self.copies as u64, &takers)) {
            quotas[drive] = quota;
        }
        quotas
    }

    fn experts_fit(&self) -> bool {
        self.quotas().iter().sum::<u64>() == (self.expert_pieces().len() * self.copies) as u64
    }

    /// Shares each large tensor out by the drives' speeds, since a spine that is streamed is read as
    /// experts are. The experts come first, though, so it goes where they leave room.
    fn spine(&mut self) -> Option<()> {
        let mut pieces: Vec<usize> = self.geometry.spine_pieces().collect();
        pieces.sort_by_key(|&piece| Reverse(self.geometry.room(piece)));
        // A tensor of several pieces is shared out afresh, and any other stays where it is.
        for entry in self.geometry.spine_entries() {
            let pieces = self.geometry.pieces(entry);
            self.required[pieces.start..pieces.end - 1].fill(DriveSet::default());
        }
        let mut held = [0; MAX_DRIVES];
        for &piece in &pieces {
            let room = self.geometry.room(piece);
            for drive in self.required[piece].iter() {
                if self.free[drive] < room {
                    self.required[piece].remove(drive);
                } else {
                    self.free[drive] -= room;
                }
            }
        }
        let wanted = self.quotas().map(|quota| quota * self.geometry.piece_bytes as u64);
        for piece in pieces {
            let room = self.geometry.room(piece);
            for drive in self.required[piece].iter() {
                held[drive] += room;
            }
            while self.required[piece].len() < self.copies {
                let open = |&d: &usize| !self.required[piece].has(d) && self.free[d] >= room;
                let cost = |d: usize| {
                    let displaced = (wanted[d] + room).saturating_sub(self.free[d]).min(room);
                    // A copy that exists moves only if its drive is clearly ahead of its share.
                    let stays = self.current.of(piece).iter().any(|place| place.drive() == d);
                    let load = (held[d] + room).saturating_sub(if stays { 2 * room } else { 0 });
                    let time = load as f64 / self.speed[d] as f64;
                    // Positive floats are ordered as their bits are.
                    (displaced, if displaced == 0 { time.to_bits() } else { self.speed[d] })
                };
                let drive = self.drives.iter().filter(open).min_by_key(|&d| cost(d))?;
                self.required[piece].add(drive);
                self.free[drive] -= room;
                held[drive] += room;
            }
        }
        Some(())
    }

    /// Pretends that the drives are larger, all by the same factor, until the experts fit.
    fn overbook(&mut self) {
        for _ in 0..64 {
            if self.experts_fit() {
                return;
            }
            self.free = self.free.map(|free| free.saturating_mul(2).max(1));
        }
    }

    fn experts(&mut self) -> Option<()> {
        self.experts_fit().then_some(())?;
        let piece_bytes = self.geometry.piece_bytes as u64;
        let mut flow = Flow::new(self.drives, self.quotas(), self.free.map(|f| f / piece_bytes));
        self.required[self.geometry.spine_pieces().end..]
            .iter()
            .for_each(|set| set.iter().for_each(|drive| flow.held[drive] += 1));
        let rates = flow.rates(self.geometry.spec.count());
        for entry in self.geometry.expert_entries() {
            self.drives.iter().for_each(|drive| flow.credit[drive] += rates[drive]);
            let sets = &mut self.required[self.geometry.pieces(entry)];
            for copy in 0..self.copies {
                sets.iter_mut().filter(|set| set.len() == copy).for_each(|set| flow.give(set));
            }
            flow.shed(sets);
        }
        // Rounding, and pieces that a drive in need holds already, leave a little undone.
        let pieces = self.expert_pieces();
        flow.settle(&mut self.required[pieces])?;
        self.drives.iter().for_each(|drive| self.free[drive] -= flow.held[drive] * piece_bytes);
        Some(())
    }

    /// Further copies for each piece. Every expert gets its second before any gets its third.
    fn spare(&mut self, redundancy: &Redundancy) -> Vec<DriveSet> {
        let piece_bytes = self.geometry.piece_bytes as u64;
        let mut spare = vec![DriveSet::default(); self.required.len()];
        let mut given = [0u64; MAX_DRIVES];
        let mut left = redundancy.spare / piece_bytes;
        let rounds = (self.copies..self.drives.len()).flat_map(|_| redundancy.ranked);
        for piece in rounds.flat_map(|&entry| self.geometry.pieces(entry)) {
            if left == 0 {
                break;
            }
            let open = |&d: &usize| {
                !self.required[piece].has(d) && !spare[piece].has(d) && self.free[d] >= piece_bytes
            };
            let cost = |&d: &usize| {
                let moves = self.current.of(piece).iter().all(|place| place.drive() != d);
                (moves, ((given[d] + 1) as f64 / self.speed[d] as f64).to_bits())
            };
            if let Some(drive) = self.drives.iter().filter(open).min_by_key(cost) {
                spare[piece].add(drive);
                self.free[drive] -= piece_bytes;
                given[drive] += 1;
                left -= 1;
            }
        }
        spare
    }

    /// Gives each new copy the first gap that it fits. An expert's neighbouring pieces on one
    /// drive so become neighbours in its file, and are read in one request.
    fn allocate(&self, spare: &[DriveSet]) -> Option<Placement> {
        let useful = |gap: &Range<u64>| gap.end - gap.start >= self.geometry.piece_bytes as u64;
        let mut gaps = vec![VecDeque::new(); MAX_DRIVES];
        for drive in self.drives.iter() {
            gaps[drive].extend(self.current.gaps(self.geometry, drive).into_iter().filter(useful));
        }
        let mut placement = Placement::default();
        let mut places = Vec::new();
        for (piece, (required, spare)) in self.required.iter().zip(spare).enumerate() {
            places.clear();
            for drive in required.iter().chain(spare.iter()) {
                if let Some(kept) = self.current.of(piece).iter().find(|p| p.drive() == drive) {
                    places.push(*kept);
                    continue;
                }
                let (gaps, room) = (&mut gaps[drive], self.geometry.room(piece));
                let first = gaps.iter().position(|gap| gap.end - gap.start >= room)?;
                places.push(Place::new(drive, gaps[first].start)?);
                gaps[first].start += room;
                if !useful(&gaps[first]) {
                    gaps.remove(first);
                }
            }
            placement.push(&places);
        }
        Some(placement)
    }
}

/// Brings each drive from what it holds to its quota, evenly over the experts. All in pieces.
struct Flow {
    drives: DriveSet,
    quota: PerDrive<u64>,
    capacity: PerDrive<u64>,
    held: PerDrive<u64>,
    /// What a drive should have gained by now and has not. Negative for one that must lose.
    credit: PerDrive<f64>,
    /// The drive that gained the previous piece.
    last: usize,
}

impl Flow {
    fn new(drives: DriveSet, quota: PerDrive<u64>, capacity: PerDrive<u64>) -> Self {
        Self { drives, quota, capacity, held: [0; MAX_DRIVES], credit: [0.0; MAX_DRIVES], last: 0 }
    }

    /// What each drive gains or loses with each expert.
    fn rates(&self, experts: usize) -> PerDrive<f64> {
        std::array::from_fn(|d| (self.quota[d] as f64 - self.held[d] as f64) / experts as f64)
    }

    /// The drive that most needs a piece which `set` holds. The one that took the previous piece
    /// goes on while it has credit, so that pieces lie in runs.
    fn taker(&self, set: DriveSet) -> Option<usize> {
        let open = |&d: &usize| !set.has(d) && self.held[d] < self.quota[d];
        if open(&self.last) && self.credit[self.last] >= 0.5 {
            return Some(self.last);
        }
        self.drives.iter().filter(open).max_by(|&a, &b| self.credit[a].total_cmp(&self.credit[b]))
    }

    fn add(&mut self, set: &mut DriveSet, drive: usize) {
        set.add(drive);
        self.held[drive] += 1;
        self.credit[drive] -= 1.0;
        self.last = drive;
    }

    fn remove(&mut self, set: &mut DriveSet, drive: usize) {
        set.remove(drive);
        self.held[drive] -= 1;
        self.credit[drive] += 1.0;
    }

    /// Adds a copy. If no drive below its quota can take it, [`settle`](Self::settle) sees to the
    /// one that does.
    fn give(&mut self, set: &mut DriveSet) {
        let roomiest = || {
            let open = self.drives.iter().filter(|&d| !set.has(d));
            open.max_by_key(|&d| i128::from(self.capacity[d]) - i128::from(self.held[d]))
        };
        if let Some(drive) = self.taker(*set).or_else(roomiest) {
            self.add(set, drive);
        }
    }

    /// Moves as many of one expert's pieces as are due from the drives that hold too many.
    fn shed(&mut self, sets: &mut [DriveSet]) {
        for drive in self.drives.iter() {
            for set in sets.iter_mut().rev().filter(|set| set.has(drive)) {
                if self.credit[drive] > -0.5 || self.held[drive] <= self.quota[drive] {
                    break;
                }
                if let Some(taker) = self.taker(*set) {
                    self.add(set, taker);
                    self.remove(set, drive);
                }
            }
        }
    }

    /// Meets every quota exactly. That is always possible: a drive above its quota can pass a
    /// piece to one below, if need be by way of a third.
    fn settle(&mut self, sets: &mut [DriveSet]) -> Option<()> {
        for _ in 0..2 * MAX_DRIVES {
            let over = |flow: &Self, d: usize| flow.held[d] > flow.quota[d];
            for set in sets.iter_mut() {
                for drive in set.iter() {
                    if over(self, drive)
                        && let Some(taker) = self.taker(*set)
                    {
                        self.add(set, taker);
                        self.remove(set, drive);
                    }
                }
            }
            let Some(from) = self.drives.iter().find(|&d| over(self, d)) else { return Some(()) };
            // Whoever is in need holds all of this drive's pieces. Some piece is not on it, since
            // no quota exceeds their number, so trade: another drive passes that one on, and gets
            // one of this drive's in the next round.
            let needy = self.drives.iter().find(|&d| self.held[d] < self.quota[d])?;
            let mut due = self.held[from] - self.quota[from];
            let common = sets.iter().filter(|set| set.has(from));
            let common =
                common.fold(self.drives, |all, set| all.iter().filter(|&d| set.has(d)).collect());
            for set in sets.iter_mut().filter(|set| !set.has(needy)) {
                if due > 0
                    && self.held[needy] < self.quota[needy]
                    && let Some(third) = set.iter().find(|&d| !common.has(d))
                {
                    self.add(set, needy);
                    self.remove(set, third);
                    due -= 1;
                }
            }
        }
        self.drives.iter().all(|d| self.held[d] <= self.capacity[d]).then_some(())
    }
}
