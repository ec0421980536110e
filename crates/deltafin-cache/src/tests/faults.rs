//! Drives that are erratic, faulty, damaged or gone.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use deltafin_io::EmulatedDrive;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::ALL;
use super::bank::*;
use crate::*;

fn resize(path: &Path, len: u64) {
    File::options().write(true).open(path).unwrap().set_len(len).unwrap();
}

type Damage = fn(&Path);

/// Each way to lose a copy, and what the error then says of it.
const DAMAGE: [(Damage, &str); 4] = [
    (|path| fs::write(path, vec![0; path.metadata().unwrap().len() as usize]).unwrap(), "checksum"),
    (|path| resize(path, 6000), "is cut short"),
    (|path| fs::remove_file(path).and_then(|()| fs::create_dir(path)).unwrap(), "cannot be read"),
    (|path| fs::remove_dir_all(path.parent().unwrap()).unwrap(), "cannot be read"),
];

#[test]
fn a_lost_copy_gives_the_same_bytes_from_another_before_or_during_a_run() {
    for (damage, _) in DAMAGE {
        for (during, apart) in [(false, false), (false, true), (true, false), (true, true)] {
            let bank = Bank::new(STORE);
            let cache = match apart {
                true => bank.on_drives(&vec![EmulatedDrive::new(); 3]).cache(0, 4),
                false => bank.cache(0, 4),
            };
            if during {
                bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap();
            }
            damage(&bank.file(0));
            assert_eq!(bank.fetch(&cache, 2, &ALL, Delivery::InOrder).unwrap(), ALL);
        }
    }
}

#[test]
fn with_no_copy_left_the_error_names_the_files_and_the_remedy() {
    for (damage, cause) in DAMAGE {
        let bank = Bank::new(Shape { volumes: 2, ..STORE });
        (0..2).for_each(|volume| damage(&bank.file(volume)));
        let error =
            bank.fetch(&bank.cache(2, 2), 3, &[7], Delivery::InOrder).unwrap_err().to_string();
        assert!(error.starts_with("expert 7 of layer 3 cannot be read: "), "{error}");
        assert!(error.contains(cause) && error.ends_with("; mend it"), "{error}");
        assert!(
            (0..2).all(|volume| error.contains(bank.file(volume).to_str().unwrap())),
            "{error}"
        );
    }
}

#[test]
fn a_file_that_is_replaced_by_a_sound_one_is_read_again() {
    let bank = Bank::new(IN_PLACE);
    let cache = bank.cache(2, 2);
    resize(&bank.file(0), bank.file(0).metadata().unwrap().len() - 1);
    assert!(bank.fetch(&cache, 3, &[10], Delivery::InOrder).is_ok());
    assert!(bank.fetch(&cache, 3, &[11], Delivery::InOrder).is_err());
    fs::remove_file(bank.file(0)).unwrap();
    bank.write(0);
    assert!(bank.fetch(&cache, 3, &[11], Delivery::InOrder).is_ok());
}

#[test]
fn a_drive_that_hangs_is_left_behind() {
    let bank = Bank::new(Shape { volumes: 1, copies: 1, ..STORE });
    let hung = EmulatedDrive::new().stalling(1.0, Duration::from_secs(1 << 20));
    let bank = bank.on_drives(&[hung, EmulatedDrive::new()]);
    let cache = bank.cache(0, 2);
    for layer in LAYERS {
        assert_eq!(bank.fetch(&cache, layer, &ALL, Delivery::InOrder).unwrap(), ALL);
    }
    let hung = bank.readers().stats()[0].1;
    assert_eq!((hung.bytes, hung.reissued), (0, 1));
}

#[test]
fn a_late_read_that_goes_on_to_write_wrong_bytes_touches_nothing_in_use() {
    let bank = Bank::new(Shape { volumes: 1, copies: 1, ..STORE });
    let late = EmulatedDrive::new().stalling(1.0, Duration::from_millis(400)).faulty(1.0);
    let bank = bank.on_drives(&[late, EmulatedDrive::new()]);
    let cache = bank.cache(12, 4);
    while bank.readers().stats()[0].1.reads == 0 {
        bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap();
        std::thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap(), ALL);
    assert_eq!(bank.finished.lock().len(), EXPERTS);
}

#[derive(Clone, Debug)]
struct Step {
    layer: usize,
    ids: Vec<usize>,
    prediction: Vec<usize>,
    order: Delivery,
    /// 0: drop the fetch at once; 1: after one batch; 2: leave it until after the next step.
    fate: u8,
    limit: Option<u64>,
    depth: Depth,
}

fn step() -> impl Strategy<Value = Step> {
    let ids = || prop::sample::subsequence(&ALL[..], 0..=EXPERTS);
    let order = prop::sample::select(&[Delivery::AsReady, Delivery::InOrder][..]);
    let limit = prop::option::weighted(0.1, 0..400_000u64);
    (LAYERS, ids(), ids().prop_shuffle(), order, 0..6u8, limit, 0..3usize).prop_map(
        |(layer, ids, prediction, order, fate, limit, depth)| Step {
            layer,
            ids,
            prediction,
            order,
            fate,
            limit,
            depth: [Depth::Ring, Depth::Cache, Depth::Keeping(layer)][depth],
        },
    )
}

fn play(bank: &Bank, cache: &ExpertCache, steps: &[Step]) {
    let finish = |(step, fetch): (&Step, Fetch)| {
        let mut ids = bank.drain(step.layer, fetch, step.order).unwrap();
        if step.order == Delivery::AsReady {
            ids.sort();
        }
        assert_eq!(ids, step.ids);
    };
    let mut parked = None;
    for step in steps {
        cache.set_depth(step.depth);
        let mut fetch = cache.request(step.layer, &wanted(&step.ids)).unwrap();
        cache.prefetch(step.layer % LAYERS.len() + 1, &step.prediction);
        step.limit.inspect(|&limit| cache.set_limit(limit));
        let earlier = parked.take();
        match step.fate {
            0 => drop(fetch),
            1 => fetch
                .next(step.order)
                .unwrap()
                .iter()
                .for_each(|e| bank.assert_sound(step.layer, e)),
            2 => parked = Some((step, fetch)),
            _ => finish((step, fetch)),
        }
        earlier.map(finish);
    }
}

#[test]
fn erratic_and_faulty_drives_never_change_a_byte_or_deadlock() {
    let banks = [Bank::new(STORE), Bank::new(IN_PLACE)];
    let config = ProptestConfig {
        cases: 120,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let threads = prop::collection::vec(prop::collection::vec(step(), 1..8), 1..4);
    proptest!(config, |(bank in 0..2usize, cached in 0..20usize, ring in 1..9usize, seed: u64, threads in threads)| {
        let erratic = |nth| EmulatedDrive::new().seed(seed ^ nth).stalling(0.3, Duration::from_micros(500));
        // Every piece has a copy on a drive that stalls at worst.
        let drives = [
            erratic(0).faulty(0.3).stalling(0.01, Duration::from_millis(80)),
            erratic(1).paced(50e6),
            erratic(2),
        ];
        let bank = &banks[bank];
        let cache = bank.on_drives(&drives).cache(cached * cached / 10, ring);
        std::thread::scope(|scope| {
            for steps in &threads {
                scope.spawn(|| play(bank, &cache, steps));
            }
        });
        prop_assert_eq!(bank.fetch(&cache, 1, &ALL, Delivery::InOrder).unwrap(), ALL);
    });
}
