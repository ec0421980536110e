use deltafin_cache::Usage;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::store::format::geometry::Geometry;
use crate::store::format::placement::{DriveSet, Placement};
use crate::store::write::place::{DriveOffer, Redundancy, place};
use crate::{Contents, ExpertSpec, Inventory};

/// Experts of four pieces, and no spine.
fn geometry(experts: usize) -> Geometry {
    let spec = ExpertSpec::k3(0..1, experts, 128, 256);
    let contents =
        Contents { spec, shards: Vec::new(), spine: BTreeMap::new(), starts: Vec::new() };
    Geometry::new(&contents, ALIGN, Some(4 * ALIGN)).unwrap()
}

fn rooms(drives: &[(u64, u64)]) -> Vec<DriveOffer> {
    let room =
        |(drive, &(pieces, speed))| DriveOffer { drive, capacity: pieces * ALIGN as u64, speed };
    drives.iter().enumerate().map(room).collect()
}

fn redundancy(copies: usize) -> Redundancy<'static> {
    Redundancy { copies, spare: 0, ranked: &[], sparse: false }
}

fn held(placement: &Placement, pieces: std::ops::Range<usize>, drive: usize) -> u64 {
    pieces.filter(|&piece| placement.of(piece).iter().any(|p| p.drive() == drive)).count() as u64
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Config::default() })]

    #[test]
    fn whatever_fits_is_placed_within_capacity_without_overlap_and_then_stays(
        experts in 1..20usize,
        rounds in prop::collection::vec(
            (prop::collection::vec((0..90u64, 1..10u64), 1..6), 1..4usize),
            1..4,
        ),
    ) {
        let geometry = geometry(experts);
        let pieces = geometry.piece_count();
        let mut current = Placement::default();
        for (drives, copies) in rounds {
            let offered: u64 = drives.iter().map(|drive| drive.0.min(pieces as u64)).sum();
            let placed = place(&geometry, &rooms(&drives), &current, &redundancy(copies));
            prop_assert_eq!(placed.is_some(), offered >= (pieces * copies) as u64);
            let Some(placed) = placed else { continue };
            let mut owners = BTreeMap::new();
            for piece in 0..pieces {
                let on: DriveSet = placed.of(piece).iter().map(|place| place.drive()).collect();
                prop_assert!(on.len() == copies && on.iter().all(|drive| drive < drives.len()));
                for place in placed.of(piece).iter().chain(current.of(piece)) {
                    prop_assert_eq!(*owners.entry((place.drive(), place.offset())).or_insert(piece), piece);
                }
            }
            for (drive, (capacity, _)) in drives.iter().enumerate() {
                prop_assert!(held(&placed, 0..pieces, drive) <= *capacity);
            }
            let again = place(&geometry, &rooms(&drives), &placed, &redundancy(copies));
            prop_assert_eq!(again.as_ref(), Some(&placed));
            current = placed;
        }
    }
}

#[test]
fn a_full_fast_drive_leaves_the_rest_to_the_others_by_speed() {
    let geometry = geometry(100);
    let drives = rooms(&[(100, 9), (999, 2), (999, 1)]);
    let placed = place(&geometry, &drives, &Placement::default(), &redundancy(1)).unwrap();
    assert_eq!([0, 1, 2].map(|drive| held(&placed, 0..400, drive)), [100, 200, 100]);
}

#[test]
fn further_copies_go_to_the_most_used_experts() {
    let bench = Bench::new();
    let mut usage = Usage::new(1..3, 12);
    usage.add(2, 9, 5.0);
    usage.add(1, 4, 3.0);
    usage.add(1, 7, 1.0);
    bench.pack(&bench.options(&[1, 1], 1).spare(8 * ALIGN as u64).usage(usage)).unwrap();
    let Catalog { geometry, placement, .. } = bench.catalog();
    let doubled = |&entry: &usize| geometry.pieces(entry).any(|p| placement.of(p).len() == 2);
    let found = geometry.expert_entries().filter(doubled).map(|entry| geometry.expert_of(entry));
    assert_eq!(found.collect::<Vec<_>>(), [(1, 4), (2, 9)]);
    bench.assert_sound();
}

