//! DSpark and the text drafter beside tiny K3.

use std::path::Path;
use std::sync::{Arc, Mutex};

use deltafin_model::{DSpark, Feed, HiddenStates, Model, Result, Settings, Spine};
use deltafin_spec::{
    DSparkDrafter, DraftLength, DraftRequest, DraftToken, Drafter, Drafters, Session, TextDrafter,
};

use crate::{MODELS, Oracle, assert_same, copy_of, drafted, fixture, plain};

/// Makes one value of a BF16 tensor not a number.
pub(crate) fn spoil(file: &Path, tensor: &str, index: usize) {
    let mut bytes = std::fs::read(file).unwrap();
    let header = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let tensors: serde_json::Value = serde_json::from_slice(&bytes[8..header]).unwrap();
    let start = header + tensors[tensor]["data_offsets"][0].as_u64().unwrap() as usize;
    bytes[start + 2 * index..][..2].fill(0xff);
    std::fs::write(file, bytes).unwrap();
}

fn dspark(model: &Model) -> DSpark {
    DSpark::open(model, &fixture("tiny-dspark"), Spine::Auto).unwrap()
}

/// Each history that a drafter was asked about, and its answer.
type Log = Arc<Mutex<Vec<(Vec<u32>, Vec<DraftToken>)>>>;

struct Logged(DSparkDrafter, Log);

impl Drafter for Logged {
    fn name(&self) -> &str {
        "logged"
    }

    fn propose(&mut self, request: DraftRequest<'_>) -> Result<Vec<DraftToken>> {
        let drafted = self.0.propose(request)?;
        self.1.lock().unwrap().push((request.tokens.to_vec(), drafted.clone()));
        Ok(drafted)
    }

    fn hidden_layers(&self) -> &[usize] {
        self.0.hidden_layers()
    }

    fn follow(&mut self, hidden: &HiddenStates) -> Result<()> {
        self.0.follow(hidden)
    }
}

#[test]
fn dspark_follows_long_prompts_other_drafts_interruptions_and_reused_prefixes() {
    let (model, settings, log) = (&MODELS[0], Settings::default().max_new(10), Log::default());
    let (dspark, prompt) = (dspark(model), (0..300).collect::<Vec<_>>());
    let first = plain(&mut model.session(), &prompt, &settings);
    let whole = [&prompt[..], &first.ids].concat();
    let truth = whole.clone();
    let mostly_right = move |at: usize| DraftToken {
        id: truth.get(at).copied().filter(|_| !at.is_multiple_of(4)).unwrap_or(1),
        confidence: 0.99,
    };
    let drafters = Drafters::default()
        .with(Logged(DSparkDrafter::new(&dspark), log.clone()))
        .with(Oracle(mostly_right));
    let mut session = Session::new(model, drafters.draft_length(DraftLength::Fixed(5)));

    let (answer, stats) = drafted(&mut session, &prompt, &settings);
    assert_same(&answer, &first);
    assert!(stats.drafts_accepted > 0 && stats.drafts_proposed > stats.drafts_accepted);
    let next_turn = [&whole[..], &[9, 9]].concat();
    let mut interrupted = session.generate(&next_turn, &settings).unwrap();
    (0..17).for_each(|_| _ = interrupted.step().unwrap());
    drop(interrupted);
    for (prompt, cached) in [(&next_turn[..], 312), (&next_turn, 312), (&[5, 6], 0)] {
        assert_eq!(drafted(&mut session, prompt, &settings).0.cached_tokens, cached);
    }

    let log = log.lock().unwrap();
    assert!(log.len() > 20);
    for (tokens, drafted) in log.iter().step_by(3) {
        let (anchor, read) = tokens.split_last().unwrap();
        let outputs = model
            .pass([Feed::ids(model.sequence(), read).capture_hidden(dspark.hidden_layers())])
            .finish();
        let mut fresh = dspark.cache();
        fresh.append(outputs.unwrap()[0].hidden.as_ref().unwrap()).unwrap();
        let found: Vec<_> =
            drafted.iter().map(|proposal| (proposal.id, proposal.confidence)).collect();
        assert_eq!(found, fresh.propose(*anchor, found.len().max(1)).unwrap());
    }
}

#[test]
fn dspark_and_the_text_drafter_draft_for_k3_and_change_nothing() {
    let model = &MODELS[0];
    let prompt = model.tokenizer().unwrap().encode("The capital of France is").unwrap();
    for temperature in [0.0, 0.9] {
        let settings = Settings::default().max_new(24).temperature(temperature);
        let text = TextDrafter::open(model, &fixture("tiny-qwen3")).unwrap();
        for drafters in [
            Drafters::default().with(DSparkDrafter::new(&dspark(model))),
            Drafters::default().with(text),
        ] {
            let mut session = Session::new(model, drafters.draft_length(DraftLength::Eager));
            let (answer, stats) = drafted(&mut session, &prompt, &settings);
            assert_same(&answer, &plain(&mut model.session(), &prompt, &settings));
            assert!(stats.drafts_proposed > 0 && stats.time.drafting_s > 0.0);
        }
    }
}

#[test]
fn dspark_keeps_quiet_beyond_its_context_limit() {
    let drafter = DSparkDrafter::new(&dspark(&MODELS[0])).max_context(5);
    let mut session = Session::new(
        &MODELS[0],
        Drafters::default().with(drafter).draft_length(DraftLength::Eager),
    );
    let stats = drafted(&mut session, &[1, 2, 3], &Settings::default().max_new(12)).1;
    assert_eq!(stats.verify_passes, 2);
}

#[test]
fn a_drafter_that_is_missing_or_turns_out_damaged_is_dropped() {
    let (model, settings, dir) =
        (&MODELS[0], Settings::default().max_new(6), copy_of("tiny-dspark"));
    spoil(&dir.path().join("model.safetensors"), "layers.2.mlp.up_proj.weight", 5);
    let damaged = DSpark::open(model, dir.path(), Spine::Bf16).unwrap();
    for folder in [dir.path().join("nothing"), fixture("tiny-granite-moe")] {
        assert!(TextDrafter::open(model, &folder).is_err());
    }
    let drafters =
        Drafters::default().with(DSparkDrafter::new(&damaged)).draft_length(DraftLength::Eager);
    let (answer, stats) = drafted(&mut Session::new(model, drafters), &[1, 2], &settings);
    assert_same(&answer, &plain(&mut model.session(), &[1, 2], &settings));
    assert_eq!(stats.drafts_proposed, 0);
}
