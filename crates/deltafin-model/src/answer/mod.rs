//! One answer: its tokens, and which rows it needs computed next. Its owner runs the passes, for it
//! alone or for many answers together.

mod checking;

use deltafin_text::Parser;

use self::checking::Checking;
use crate::costs::most;
use crate::sampling::Counts;
use crate::stats::Recorder;
use crate::{Error, Feed, Model, Output, Pass, Result, Sequence, Settings, Stats, Taps};

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// The model chose a stop id.
    Eos,
    /// It reached [`Settings::max_new`].
    MaxNew,
    /// The context is full.
    ContextFull,
}

/// What one layer's router chose in one pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerRoutes {
    /// Counts this generation's passes from 0.
    pub pass: u64,
    /// The layer, from 0.
    pub layer: usize,
    /// Entries for each position.
    pub top_k: usize,
    /// The experts, position after position, best first.
    pub ids: Vec<u32>,
    /// Their weights.
    pub weights: Vec<f32>,
}

/// A prompt and the answer to it so far.
pub struct Answer {
    model: Model,
    settings: Settings,
    /// The sequence's tokens, then those that it has yet to take in.
    ids: Vec<u32>,
    prompt_len: usize,
    sequence: Option<Sequence>,
    /// While a pass has the sequence: where that pass's tokens start and end. Its drafts follow.
    lent: Option<(usize, usize)>,
    /// Where the rows start that lead to the next token.
    start: usize,
    logits: Vec<f32>,
    counts: Counts,
    /// Present while a thinking budget has yet to be enforced.
    thinking: Option<Parser>,
    /// Tokens that are due whatever the logits say, last first.
    forced: Vec<u32>,
    stop: Option<StopReason>,
    checking: Checking,
    routes: Vec<LayerRoutes>,
    recorder: Recorder,
}

impl Answer {
    /// Checks the prompt and the settings. Nothing is computed, and no memory is claimed.
    pub fn new(model: &Model, prompt: &[u32], settings: &Settings) -> Result<Self> {
        settings.check(model.vocab_size())?;
        model.check_ids(prompt)?;
        model.check_length(prompt.len())?;
        let tokenizer = settings.thinking_budget.and(model.0.tokenizer.as_ref());
        Ok(Self {
            thinking: tokenizer.map(|one| one.parser(&one.prompt(prompt.to_vec()))),
            recorder: Recorder::new(model.clone(), prompt.len()),
            stop: (settings.max_new == 0).then_some(StopReason::MaxNew),
            model: model.clone(),
            settings: settings.clone(),
            ids: prompt.to_vec(),
            prompt_len: prompt.len(),
            sequence: None,
            lent: None,
            start: 0,
            logits: Vec::new(),
            counts: Counts::default(),
            forced: Vec::new(),
            checking: Checking::default(),
            routes: Vec::new(),
        })
    }

    /// Goes on from `sequence`, which holds a prefix of the tokens. If it holds all of them,
    /// `logits` are those after the last.
    pub fn resume(&mut self, sequence: Sequence, logits: Option<Vec<f32>>) {
        self.start = sequence.len();
        self.recorder.found_cached(self.start);
        self.logits = logits.unwrap_or_default();
        self.sequence = Some(sequence);
    }

    /// Takes the place of an answer to the same prompt that has no token yet, in its pass too.
    pub fn take_over(&mut self, other: Self) {
        self.recorder.found_cached(other.computed());
        (self.sequence, self.lent, self.start) = (other.sequence, other.lent, other.start);
        (self.logits, self.checking) = (other.logits, other.checking);
    }

    /// Gives up the sequence, with every token that has been chosen but the last.
    pub(crate) fn take_sequence(&mut self) -> Option<Sequence> {
        self.settle();
        self.sequence.take()
    }

    /// Frees the copy of the recurrence that an interruption falls back to, so that a snapshot can
    /// have its room. Until a token has been computed, the next pass makes a new one.
    pub fn drop_mark(&mut self) {
        self.sequence.iter_mut().for_each(Sequence::drop_mark);
    }

    /// The sequence, unless a pass has it.
    pub fn sequence(&self) -> Option<&Sequence> {
        self.sequence.as_ref()
    }

    /// The prompt and the answer so far.
    pub fn tokens(&self) -> &[u32] {
        &self.ids
    }

    /// How many tokens have been chosen.
    pub fn generated(&self) -> usize {
        self.ids.len() - self.prompt_len
    }

    /// The tokens that finished passes have taken in.
    pub fn computed(&self) -> usize {
        self.sequence.as_ref().map(Sequence::len).or(self.lent.map(|(start, _)| start)).unwrap_or(0)
    }

    /// The tokens that are yet to be computed before the next can be chosen.
    pub fn waiting(&self) -> usize {
        self.ids.len() - self.computed()
    }

    /// Why it has ended, if it has.
    pub fn stop(&self) -> Option<StopReason> {
        self.stop
    }

    /// The logits that the latest token was chosen from.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// The routes since the last call, if [`Settings::trace_routes`] is on.
    pub fn take_routes(&mut self) -> Vec<LayerRoutes> {
        std::mem::take(&mut self.routes)
    }

