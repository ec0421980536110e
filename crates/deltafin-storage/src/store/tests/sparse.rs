use super::*;
use crate::OpenOptions;
use crate::store::format::disk;
use crate::store::{Changes, StorePlan, StoreWriter, status};
use crate::testing::refused;

const EXPERT_ROOM: u64 = 4 * ALIGN as u64;

impl Bench {
    /// Makes a store that has its spine alone.
    fn stream(&self, options: StoreOptions, budget: Option<u64>) {
        let contents = self.source.layout.contents(&spec_of(&self.source)).unwrap();
        let small = BTreeMap::from([("config.json".to_owned(), self.expected["config"].clone())]);
        let options = options.origin(origin()).sparse(budget);
        let writer = StorePlan::new(contents.clone(), small, &options).unwrap().start().unwrap();
        for name in contents.spine.keys() {
            let mut tensor = writer.tensor(name).unwrap();
            self.source.layout.released(name).unwrap().stream(1, |b| tensor.write(b)).unwrap();
            tensor.finish().unwrap();
        }
        writer.finish_sparse().unwrap();
    }

    fn run(&self, hub: &Arc<MockHub>) -> Arc<dyn ExpertSource> {
        let options = OpenOptions { fetch: Some(hub.clone()), ..OpenOptions::default() };
        let weights = Weights::open(self.store(), &options);
        weights.unwrap().experts(&spec_of(&self.source)).unwrap()
    }

    /// Gets an expert of layer 1, and checks its bytes.
    #[track_caller]
    fn demand(&self, source: &Arc<dyn ExpertSource>, expert: usize) {
        let bytes = read_experts(source, &[(1, expert)]).unwrap().concat();
        assert!(bytes == self.expected[&format!("expert 1 {expert}")]);
    }

    fn kept(&self) -> Vec<usize> {
        let catalog = self.catalog();
        let present = catalog.present(catalog.geometry.expert_entries());
        present.map(|entry| catalog.geometry.expert_of(entry).1).collect()
    }
}

#[test]
fn a_sparse_store_fetches_each_expert_once_and_can_be_completed() {
    let bench = Bench::new();
    bench.stream(bench.options(&[2, 1], 1), None);
    let (hub, spec) = (bench.hub(), spec_of(&bench.source));
    let offline = open(bench.store()).unwrap().experts(&spec).unwrap();
    refused(offline.download(1, 0, &mut []), &["expert 0 of layer 1", "setup --full"]);
    for _run in 0..2 {
        let source = bench.run(&hub);
        [3, 5, 3].into_iter().for_each(|expert| bench.demand(&source, expert));
    }
    assert_eq!(hub.take_count(), 2 * spec.expert_bytes() as u64);
    assert_eq!(bench.verify(None).problem, None);

    let copy = bench.path("copy");
    let pack = Pack::new(&open(bench.store()).unwrap(), &StoreOptions::new(&copy)).unwrap();
    pack.run(&|_, _| ()).unwrap();
    let copied = status(copy).unwrap();
    assert!(copied.sparse && copied.experts_present == 2 && copied.origin == Some(origin()));

    let rest = StorePlan::resume(&StoreOptions::new(bench.store())).unwrap().unwrap();
    assert_eq!(rest.missing_bytes(), 22 * spec.expert_bytes() as u64);
    bench.pack(&StoreOptions::new(bench.store())).unwrap();
    assert!(!status(bench.store()).unwrap().sparse);
    bench.assert_sound();
}

#[test]
fn a_budget_evicts_the_least_recently_used_and_frees_its_space() {
    let bench = Bench::new();
    bench.stream(bench.options(&[], 1), Some(3 * EXPERT_ROOM));
    let spine = disk::allocated(&bench.weight_files()[0]);
    let source = bench.run(&bench.hub());
    (0..12).chain([9, 0]).for_each(|expert| bench.demand(&source, expert));
    assert_eq!(bench.kept(), [0, 9, 11]);
    assert!(disk::allocated(&bench.weight_files()[0]) <= spine + 4 * EXPERT_ROOM);
}

#[test]
fn the_order_of_use_outlasts_a_run_and_counts_hits_in_memory() {
    let bench = Bench::new();
    bench.stream(bench.options(&[], 1), Some(3 * EXPERT_ROOM));
    let source = bench.run(&bench.hub());
    [0, 1, 2].into_iter().for_each(|expert| bench.demand(&source, expert));
    drop(source);

    let source = open(bench.store()).unwrap().experts(&spec_of(&bench.source)).unwrap();
    let cache = ExpertCache::new(source.clone(), CacheOptions::new(1 << 20, 1).keep_free(0));
    let cache = cache.unwrap();
    [0, 1, 2, 0].into_iter().for_each(|expert| _ = through_cache(&cache, 1, expert).unwrap());
    drop(cache);
    while Arc::strong_count(&source) > 1 {
        std::thread::yield_now();
    }
    drop(source);

    bench.demand(&bench.run(&bench.hub()), 3);
    assert_eq!(bench.kept(), [0, 2, 3]);
}

