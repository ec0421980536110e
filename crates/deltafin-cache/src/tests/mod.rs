//! The whole cache, on real files and threads.

mod bank;
mod faults;
mod planner;

use std::time::Duration;

use self::bank::*;
use super::*;

const ALL: [usize; EXPERTS] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11];

#[test]
fn each_expert_is_read_once_at_any_cache_and_ring_size() {
    let cut_in_parts = Shape { piece: 300_008, ..IN_PLACE };
    for bank in [IN_PLACE, STORE, cut_in_parts].map(Bank::new) {
        for (cached, ring) in [(0, 1), (0, 3), (1, 1), (5, 2), (100, 100)] {
            let cache = bank.cache(cached, ring);
            assert_eq!(bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap(), ALL);
            let mut arrived = bank.fetch(&cache, 3, &ALL, Delivery::AsReady).unwrap();
            arrived.sort();
            assert_eq!(arrived, ALL);
            let stats = cache.stats();
            assert_eq!((stats.hits, stats.misses), (0, 24));
            assert_eq!(stats.bytes_read, 24 * bank.expert_bytes() as u64);
            assert_eq!(stats.cached_bytes, (cached.min(24) * bank.slot_bytes()) as u64);
        }
    }
}

#[test]
fn a_hit_reads_nothing_and_a_listed_batch_is_at_most_half_the_ring() {
    let bank = Bank::new(IN_PLACE);
    let cache = bank.cache(12, 6);
    bank.fetch(&cache, 2, &ALL, Delivery::AsReady).unwrap();
    let mut fetch = cache.request(2, &wanted(&ALL)).unwrap();
    assert_eq!(fetch.next(Delivery::InOrder).unwrap().len(), 3);
    assert_eq!(fetch.next(Delivery::AsReady).unwrap().len(), 9);
    assert_eq!((cache.stats().hits, bank.finished.lock().len()), (12, 12));
}

#[test]
fn predicted_experts_are_not_read_again_and_do_not_count_as_hits() {
    let bank = Bank::new(STORE);
    for (cached, ring) in [(0, 2), (0, 8), (3, 4)] {
        let cache = bank.cache(cached, ring);
        let first = cache.request(1, &wanted(&ALL)).unwrap();
        cache.prefetch(2, &[11, 11, 99, 10, 9, 8, 7, 6, 5, 4, 3, 2]);
        bank.drain(1, first, Delivery::InOrder).unwrap();
        assert_eq!(bank.fetch(&cache, 2, &ALL, Delivery::InOrder).unwrap(), ALL);
        let stats = cache.stats();
        assert_eq!((stats.hits, stats.bytes_read), (0, 24 * bank.expert_bytes() as u64));
        assert!(stats.prefetches > 0 && stats.prefetches_used == stats.prefetches, "{stats:?}");
    }
}

#[test]
fn one_thread_can_interleave_fetches_that_share_a_single_slot() {
    let bank = Bank::new(IN_PLACE);
    let cache = bank.cache(0, 1);
    let first = cache.request(1, &wanted(&[0, 1, 2])).unwrap();
    assert_eq!(bank.fetch(&cache, 2, &[3, 4], Delivery::InOrder).unwrap(), [3, 4]);
    assert_eq!(bank.drain(1, first, Delivery::InOrder).unwrap(), [0, 1, 2]);
}

#[test]
fn experts_and_fetches_outlive_their_cache() {
    let bank = Bank::new(IN_PLACE);
    let mut fetch = bank.cache(1, 2).request(1, &wanted(&[4, 5, 6])).unwrap();
    let batch = fetch.next(Delivery::InOrder).unwrap();
    assert_eq!(bank.drain(1, fetch, Delivery::InOrder).unwrap(), [5, 6]);
    bank.assert_sound(1, &batch[0]);
}

#[test]
fn a_lower_limit_evicts_what_is_not_in_use_and_a_higher_one_lets_it_back() {
    let bank = Bank::new(IN_PLACE);
    let slot = bank.slot_bytes() as u64;
    let cache = bank.cache(12, 2);
    bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap();
    let in_use = cache.request(1, &wanted(&[7])).unwrap().next(Delivery::AsReady).unwrap();
    cache.set_limit(0);
    assert_eq!(cache.stats().cached_bytes, 0);
    bank.fetch(&cache, 2, &ALL, Delivery::InOrder).unwrap();
    bank.assert_sound(1, &in_use[0]);
    cache.set_limit(u64::MAX);
    bank.fetch(&cache, 3, &ALL, Delivery::InOrder).unwrap();
    assert_eq!(cache.stats().cached_bytes, 12 * slot);
}

