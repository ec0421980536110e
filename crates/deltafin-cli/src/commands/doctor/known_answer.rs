//! What the real Kimi K3 is reported to compute. Only someone with its weights can run these.

use anyhow::{Result, bail};
use deltafin_model::{Family, Model, Settings, Step};

use crate::terminal::progress::Bar;

/// "The capital of France is", without a chat template.
const PROMPT: [u32; 5] = [1008, 10484, 318, 15383, 387];
/// " Paris. The Eiffel Tower is located in Paris. The Louvre Museum is also", from
/// gavamedia/deltafin with either spine.
const CONTINUATION: [u32; 17] = [
    17374, 13, 646, 606, 142957, 37092, 387, 7081, 306, 17374, 13, 646, 14715, 91527, 16575, 387,
    1280,
];
const PROBE: [u32; 5] = [3, 4, 5, 6, 7];
/// The largest logits after [`PROBE`], from kimi-k3-in-rust.
const TOP_LOGITS: [(u32, f32); 5] =
    [(2494, 15.022), (220, 12.809), (15, 12.730), (382, 12.639), (16, 12.300)];
/// Both engines differ from the released code in an epsilon, so their logits are close to ours, not
/// equal. These allowances are a judgement: they have not been tried on the real weights.
const LOGIT_ALLOWANCE: f32 = 0.5;
const NEAR_TIE: f32 = 0.25;

pub(super) fn run(model: &Model) -> Result<()> {
    if (model.family(), model.layers(), model.vocab_size()) != (Family::KimiK3, 93, 163_840) {
        bail!(
            "the known answers are those of the full Kimi K3, which this model is not; name it with --model"
        );
    }
    let _awake = deltafin_sys::process::keep_awake("Deltafin is checking a model");
    let verdicts = [continues(model, &PROMPT, &CONTINUATION)?, scores(model, &PROBE, &TOP_LOGITS)?];
    for (name, verdict) in ["17 tokens", "top logits"].iter().zip(&verdicts) {
        match verdict {
            Ok(note) => outln!("known:   {name}: passed, {note}")?,
            Err(note) => outln!("known:   {name}: FAILED, {note}")?,
        }
    }
    if verdicts.iter().any(Result::is_err) {
        bail!(
            "the model does not give Kimi K3's known answers; run `deltafin verify`, and report it if the files are sound"
        );
    }
    Ok(())
}

/// Passed or failed, and why.
type Verdict = Result<String, String>;

/// Generates up to `count` tokens greedily, while `judge` has no verdict on a token and its logits.
fn generate(
    model: &Model,
    prompt: &[u32],
    count: usize,
    judge: impl Fn(usize, u32, &[f32]) -> Option<Verdict>,
) -> Result<Verdict> {
    let (mut session, bar) = (model.session(), Bar::percent("Checking"));
    let mut generation = session.generate(prompt, &Settings::default().max_new(count))?;
    let mut index = 0;
    loop {
        match generation.step()? {
            Step::Token(token) => match judge(index, token, generation.logits()) {
                Some(verdict) => return Ok(verdict),
                None => index += 1,
            },
            Step::Done(_) => return Ok(Err(format!("it ended after {index} tokens"))),
            Step::Working { done, .. } => {
                bar.set(((index as f64 + done) * 100.0) as u64, 100 * count as u64);
            }
            _ => {}
        }
    }
}

fn continues(model: &Model, prompt: &[u32], expected: &[u32]) -> Result<Verdict> {
    generate(model, prompt, expected.len(), |index, token, logits| {
        let (wanted, number) = (expected[index], index + 1);
        if token == wanted {
            return (number == expected.len()).then(|| Ok("all equal".into()));
        }
        let lead = logits[token as usize] - logits[wanted as usize];
        let note = format!("token {number} is {token}, {lead:.3} ahead of the expected {wanted}");
        Some(if index > 0 && lead < NEAR_TIE { Ok(note + ", a near tie") } else { Err(note) })
    })
}

fn scores(model: &Model, prompt: &[u32], expected: &[(u32, f32)]) -> Result<Verdict> {
    generate(model, prompt, 1, |_, token, logits| {
        let gaps = expected.iter().map(|&(id, logit)| (logits[id as usize] - logit).abs());
        let (gap, wanted) = (gaps.max_by(f32::total_cmp)?, expected[0].0);
        let note =
            format!("the top id is {token} ({wanted} expected), and logits are within {gap:.3}");
        Some(if token == wanted && gap <= LOGIT_ALLOWANCE { Ok(note) } else { Err(note) })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checks_pass_a_models_own_answers_and_fail_others() {
        let model = Model::open(deltafin_tests::fixture("tiny-k3")).unwrap();
        let mut session = model.session();
        let mut generation = session.generate(&PROBE, &Settings::default().max_new(4)).unwrap();
        let first = generation.next().unwrap().unwrap();
        let logit = generation.logits()[first as usize];
        let mut ids: Vec<_> = [first].into_iter().chain(generation.map(Result::unwrap)).collect();

        assert_eq!(continues(&model, &PROBE, &ids).unwrap(), Ok("all equal".into()));
        assert!(scores(&model, &PROBE, &[(first, logit + 0.1)]).unwrap().is_ok());
        assert!(scores(&model, &PROBE, &[(first, logit + 1.0)]).unwrap().is_err());
        ids[2] ^= 1;
        assert!(continues(&model, &PROBE, &ids).unwrap().unwrap_err().starts_with("token 3 "));
        assert!(run(&model).unwrap_err().to_string().contains("full Kimi K3"));
    }
}