#[test]
fn a_lower_budget_frees_the_stalest_at_once_but_not_under_a_running_model() {
    let bench = Bench::new();
    bench.stream(bench.options(&[], 1), None);
    let spine = disk::allocated(&bench.weight_files()[0]);
    let source = bench.run(&bench.hub());
    (0..12).chain([4, 1]).for_each(|expert| bench.demand(&source, expert));
    drop(source);
    let lower = StoreOptions::new(bench.store()).sparse(Some(2 * EXPERT_ROOM));
    let plan = || StorePlan::resume(&lower).unwrap().unwrap();
    assert_eq!(plan().evicted_bytes(), 10 * EXPERT_ROOM);

    let running = open(bench.store());
    refused(plan().start(), &["has the model open"]);
    drop(running);
    plan().start().unwrap();
    assert_eq!(bench.kept(), [1, 4]);
    assert!(disk::allocated(&bench.weight_files()[0]) <= spine + 3 * EXPERT_ROOM);
    assert_eq!(bench.verify(None).problem, None);
}

#[test]
fn nothing_is_evicted_from_under_a_read_or_another_process() {
    let bench = Bench::new();
    bench.stream(bench.options(&[], 1), Some(EXPERT_ROOM));
    let hub = bench.hub();
    let source = bench.run(&hub);
    bench.demand(&source, 0);
    let _being_read = source.locate(1, 0).unwrap().unwrap();
    bench.demand(&source, 1);
    assert_eq!(bench.kept(), [0]);

    bench.demand(&source, 0);
    let other = bench.run(&hub);
    bench.demand(&source, 2);
    assert_eq!(bench.kept(), [0]);
    drop(other);
    bench.demand(&source, 2);
    assert_eq!(bench.kept(), [2]);
}

#[test]
fn a_run_goes_on_beside_another_writer_and_finds_what_that_has_written() {
    let bench = Bench::new();
    bench.stream(bench.options(&[], 1), None);
    let hub = bench.hub();
    let source = bench.run(&hub);
    let writer = StoreWriter::open(bench.store()).unwrap();
    writer.write_expert(1, 6, &bench.expected["expert 1 6"]).unwrap();
    bench.demand(&source, 6);
    assert_eq!(hub.take_count(), 0);
    bench.demand(&source, 7);
    assert_eq!(bench.kept(), [6]);
}

#[test]
fn a_run_goes_on_when_the_disk_fills() {
    let bench = Bench::new();
    bench.stream(bench.options(&[], 1), None);
    for steps in 0..4 {
        faults::failing_after(&bench.root, steps, || {
            let source = bench.run(&bench.hub());
            (0..12).for_each(|expert| bench.demand(&source, expert));
        });
    }
    assert_eq!(bench.verify(Some(&Repair::default())).problem, None);
}

#[test]
fn a_drive_with_room_for_the_spine_alone_streams_and_is_completed_with_another() {
    let bench = Bench::new();
    bench.stream(bench.options(&[], 1).drive(bench.drive("a", 1).limit(700_000)), None);
    let source = bench.run(&bench.hub());
    (0..12).for_each(|expert| bench.demand(&source, expert));
    drop(source);
    assert!(!bench.kept().is_empty() && status(bench.store()).unwrap().drives[0].used <= 700_000);

    let complete = || bench.pack(&StoreOptions::new(bench.store()));
    refused(complete(), &["not enough space", "drives add"]);
    bench.change(&Changes::default().add_drive(bench.drive("b", 1))).unwrap();
    complete().unwrap();
    bench.assert_sound();
}

#[test]
fn an_unfinished_sparse_store_can_take_another_small_drive() {
    let bench = Bench::new();
    let contents = bench.source.layout.contents(&spec_of(&bench.source)).unwrap();
    let small = BTreeMap::from([("config.json".to_owned(), bench.expected["config"].clone())]);
    let options = bench.options(&[], 1).drive(bench.drive("a", 1).limit(700_000)).sparse(None);
    drop(StorePlan::new(contents, small, &options).unwrap().start().unwrap());
    let add = Changes::default().add_drive(bench.drive("b", 1).limit(300_000));
    bench.change(&add).unwrap();
    assert_eq!(status(bench.store()).unwrap().drives.len(), 2);
}

#[test]
fn a_store_that_becomes_sparse_frees_what_was_set_aside_and_keeps_what_it_has() {
    let bench = Bench::new();
    let contents = bench.source.layout.contents(&spec_of(&bench.source)).unwrap();
    let small = BTreeMap::from([("config.json".to_owned(), bench.expected["config"].clone())]);
    let whole = bench.options(&[1], 1).origin(origin());
    let writer = StorePlan::new(contents, small, &whole).unwrap().start().unwrap();
    let weights = &bench.weight_files()[0];
    let len = weights.metadata().unwrap().len();
    fs::write(weights, vec![0; len as usize]).unwrap();
    assert!(writer.preallocated_bytes() >= len);
    writer.write_expert(1, 3, &bench.expected["expert 1 3"]).unwrap();
    drop(writer);

    bench.stream(bench.options(&[1], 1), None);
    assert!(disk::allocated(weights) < len - 22 * EXPERT_ROOM);
    let hub = bench.hub();
    bench.demand(&bench.run(&hub), 3);
    assert_eq!((hub.take_count(), bench.verify(None).problem), (0, None));
}
