//! A `config.json` beside a tiny model's weights. Each new shape that is accepted also runs.
#![no_main]

use std::{collections::BTreeSet, sync::Mutex};

use deltafin_fuzz::{folder, link};
use deltafin_model::{Device, Model, Settings};

static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

deltafin_fuzz::json_inputs!();

libfuzzer_sys::fuzz_target!(|config: &[u8]| {
    let text = String::from_utf8_lossy(config);
    let known = [("kimi_k3", "tiny-k3"), ("qwen3", "tiny-qwen3")];
    let known = known.into_iter().find(|(family, _)| text.contains(family));
    let dir = folder(&[("config.json", config)]);
    link(&dir, known.map_or("tiny-granite-moe", |known| known.1), |name| name.starts_with("model"));

    let builder = || Model::builder(dir.path()).device(Device::Cpu).threads(1).ram(1 << 30);
    let Ok(plan) = builder().plan_for(1 << 30) else { return };
    if SEEN.lock().unwrap().insert(format!("{plan:?}"))
        && let Ok(model) = builder().open()
        && let Ok(tokens) = model.session().generate(&[1], &Settings::default().max_new(1))
    {
        tokens.for_each(drop);
    }
});
