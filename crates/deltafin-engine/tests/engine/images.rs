//! Images among the prefix cache, parked prefills and shared passes.

use deltafin_model::text::Image;
use deltafin_tests::vision;

use crate::*;

fn open(dir: &tempfile::TempDir) -> Model {
    Model::builder(dir).threads(1).open().unwrap()
}

fn showing(name: &str) -> Message {
    Message::user("What is it?").with_image(Image::new(name, vision::image_bytes(name)))
}

fn long_system() -> Message {
    Message::system("a mill by the river bank ".repeat(40))
}

/// From another model, which shares no rows with the one under test.
fn expected(dir: &tempfile::TempDir, messages: &[Message]) -> Answered {
    let model = open(dir);
    cold(&model, chat(&model, messages))
}

/// Holds the engine after so many layers of the prompt.
fn after_layers(mut layers: usize) -> impl FnMut(&Event) -> bool + Send + 'static {
    move |event| {
        layers = layers.wrapping_sub(usize::from(matches!(event, Event::Prefill { .. })));
        layers == 0 && matches!(event, Event::Prefill { .. })
    }
}

#[test]
fn two_images_of_one_size_share_no_snapshot_in_memory_or_on_disk() {
    let (dir, snapshots) = (vision::checkpoint(), tempfile::tempdir().unwrap());
    let [one, twin] = ["rgb.png", "rgb_twin.png"].map(|name| [long_system(), showing(name)]);
    for is_restarted in [false, true] {
        let model = open(&dir);
        let builder = Engine::builder(&model).prefix_cache_disk(snapshots.path(), 1 << 30);
        let (engine, whole) = (builder.start().unwrap(), prompt(&model, &one));
        assert_eq!(whole.ids, prompt(&model, &twin).ids);
        for (turn, messages) in [&twin, &one, &twin].into_iter().enumerate() {
            let found = ask(&engine, chat(&model, messages)).wait();
            assert_same(&found, &expected(&dir, messages));
            match (is_restarted, turn) {
                (false, 1) => assert!(found.cached <= whole.images()[0].positions().start),
                (false, 2) | (true, 0) => assert_eq!(found.cached, whole.ids.len()),
                _ => {}
            }
            assert!(!is_restarted || turn > 0 || model.images_computed() == 0);
        }
        assert!(is_restarted || model.images_computed() == 2);
    }
}

#[test]
fn a_prefill_that_is_given_up_in_the_tower_goes_on_there_for_the_same_image_only() {
    let dir = vision::checkpoint();
    let (model, messages) = (open(&dir), [long_system(), showing("rgb.png")]);
    let engine = engine(&model);
    let (first, held) = ask_and_hold(&engine, chat(&model, &messages), after_layers(2));
    first.ticket.interrupt();
    drop(held);
    assert_eq!((first.wait().progress.len(), model.images_computed()), (2, 0));

    let twin = [long_system(), showing("rgb_twin.png")];
    let other = ask(&engine, chat(&model, &twin));
    assert_same(&other.wait(), &expected(&dir, &twin));
    let (again, whole) = (ask(&engine, chat(&model, &messages)).wait(), expected(&dir, &messages));
    assert_same(&again, &whole);
    assert_eq!(again.progress, whole.progress[2..]);
}

#[test]
fn a_parked_prefill_is_reworded_with_another_image() {
    let dir = vision::checkpoint();
    let model = open(&dir);
    let engine = engine(&model);
    let [one, twin] = ["rgb.png", "rgb_twin.png"].map(|name| [long_system(), showing(name)]);
    let (first, held) = ask_and_hold(&engine, chat(&model, &one), after_layers(5 + 6));
    first.ticket.interrupt();
    drop(held);
    first.wait();
    let found = ask(&engine, chat(&model, &twin)).wait();
    assert_same(&found, &expected(&dir, &twin));
    let rows = found.outcome().stats.expert_rows;
    assert!(rows < expected(&dir, &twin).outcome().stats.expert_rows * 3 / 4 && found.cached == 0);
}

#[test]
fn a_request_leaves_a_shared_pass_while_its_image_is_in_the_tower() {
    let dir = vision::checkpoint();
    let model = open(&dir);
    let engine = engine(&model);
    let [leaving, staying] = ["large.png", "large_alpha.png"].map(|name| [showing(name)]);
    let nothing = Request::raw(vec![1]).settings(Settings::default().max_new(0));
    let (_first, gate) =
        ask_and_hold(&engine, nothing, |event| matches!(event, Event::Finished { .. }));
    let (arrive, arrived) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    let mut is_second = after_layers(2);
    let sink = move |event| _ = is_second(&event).then(|| (arrive.send(()), released.recv()));
    let ticket = engine.submit(chat(&model, &leaving), sink).unwrap();
    let other = ask(&engine, chat(&model, &staying));
    drop(gate);
    arrived.recv_timeout(PATIENCE).unwrap();
    drop(ticket);
    drop(release);

    let (found, alone) = (other.wait(), expected(&dir, &staying));
    assert_same(&found, &alone);
    assert_eq!((found.progress.len(), model.images_computed()), (alone.progress.len() + 2, 1));
    assert_same(&ask(&engine, chat(&model, &leaving)).wait(), &expected(&dir, &leaving));
}
