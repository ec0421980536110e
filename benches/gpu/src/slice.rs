//! The K3 slice with all its weights on the GPU, as `peer.py` compares it with llama.cpp.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use deltafin_model::{Model, Settings, Spine};
use deltafin_storage::synthetic::Random;
use serde_json::json;

const PROMPTS: [usize; 3] = [512, 4096, 20_000];
const TOKENS: usize = 32;

/// Prints the rates of one request for each length. A round before that brings the experts in.
pub(crate) fn run(dir: &Path) -> Result<()> {
    let model = Model::builder(dir).spine(Spine::Int8).open()?;
    ensure!(model.plan().vram.is_some(), "this needs a GPU with memory of its own");
    let mut random = Random(7);
    for (is_timed, len) in
        [false, true].into_iter().flat_map(|timed| PROMPTS.map(|len| (timed, len)))
    {
        let ids: Vec<_> =
            (0..len).map(|_| (random.word() % model.vocab_size() as u64) as u32).collect();
        let mut session = model.session();
        let mut generation = session.generate(&ids, &Settings::default().max_new(TOKENS + 1))?;
        generation.next().context("no token was generated")??;
        let first = generation.stats();
        ensure!(
            generation.by_ref().collect::<Result<Vec<_>, _>>()?.len() == TOKENS,
            "the answer ended early"
        );
        let decode_s = generation.stats().elapsed_s - first.elapsed_s;
        if is_timed {
            let (prompt, decode) = (len as f64 / first.first_token_s, TOKENS as f64 / decode_s);
            println!(
                "{}",
                json!({ "prompt": len, "prompt_tok_s": prompt, "decode_tok_s": decode })
            );
        }
    }
    Ok(())
}
