//! `run --image`, and `/image` in a chat.

use std::fs;

use deltafin_tests::{assert_contains, fixture, vision};
use serde_json::json;

use crate::{on, sandbox};

const BRIEFLY: [&str; 4] = ["--max-new", "8", "--reasoning-effort", "none"];

#[test]
fn run_shows_its_images_in_order_and_counts_their_tokens_from_a_checkpoint_or_a_store() {
    let (sandbox, dir) = (sandbox(), vision::checkpoint());
    let checkpoint = dir.path().to_str().unwrap();
    sandbox.run(&["pack", checkpoint, "--out", "store"]).success();
    let run = |model: &str, names: [&str; 3], more: &[&str]| {
        let mut args =
            ["run", "--json", "--spine=bf16", "--system=Hi", "--prompt=What?", "--model", model]
                .map(String::from)
                .to_vec();
        args.extend(names.map(|name| format!("--image={}", vision::image_path(name))));
        args.extend(BRIEFLY.iter().chain(more).map(|&arg| arg.into()));
        sandbox.run(&args).success()
    };
    let names = ["rgb.png", "rgb_twin.png", "large.png"];
    let first = run(checkpoint, names, &[]);
    assert_contains(&first.stderr, "rgb.png is 67 x 35, and takes 6 tokens");
    assert_contains(
        &first.stderr,
        "large.png is 313 x 181, scaled to 172 x 99, and takes 28 tokens",
    );
    let (first, packed) = (first.json(), run("store", names, &[]).json());
    assert_eq!(
        (&packed["prompt_ids"], &packed["output_ids"]),
        (&first["prompt_ids"], &first["output_ids"])
    );

    let swapped = run(checkpoint, ["rgb_twin.png", "rgb.png", "large.png"], &[]).json();
    assert_eq!(swapped["prompt_ids"], first["prompt_ids"]);
    assert_ne!(swapped["output_ids"], first["output_ids"]);
    let bounded = run(checkpoint, names, &["--image-tokens=1"]).json();
    assert_eq!(
        bounded["prompt_ids"].as_array().unwrap().iter().filter(|&id| *id == json!(789)).count(),
        3
    );
}

#[test]
fn a_bad_image_is_refused_by_its_name_before_any_model_is_looked_for() {
    let sandbox = sandbox();
    fs::write(sandbox.path("cut.png"), &vision::image_bytes("rgb.png")[..900]).unwrap();
    let run =
        |name| sandbox.run(&["run", "--model=absent", "--prompt=Hi", "--image", name]).error();
    assert_contains(&run("cut.png"), "cut.png is an image that is cut short");
    assert_contains(&run("absent.png"), "cannot read absent.png");
    let flags = ["--prompt=Hi", "--image", &vision::image_path("dot.png")];
    assert_contains(
        &sandbox.run(&on("tiny-granite-moe", "run", &flags)).error(),
        "no vision tower",
    );
}

#[test]
fn a_checkpoint_without_its_tower_packs_with_a_warning_and_refuses_images_before_it_loads() {
    let sandbox = sandbox();
    let dir = sandbox.copy_fixture("tiny-k3", "model");
    fs::remove_file(dir.join("model-00013-of-000013.safetensors")).unwrap();
    let packed = sandbox.run(&["pack", "model", "--out", "store"]).success();
    assert_contains(&packed.stderr, "the store will not read images");
    let image = vision::image_path("dot.png");
    for (model, cause) in [("model", "00013-of-000013"), ("store", "last two files")] {
        let refused = sandbox.run(&["run", "--model", model, "--prompt=Hi", "--image", &image]);
        assert!(!refused.stderr.contains("spine"), "{}", refused.stderr);
        assert_contains(&refused.error(), cause);
    }
}

#[test]
fn a_saved_conversation_keeps_its_images() {
    let sandbox = sandbox();
    let flags = [&BRIEFLY[..], &["--prefix-cache-disk", "0"]].concat();
    let chat = |input: &str| sandbox.pipe(&on("tiny-k3", "chat", &flags), input).success();
    fs::write(sandbox.path("my cat.png"), vision::image_bytes("rgb.png")).unwrap();
    let whole = chat("/image my cat.png\nWhat?\nMore\n");
    assert_contains(&whole.stderr, "my cat.png is 67 x 35, and takes 6 tokens");
    assert_ne!(whole.stdout, chat("What?\nMore\n").stdout);
    assert_eq!(chat("/image my cat.png\n/clear\nWhat?\n").stdout, chat("What?\n").stdout);

    let first = chat("/image my\\ cat.png\nWhat?\n/save talk.json\n");
    fs::remove_file(sandbox.path("my cat.png")).unwrap();
    assert_eq!(first.stdout + &chat("/resume talk.json\nMore\n").stdout, whole.stdout);
}

#[test]
fn version_2_of_a_conversation_opens_and_is_written_as_it_was() {
    let (sandbox, sample) = (sandbox(), fixture("conversation-v2.json"));
    let input = format!("/resume {sample}\n/save copy\nMore\n");
    sandbox.pipe(&on("tiny-k3", "chat", &BRIEFLY), input).success();
    assert_eq!(fs::read(sandbox.path("copy")).unwrap(), fs::read(sample).unwrap());
}
