//! What every drafter is.

use deltafin_model::{HiddenStates, Result, Saved};

/// One drafted token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DraftToken {
    /// The token, in the target's vocabulary.
    pub id: u32,
    /// The drafter's idea of the chance that it is right if those before it are. It need only rank
    /// drafts well, since it is calibrated against what happens.
    pub confidence: f32,
}

/// The seconds that a drafter expects to need.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Effort {
    /// Once, to read the tokens that it has not seen.
    pub backlog: f64,
    /// For the shortest draft, in each round.
    pub draft: f64,
}

impl Effort {
    /// From its [`backlog`](Self::backlog) and its [`drafted`](Self::draft).
    pub fn new(backlog: f64, draft: f64) -> Self {
        Self { backlog, draft }
    }
}

/// A call for a draft.
#[derive(Clone, Copy)]
pub struct DraftRequest<'a> {
    /// The prompt and the answer so far. The target has chosen the last token, and not yet read it.
    pub tokens: &'a [u32],
    /// The most draft tokens that can be used.
    pub limit: usize,
    pub(crate) appetite: &'a dyn Fn(&[DraftToken], f64) -> bool,
}

impl DraftRequest<'_> {
    /// For a drafter that pays for each draft token: whether it is worth going on, at `seconds` a draft token,
    /// when the last of `drafted` can be used only once there is another.
    pub fn wants_more(&self, drafted: &[DraftToken], seconds: f64) -> bool {
        drafted.len() <= self.limit && (self.appetite)(drafted, seconds)
    }
}

/// A source of draft tokens for one sequence. Nothing that it returns can change the output, and after
/// an error it is dropped with a warning.
pub trait Drafter: Send {
    /// What warnings and statistics call it.
    fn name(&self) -> &str;

    /// Drafts the tokens that come next. Between calls of [`begin`](Self::begin), the request's
    /// tokens only grow.
    fn propose(&mut self, request: DraftRequest<'_>) -> Result<Vec<DraftToken>>;

    /// A new answer starts, which may resemble `prediction`.
    fn begin(&mut self, _prompt: &[u32], _prediction: &[u32]) {}

    /// What a draft after `tokens` would cost. One that costs nothing is asked in every round.
    fn effort(&self, _tokens: &[u32]) -> Effort {
        Effort::default()
    }

    /// Whether it holds some of the target's memory, which a long context may need back.
    fn holds_memory(&self) -> bool {
        false
    }

    /// The target's layers that it reads. Only the first drafter that names any is served.
    fn hidden_layers(&self) -> &[usize] {
        &[]
    }

    /// Takes in those layers' sums, after every pass, whoever drafted for it.
    fn follow(&mut self, _hidden: &HiddenStates) -> Result<()> {
        Ok(())
    }

    /// A drafter like it for another sequence. One that gives none serves one sequence at a time.
    fn fork(&self) -> Option<Box<dyn Drafter>> {
        None
    }

    /// What it remembers of its sequence, if the prefix cache is to save and restore that with the
    /// model's state. Only the first drafter that has any is served.
    fn state(&mut self) -> Option<&mut dyn DrafterState> {
        None
    }
}

/// A drafter's memory of one sequence, in pages of 64 positions.
pub trait DrafterState {
    /// Differs between any two drafters whose pages could differ.
    fn fingerprint(&self) -> &str;

    /// The size of one page.
    fn page_bytes(&self) -> u64;

    /// How many positions it holds.
    fn positions(&self) -> usize;

    /// Page number `page`.
    fn save_page(&self, page: usize) -> Result<Vec<Saved>>;

    /// Goes on from the `len` positions that were saved as `pages`.
    fn restore(&mut self, len: usize, pages: &[&[Saved]]) -> Result<()>;

    /// The sequence goes on from a prefix for which it has no pages.
    fn miss_prefix(&mut self);
}

/// Moves a running average towards what was just seen.
pub(crate) fn blend(average: &mut f64, seen: f64) {
    *average += 0.25 * (seen - *average);
}