    /// Counts and times so far.
    pub fn stats(&self) -> Stats {
        self.recorder.stats()
    }

    /// The bytes, beyond what it holds, that a pass over this many more tokens and drafts needs.
    pub fn needs(&self, tokens: usize, drafts: usize) -> u64 {
        let (costs, rows) = (&self.model.0.plan.costs, tokens + drafts);
        let needed = costs.sequence(self.computed() + rows, drafts)
            + costs.pass(rows, 1 + drafts)
            + Taps::bytes(&self.model, rows, self.checking.tapped.len());
        needed.saturating_sub(self.sequence.as_ref().map_or(0, Sequence::leased))
    }

    /// How many of the waiting tokens a pass can take in `room` bytes.
    pub fn tokens_that_fit(&self, room: u64) -> usize {
        most(self.waiting(), |tokens| self.needs(tokens, 0) <= room)
    }

    /// Lends the sequence to a pass over this many of the waiting tokens, and the drafts.
    pub fn feed(&mut self, tokens: usize) -> Feed {
        let start = self.computed();
        let end = start + tokens;
        let mut sequence = self.sequence.take().unwrap_or_else(|| self.model.sequence());
        if start <= self.prompt_len {
            // An interruption falls back to here, and so does a next prompt that words the answer anew.
            sequence.mark();
        }
        self.lent = Some((start, end));
        let Checking { drafts, tapped, .. } = &self.checking;
        Feed::ids(sequence, &[&self.ids[start..end], drafts].concat())
            .logits(usize::from(end == self.ids.len()) + drafts.len())
            .stage(drafts.len())
            .tap(tapped)
    }

    /// Notes the layer that `pass`, in which this is feed number `feed`, has just run. Returns how
    /// much of the way to the next token is done, from 0 to 1.
    pub fn note_layer(&mut self, pass: &Pass, feed: usize) -> f64 {
        self.recorder.work += pass.work;
        if let Some((ids, weights)) = pass.routes().filter(|_| self.settings.trace_routes) {
            let (top_k, rows) = (self.model.0.graph.outline().top_k, pass.rows_of(feed));
            let entries = rows.start * top_k..rows.end * top_k;
            self.routes.push(LayerRoutes {
                pass: self.recorder.passes(),
                layer: pass.layers_done() - 1,
                top_k,
                ids: ids[entries.clone()].to_vec(),
                weights: weights[entries].to_vec(),
            });
        }
        let (start, end) = self.lent.unwrap_or_default();
        let share = pass.layers_done() as f64 / self.model.layers() as f64;
        ((start - self.start) as f64 + (end - start) as f64 * share)
            / (self.ids.len() - self.start) as f64
    }

    /// Takes the sequence back from a finished pass.
    pub fn take_in(&mut self, output: Output) {
        let (start, end) = self.lent.take().unwrap_or_default();
        self.recorder.pass_ended(end - start, self.checking.drafts.len());
        self.logits = self.checking.take_in(output.logits, output.taps);
        self.sequence = Some(output.sequence);
    }

    /// Takes back what is left of the sequence from an abandoned pass, and forgets its drafts.
    pub fn take_back(&mut self, sequence: Option<Sequence>) {
        (self.sequence, self.lent) = (sequence, None);
        self.checking.drafts.clear();
        self.start = self.start.min(self.computed());
    }

    /// Chooses the token that is [ready](Self::has_token_ready), among those that `mask` leaves
    /// finite. A token that the thinking budget forces is not masked.
    pub fn choose(&mut self, mask: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<u32> {
        self.enter_accepted_row();
        let spent = self.settings.thinking_budget.is_some_and(|budget| self.generated() >= budget);
        if self.thinking.take_if(|parser| spent && parser.is_thinking()).is_some() {
            let closing = self.model.0.tokenizer.iter().flat_map(|one| one.end_thinking_ids());
            self.forced = closing.rev().copied().collect();
        }
        let token = match self.forced.pop() {
            Some(token) => token,
            None => self.sample(mask)?,
        };
        if let Some(parser) = &mut self.thinking {
            parser.push(token);
        }
        self.start = self.ids.len();
        self.ids.push(token);
        *self.counts.entry(token).or_default() += 1;
        self.recorder.token_chosen();
        self.stop = if self.model.stop_ids().contains(&token) {
            Some(StopReason::Eos)
        } else if self.generated() >= self.settings.max_new {
            Some(StopReason::MaxNew)
        } else {
            (self.ids.len() > self.model.max_context()).then_some(StopReason::ContextFull)
        };
        self.compare_with_draft(token)?;
        Ok(token)
    }

    fn sample(&self, mask: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<u32> {
        let mut logits = self.settings.adjusted(&self.logits, &self.counts);
        mask(&mut logits)?;
        if !logits.iter().any(|logit| logit.is_finite()) {
            return Err(Error::Invalid("the constraint allows no token; simplify it".into()));
        }
        Ok(self.settings.choose(&logits, self.ids.len()))
    }
}
