//! A snapshot lasts as long as the files that its bits came from, and no longer.

use std::fs;

use deltafin_hub::KIMI_K3;
use deltafin_tests::{
    Outcome, Sandbox,
    client::{Served, essence},
    fixture,
    hub::MockHub,
    upstream,
};
use serde_json::{Value, json};

use crate::{prompt_and_cached, sandbox};

const SHARD: &str = "model-00002-of-000013.safetensors";

struct Machine {
    sandbox: Sandbox,
    hub: MockHub,
}

impl Machine {
    fn new() -> Self {
        Self { sandbox: sandbox(), hub: MockHub::serving(KIMI_K3.id, fixture("tiny-k3").as_ref()) }
    }

    fn command(&self, args: &[&str]) -> std::process::Command {
        let mut command = self.sandbox.command(args);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", self.hub.endpoint());
        command
    }

    fn run(&self, args: &[&str]) {
        Outcome::of(&mut self.command(args), "").success();
    }

    /// Starts a server and asks it once. Returns the answer, and whether a snapshot was used.
    fn ask(&self, model: &str) -> (Value, bool) {
        let flags = ["serve", "--port=0", "--threads=1", "--spine=int8", "--model", model];
        let served = Served::start(&mut self.command(&flags));
        let body = json!({ "prompt": (1..70).collect::<Vec<_>>(), "max_tokens": 2, "logprobs": 3 });
        let reply = served.client.complete(&body);
        served.terminate();
        (essence(&reply), prompt_and_cached(&reply).1 > 0)
    }

    /// Makes the hub send a wrong byte in each expert of layer 1, once.
    fn spoil_downloads(&self) {
        let len = fs::metadata(format!("{}/{SHARD}", fixture("tiny-k3"))).unwrap().len();
        (0..48).for_each(|expert| self.hub.flip_once(SHARD, len - expert * 4896 - 500));
    }
}

#[test]
fn a_file_that_is_restored_takes_the_wrong_answer_with_it() {
    let int8 = "k3-resident-int8/tensors/language_model.model.layers.1.self_attn.o_proj.weight.i8";
    let resident = "k3-resident/tensors/language_model.model.layers.0.input_layernorm.weight";
    let machine = Machine::new();
    let (root, (right, _)) = (machine.sandbox.path("old"), machine.ask(&fixture("tiny-k3")));
    upstream::install(fixture("tiny-k3").as_ref(), &root);
    upstream::add_int8(&root);
    for name in ["k3-experts/L1-E5.bin", int8, resident] {
        let sound = fs::read(root.join(name)).unwrap();
        let mut damaged = sound.clone();
        damaged[200..240].fill(0x3e);
        fs::write(root.join(name), damaged).unwrap();
        assert_ne!(machine.ask("old").0, right, "{name}");
        fs::write(root.join(name), sound).unwrap();
        assert_eq!(machine.ask("old"), (right.clone(), false), "{name}");
    }
    assert_eq!(machine.ask("old"), (right, true));
}

#[test]
fn a_wrong_download_does_not_outlive_its_repair_and_a_right_one_keeps_its_snapshots() {
    let machine = Machine::new();
    let (right, _) = machine.ask(&fixture("tiny-k3"));
    machine.run(&[
        "setup",
        "--stream",
        "--no-dspark",
        "--repo",
        KIMI_K3.id,
        "--revision=main",
        "--model=store",
    ]);
    upstream::install(fixture("tiny-k3").as_ref(), &machine.sandbox.path("old"));
    fs::remove_dir_all(machine.sandbox.path("old/k3-experts")).unwrap();
    for model in ["store", "old"] {
        machine.spoil_downloads();
        let (wrong, _) = machine.ask(model);
        assert_ne!(wrong, right, "{model}");
        assert_eq!(machine.ask(model), (wrong, true), "{model}");
        match model {
            "store" => machine.run(&["setup", "--full", "--no-dspark", "--model=store"]),
            _ => {
                fs::remove_dir_all(machine.sandbox.path("old/deltafin-downloads/experts")).unwrap()
            }
        }
        assert_eq!(machine.ask(model), (right.clone(), false), "{model}");
        assert_eq!(machine.ask(model), (right.clone(), true), "{model}");
    }
    machine.run(&["drives", "add", "b", "--model=store"]);
    assert_eq!(machine.ask("store"), (right, true), "the same bytes in other places");
}