#[test]
fn a_cache_whose_slots_are_attached_in_groups_shrinks_from_its_end_and_keeps_its_experts() {
    let bank = Bank::new(IN_PLACE);
    let cache = ExpertCache::new(bank.clone(), bank.options(24, 2).attach_in_groups(4)).unwrap();
    let (made, slot) = (parking_lot::Mutex::new(Vec::new()), bank.slot_bytes());
    let attach = || {
        cache.attach(|slots| made.lock().push(slots.len() / slot));
        std::mem::take(&mut *made.lock())
    };
    assert_eq!((attach().iter().sum::<usize>(), attach().len()), (26, 0));
    let hot = [1, 4, 7, 10];
    for (layer, experts) in [(1, &ALL[..]), (2, &ALL), (1, &hot), (2, &hot)] {
        bank.fetch(&cache, layer, experts, Delivery::InOrder).unwrap();
    }

    cache.set_limit(13 * slot as u64);
    assert_eq!(attach(), [3], "only the last group has changed");
    let misses = cache.stats().misses;
    for layer in [1, 2] {
        bank.fetch(&cache, layer, &hot, Delivery::InOrder).unwrap();
    }
    assert_eq!(cache.stats().misses, misses);

    cache.set_limit(u64::MAX);
    assert_eq!(attach().iter().sum::<usize>(), 26 - 12);
}

#[test]
fn memory_pressure_empties_the_cache() {
    let bank = Bank::new(IN_PLACE);
    let cache = ExpertCache::new(bank.clone(), bank.options(12, 2).keep_free(1 << 60)).unwrap();
    bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap();
    while cache.stats().capacity_bytes > 0 {
        std::thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(cache.stats().cached_bytes, 0);
    assert_eq!(bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap(), ALL);
}

#[test]
fn usage_counts_are_seeded_saved_and_carried_on() {
    let (bank, dir) = (Bank::new(IN_PLACE), tempfile::tempdir().unwrap());
    let path = dir.path().join("usage.bin");
    std::fs::write(&path, b"damaged").unwrap();
    let mut seed = Usage::new(LAYERS, EXPERTS);
    seed.add(3, 9, 5.0);
    for _ in 0..2 {
        let options = bank.options(0, 2).usage_file(&path).usage_seed(seed.clone());
        let cache = ExpertCache::new(bank.clone(), options).unwrap();
        bank.fetch(&cache, 2, &[4], Delivery::AsReady).unwrap();
    }
    let usage = Usage::load(&path).unwrap().unwrap();
    assert_eq!((usage.count(3, 9), usage.count(2, 4).round()), (5.0, 2.0));
}

#[test]
fn requests_that_make_no_sense_are_refused() {
    let bank = Bank::new(IN_PLACE);
    assert!(ExpertCache::new(bank.clone(), CacheOptions::new(0, 0)).is_err());
    let cache = ExpertCache::new(bank.clone(), CacheOptions::new(u64::MAX, usize::MAX)).unwrap();
    for (layer, ids) in [(0, &[1][..]), (4, &[1]), (1, &[12]), (1, &[2, 2]), (1, &[3, 1])] {
        assert!(matches!(cache.request(layer, &wanted(ids)), Err(CacheError::Invalid(_))));
    }
    cache.prefetch(4, &[1]);
    assert!(!cache.wants_prediction(4));
    assert!(bank.fetch(&cache, 1, &[], Delivery::InOrder).unwrap().is_empty());
}

#[test]
fn missing_experts_download_together_and_never_for_a_prefetch() {
    for no_room in [false, true] {
        let bank = Bank::new(STORE);
        let missing = [(1, 0), (1, 2), (1, 3), (1, 9)].into();
        *bank.hub.lock() = Hub { missing, quorum: 3, no_room, ..Hub::default() };
        let cache = bank.cache(0, 8);
        cache.prefetch(1, &[9, 0]);
        assert_eq!(bank.fetch(&cache, 1, &[0, 1, 2, 3], Delivery::InOrder).unwrap(), [0, 1, 2, 3]);
        let mut asked = bank.hub.lock().asked.clone();
        asked.sort();
        assert_eq!(asked, [(1, 0), (1, 2), (1, 3)]);
    }
}

#[test]
fn a_failed_download_is_reported_and_tried_again_by_the_next_request() {
    let bank = Bank::new(STORE);
    *bank.hub.lock() = Hub { missing: [(1, 5)].into(), down: true, ..Hub::default() };
    let cache = bank.cache(0, 1);
    let error = bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap_err();
    assert_eq!(error.to_string(), "the hub is down");
    bank.hub.lock().down = false;
    assert_eq!(bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap(), ALL);
}
