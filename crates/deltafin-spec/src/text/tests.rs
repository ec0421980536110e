//! The traps at the boundary between two tokenizers. Tiny K3's is the target's and tiny Qwen3's
//! the drafter's.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

const END_OF_TEXT: u32 = 560;
const PADDING: u32 = 570;

/// Writes `text` with the longest tokens that fit, once it has been given a start of it.
struct Script {
    own: Tokenizer,
    text: Vec<u8>,
    /// What it writes where it has nothing to write.
    end: u32,
    given: Arc<Mutex<Vec<Vec<u32>>>>,
}

impl Writer for Script {
    fn logits(&mut self, ids: &[u32], rows: usize) -> Result<Vec<Vec<f32>>> {
        self.given.lock().unwrap().push(ids.to_vec());
        let after = |count: usize| {
            let bytes = ids[..count].iter().flat_map(|&id| self.own.token_bytes(id).unwrap());
            let rest = self.text.strip_prefix(&bytes.copied().collect::<Vec<_>>()[..]);
            let score = |id| match self.own.text_bytes(id) {
                Some(bytes) if rest.is_some_and(|rest| rest.starts_with(bytes)) => bytes.len() + 1,
                _ => usize::from(id == self.end),
            };
            (0..576).map(|id| 20.0 * score(id) as f32).collect()
        };
        Ok((ids.len() + 1 - rows..=ids.len()).map(after).collect())
    }

    fn pace(&self) -> [f64; 2] {
        [1.0; 2]
    }
}

struct Pair {
    drafter: TextDrafter,
    target: Tokenizer,
    given: Arc<Mutex<Vec<Vec<u32>>>>,
}

impl Pair {
    fn new(text: impl AsRef<[u8]>) -> Self {
        Self::with(text.as_ref(), END_OF_TEXT, 2048)
    }

    fn with(text: &[u8], end: u32, context: usize) -> Self {
        let [target, own] =
            ["tiny-k3", "tiny-qwen3"].map(|name| Tokenizer::open(fixture(name)).unwrap());
        let given = Arc::default();
        let script =
            Script { own: own.clone(), text: text.to_vec(), end, given: Arc::clone(&given) };
        Self {
            drafter: TextDrafter::new(target.clone(), own, Box::new(script), context),
            target,
            given,
        }
    }

    /// The target's tokens with exactly these bytes.
    fn ids(&self, tokens: &[impl AsRef<[u8]>]) -> Vec<u32> {
        let find =
            |bytes| (0..1024).find(|&id| self.target.token_bytes(id) == Some(bytes)).unwrap();
        tokens.iter().map(|token| find(token.as_ref())).collect()
    }

    fn draft(&mut self, tokens: &[u32], limit: usize) -> Vec<u32> {
        let drafted = self.drafter.propose(DraftRequest { tokens, limit, appetite: &|_, _| true });
        drafted.unwrap().iter().map(|proposal| proposal.id).collect()
    }

    #[track_caller]
    fn assert_drafts(&mut self, history: &[&str], limit: usize, expected: &[&str]) {
        assert_eq!(self.draft(&self.ids(history), limit), self.ids(expected));
    }

    fn last_given(&self) -> Vec<u32> {
        self.given.lock().unwrap().last().unwrap().clone()
    }
}

#[test]
fn new_text_does_not_merge_with_the_last_committed_token() {
    let mut pair = Pair::new("end.\n\nThe");
    assert_eq!(pair.target.encode(".\n\n").unwrap().len(), 1);
    pair.assert_drafts(&["end", "."], 8, &["\n\n", "The"]);
}

#[test]
fn a_history_that_would_encode_another_way_is_still_continued() {
    Pair::new("a\n\nThe time").assert_drafts(&["a", "\n", "\n"], 8, &["The", " time"]);
}

#[test]
fn a_history_that_ends_inside_a_token_of_the_drafter_is_healed() {
    let mut pair = Pair::new("The help are");
    pair.assert_drafts(&["The", " h"], 8, &["el", "p", " are"]);
    assert_eq!(pair.last_given(), pair.drafter.own.encode("The help are").unwrap());
}

