//! Drafted decoding against plain decoding, on the tiny models.

mod choosing;
mod memory;
mod models;
mod same_bits;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use deltafin_model::{Model, Result, Settings, Stats, Step, StopReason};
use deltafin_spec::{DraftLength, DraftRequest, DraftToken, Drafter, Drafters, Session};

static MODELS: LazyLock<[Model; 2]> = LazyLock::new(|| {
    ["tiny-k3", "tiny-granite-moe"].map(|name| Model::open(fixture(name)).unwrap())
});

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn copy_of(name: &str) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(fixture(name)).unwrap().map(|file| file.unwrap()) {
        std::fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
    }
    dir
}

/// Everything that drafting must not change.
#[derive(Debug, PartialEq)]
struct Answer {
    ids: Vec<u32>,
    logit_bits: Vec<Vec<u32>>,
    reason: StopReason,
    cached_tokens: usize,
}

/// Steps either kind of generation to its end.
macro_rules! finish {
    ($generation:expr) => {{
        let (mut generation, mut ids, mut logit_bits) = ($generation.unwrap(), vec![], vec![]);
        loop {
            match generation.step().unwrap() {
                Step::Token(id) => {
                    ids.push(id);
                    logit_bits.push(generation.logits().iter().map(|x| x.to_bits()).collect());
                }
                Step::Done(reason) => {
                    let stats = generation.stats();
                    break (
                        Answer { ids, logit_bits, reason, cached_tokens: stats.cached_tokens },
                        stats,
                    );
                }
                _ => {}
            }
        }
    }};
}

fn plain(session: &mut deltafin_model::Session, prompt: &[u32], settings: &Settings) -> Answer {
    finish!(session.generate(prompt, settings)).0
}

fn drafted(session: &mut Session, prompt: &[u32], settings: &Settings) -> (Answer, Stats) {
    finish!(session.generate(prompt, settings))
}

#[track_caller]
fn assert_same(found: &Answer, expected: &Answer) {
    assert_eq!(found.ids, expected.ids);
    assert_eq!((found.reason, found.cached_tokens), (expected.reason, expected.cached_tokens));
    assert!(found.logit_bits == expected.logit_bits, "the logits differ");
}

/// Guesses whatever a function of the position says.
struct Oracle<F>(F);

impl<F: FnMut(usize) -> DraftToken + Send> Drafter for Oracle<F> {
    fn name(&self) -> &str {
        "oracle"
    }

    /// It ignores the limit on purpose.
    fn propose(&mut self, request: DraftRequest<'_>) -> Result<Vec<DraftToken>> {
        Ok((request.tokens.len()..).take(250).map(&mut self.0).collect())
    }
}

/// A session whose drafter knows the prompt and its answer, and draft tokens 1 beyond them.
fn all_knowing(model: &Model, tokens: Vec<u32>, length: DraftLength) -> Session {
    let proposal =
        move |at| DraftToken { id: tokens.get(at).copied().unwrap_or(1), confidence: 0.9 };
    Session::new(model, Drafters::default().with(Oracle(proposal)).draft_length(length))
}
