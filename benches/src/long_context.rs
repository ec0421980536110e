//! K3.1 against K3 in a long context, on slices of synthetic weights: four layers at real width, of
//! which one is MLA, with 256 experts each and an int8 spine.

use std::convert::Infallible;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use deltafin_model::internal::PAGE;
use deltafin_model::{Builder, Device, Feed, Model, Saved, Sequence, Settings, Spine};
use deltafin_storage::store::DriveOptions;
use deltafin_storage::synthetic::{self, Random, Scratch, Shape};
use serde_json::{Value, json};

use crate::spread;

const MODELS: [(&str, Shape); 2] = [("K3", Shape::K3), ("K3.1", Shape::K31)];
const SHORT: usize = 2_000;
const LONG: usize = 32_000;
/// Holds the experts of a few tokens.
const DECODE_CACHE: u64 = 3 << 30;

/// Each model's rate of decoding after a short and a long context. `work` needs 3.3 GB.
///
/// One token is computed again and again, so that its experts are in memory. The two contexts take
/// turns.
pub fn decode(work: &Path, device: Device) -> Result<Value> {
    const WARM_UP: usize = 10;
    const RUNS: usize = 31;
    let limited = |builder: Builder<'static>| builder.device(device).expert_cache(DECODE_CACHE);
    each_model(work, limited, |model| {
        let mut sequences = vec![with_context(model, SHORT)?, with_context(model, LONG)?];
        let mut rates = [Vec::new(), Vec::new()];
        for _ in 0..WARM_UP + RUNS {
            for rates in &mut rates {
                let sequence = sequences.remove(0);
                let (len, start) = (sequence.len(), Instant::now());
                let mut sequence = feed(model, sequence, &[5])?;
                rates.push(1.0 / start.elapsed().as_secs_f64());
                sequence.rewind(len);
                anyhow::ensure!(sequence.len() == len, "the context was lost");
                sequences.push(sequence);
            }
        }
        let [after_short, after_long] = rates.map(|mut rates| spread(rates.split_off(WARM_UP)));
        let median = |rates: &Value| rates["median"].as_f64().context("a rate is not finite");
        Ok(json!({
            format!("tok_s_after_{SHORT}"): after_short,
            format!("tok_s_after_{LONG}"): after_long,
            "long_over_short": median(&after_long)? / median(&after_short)?,
        }))
    })
}

/// Each model's rate over a long prompt, after a first one that brings the experts in.
pub fn prompt(work: &Path, device: Device) -> Result<Value> {
    const RUNS: usize = 5;
    each_model(
        work,
        |builder| builder.device(device),
        |model| {
            let (mut random, mut rates) = (Random(7), Vec::new());
            for _ in 0..=RUNS {
                let id = |_| (random.word() % model.vocab_size() as u64) as u32;
                let (ids, mut session) = ((0..LONG).map(id).collect::<Vec<_>>(), model.session());
                let mut generation = session.generate(&ids, &Settings::default().max_new(1))?;
                generation.next().context("no token was generated")??;
                rates.push(LONG as f64 / generation.stats().first_token_s);
            }
            Ok(json!({ format!("prompt_of_{LONG}_tok_s"): spread(rates.split_off(1)) }))
        },
    )
}

fn each_model(
    work: &Path,
    configure: impl Fn(Builder<'static>) -> Builder<'static>,
    measure: impl Fn(&Model) -> Result<Value>,
) -> Result<Value> {
    let mut results = json!({});
    for (name, mut shape) in MODELS {
        (shape.layers, shape.experts, shape.vocab) = (4, 256, 8192);
        let dir = tempfile::tempdir_in(work)?;
        std::fs::write(dir.path().join("config.json"), shape.config().to_string())?;
        let drives = synthetic::survey(&[DriveOptions::new(dir.path())], 0)?;
        let scratch = Scratch::write(&shape, dir.path(), &drives, &|_, _| ())?;
        let builder = Model::builder(&dir).weights(scratch.weights().clone()).spine(Spine::Int8);
        let model = configure(builder).open()?;
        results["device"] = format!("{:?}", model.plan().device).into();
        results[name] = measure(&model)?;
    }
    Ok(results)
}

fn feed(model: &Model, sequence: Sequence, ids: &[u32]) -> Result<Sequence> {
    Ok(model.pass([Feed::ids(sequence, ids)]).finish()?.remove(0).sequence)
}

/// A sequence whose attention caches hold `len` positions of random values. A real prompt of that length
/// would take a CPU an hour, and the choice among random keys is as scattered as any can be.
fn with_context(model: &Model, len: usize) -> Result<Sequence> {
    let (start, mut random) = (feed(model, model.sequence(), &[5])?, Random(3));
    let like = start.save_page(0)?;
    let mut random_like = |part: &Saved| {
        let Ok(saved) = Saved::new(part.floats().len(), |floats| {
            floats.fill_with(|| random.unit());
            Ok::<_, Infallible>(())
        });
        saved
    };
    let page = |_| like.iter().map(&mut random_like).collect();
    let pages: Vec<Vec<_>> = (0..len.div_ceil(PAGE)).map(page).collect();
    let pages: Vec<_> = pages.iter().map(Vec::as_slice).collect();
    let mut sequence = model.restore(len, &pages, &start.save_recurrence()?)?;
    sequence.set_rollback_point();
    Ok(sequence)
}