#[test]
fn each_of_the_real_model_s_experts_is_shared_by_speed_in_few_reads() {
    let mut inventory = Inventory::new("");
    for shard in (1..=full_size::SHARDS).map(full_size::shard) {
        inventory.add_header(&shard.name, shard.bytes, shard.header.as_bytes()).unwrap();
    }
    let spec = ExpertSpec::k3(1..93, 896, 3584, 3072);
    let piece_bytes = Geometry::piece_bytes_for(&spec, StoreOptions::new("").piece_bytes);
    let geometry = Geometry::new(
        &inventory.contents(&spec).unwrap(),
        piece_bytes,
        Some(Geometry::spine_piece_bytes_for(1 << 20)),
    )
    .unwrap();
    assert_eq!((geometry.pieces_per_expert, geometry.expert_room()), (17, spec.expert_bytes()));

    let speeds = [13, 7, 7, 3];
    let drives = speeds.map(|speed| (1 << 30, speed));
    let three =
        place(&geometry, &rooms(&drives[1..]), &Placement::default(), &redundancy(1)).unwrap();
    let fresh = place(&geometry, &rooms(&drives), &Placement::default(), &redundancy(1)).unwrap();
    let grown = place(&geometry, &rooms(&drives), &three, &redundancy(1)).unwrap();
    for (placed, most_reads) in [(fresh, 5), (grown, 7)] {
        let mut reads = 0;
        for pieces in geometry.expert_entries().map(|entry| geometry.pieces(entry)) {
            for (drive, speed) in speeds.into_iter().enumerate() {
                let off = held(&placed, pieces.clone(), drive) as f64 - 17.0 * speed as f64 / 30.0;
                assert!(off.abs() < 2.5, "drive {drive} is {off} pieces off its share");
            }
            let places: Vec<_> = pieces.map(|piece| placed.of(piece)[0]).collect();
            let runs = places.chunk_by(|a, b| {
                a.drive() == b.drive() && a.offset() + piece_bytes as u64 == b.offset()
            });
            reads += runs.count();
        }
        assert!(reads <= most_reads * spec.count(), "{} reads", reads as f64 / spec.count() as f64);
    }
}

#[test]
fn the_real_model_s_large_matrices_are_shared_by_speed() {
    let mut inventory = Inventory::new("");
    for shard in (1..=full_size::SHARDS).map(full_size::shard) {
        inventory.add_header(&shard.name, shard.bytes, shard.header.as_bytes()).unwrap();
    }
    let spec = ExpertSpec::k3(1..93, 896, 3584, 3072);
    let target = StoreOptions::new("").piece_bytes;
    let geometry = Geometry::new(
        &inventory.contents(&spec).unwrap(),
        Geometry::piece_bytes_for(&spec, target),
        Some(Geometry::spine_piece_bytes_for(target)),
    )
    .unwrap();
    let speeds = [13, 7, 7, 3];
    let rooms = rooms(&speeds.map(|speed| (1 << 30, speed)));
    let placed = place(&geometry, &rooms, &Placement::default(), &redundancy(1)).unwrap();
    let large: Vec<_> = geometry
        .spine_entries()
        .map(|entry| geometry.pieces(entry))
        .filter(|pieces| pieces.len() >= 10)
        .collect();
    assert!(large.len() > 500);
    for pieces in large {
        for (drive, speed) in speeds.into_iter().enumerate() {
            let share = pieces.len() as f64 * speed as f64 / 30.0;
            let off = held(&placed, pieces.clone(), drive) as f64 - share;
            assert!(off.abs() < 2.5, "drive {drive} is {off} pieces off its share");
        }
    }
}