#[test]
fn a_draft_never_ends_inside_a_token_of_the_target() {
    for limit in 1..4 {
        let mut pair = Pair::new("The weather including celsius city");
        let whole = pair.target.encode(" weather including celsius city").unwrap();
        let draft = pair.draft(&pair.ids(&["The"]), limit);
        assert!(
            whole.starts_with(&draft) && !draft.is_empty(),
            "{draft:?} is not a start of {whole:?}"
        );
    }
    let mut pair = Pair::new("The 123");
    let tokens = pair.ids(&["The", " "]);
    let cut_after_12 =
        |drafted: &[DraftToken], _| drafted[0].id != pair.target.encode("12").unwrap()[0];
    let request = DraftRequest { tokens: &tokens, limit: 8, appetite: &cut_after_12 };
    assert!(pair.drafter.propose(request).unwrap().is_empty());
}

#[test]
fn the_budget_counts_the_targets_tokens_where_digits_are_grouped_differently() {
    Pair::new("x=123,777,000,1").assert_drafts(&["x", "="], 5, &["123", ",", "777", ",", "000"]);
}

#[test]
fn a_character_is_never_cut_or_replaced() {
    let mut pair = Pair::new("a🦀 the");
    let crab = pair.target.encode("a🦀").unwrap();
    assert!(pair.draft(&crab[..2], 8).is_empty() && pair.given.lock().unwrap().is_empty());
    assert_eq!(pair.draft(&crab, 8), pair.ids(&[" the"]), "only that round is skipped");

    Pair::new(b"The time\xf0\x9f\xa6").assert_drafts(&["The"], 8, &[" time"]);
    let mut pair = Pair::new("The time is");
    let stray_byte = pair.ids(&[&b"The"[..], b"\xff", b" time"]);
    assert_eq!(pair.draft(&stray_byte, 8), pair.ids(&[" is"]));
}

#[test]
fn what_the_drafters_tokenizer_alters_stays_out_of_the_draft() {
    // The drafter's NFC step joins the letter and its accent.
    Pair::new("The caf\u{e9} is").assert_drafts(
        &["The", " c", "a", "f", "e", "\u{301}"],
        8,
        &[" is"],
    );
}

#[test]
fn control_tokens_neither_reach_the_drafter_nor_come_from_it() {
    let mut pair = Pair::new("\nuser\n<|im_end|> <|open|>");
    let tokens = [
        &pair.ids(&["<|open|>", "user", "<|sep|>"])[..],
        &pair.target.encode("<|im_end|>").unwrap(),
    ]
    .concat();
    let draft = pair.draft(&tokens, 16);
    assert_eq!(pair.target.decode(&draft).unwrap(), " <|open|>");
    assert!(draft.iter().all(|&id| pair.target.text_bytes(id).is_some()));
    assert!(pair.last_given().iter().all(|&id| id < END_OF_TEXT));

    Pair::with(b"The time", PADDING, 2048).assert_drafts(&["The"], 8, &[" time"]);
}

#[test]
fn a_long_history_is_read_through_a_window_that_moves_seldom() {
    let text: String = (0..150).map(|n| format!("The time is {n} and the weather 世界 ")).collect();
    let mut pair = Pair::with(b"", END_OF_TEXT, 400);
    let tokens = pair.target.encode(&text).unwrap();
    let (mut moves, mut before) = (0, Vec::new());
    for len in 1000..1500 {
        pair.draft(&tokens[..len], 4);
        let given = pair.last_given();
        assert!((100..=300).contains(&given.len()), "{}", given.len());
        moves += usize::from(!given.starts_with(&before[..before.len().saturating_sub(8)]));
        before = given;
    }
    assert!((1..12).contains(&moves), "{moves}");
    let read = pair.drafter.own.decode(&before).unwrap();
    assert!(
        pair.target.decode(&tokens[..1499]).unwrap().trim_end_matches('\u{fffd}').ends_with(&read)
    );
}

#[test]
fn the_cache_is_kept_between_rounds_and_gives_the_logits_of_a_fresh_start() {
    let target = Model::open(fixture("tiny-k3")).unwrap();
    let open =
        || ModelWriter::new(DraftModel::open(&target, &fixture("tiny-qwen3")).unwrap()).unwrap();
    let (mut writer, mut ids) = (open(), (1..300).collect::<Vec<_>>());
    writer.logits(&ids, 2).unwrap();
    ids.truncate(295);
    ids.extend([7, 8, 9]);
    assert_eq!(writer.reusable(&ids, 2), 295);
    assert_eq!(writer.logits(&ids, 2).unwrap(), open().logits(&ids, 2).unwrap());
}
