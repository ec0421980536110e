//! Generating tokens, and keeping the state for the next prompt.

mod checking;

use deltafin_text::Parser;

use self::checking::Checking;
use crate::costs::most;
use crate::stats::Recorder;
use crate::{Error, Feed, Model, Pass, Result, Sequence, Settings, Stats, Taps};

/// One sequence and its tokens. A prompt that starts as the last one and its answer did computes
/// only what is new, and gives the bits of a fresh run.
pub struct Session {
    model: Model,
    /// Absent while a pass has it.
    sequence: Option<Sequence>,
    /// The sequence's tokens, then those that it has yet to take in.
    ids: Vec<u32>,
    /// The latest prompt's length and the logits after it, for answering it again.
    prompt_end: Option<(usize, Vec<f32>)>,
}

/// What one [`Generation::step`] did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Step {
    /// Ran a layer.
    Working {
        /// How much of the prompt, or of the next token, is computed: from 0 to 1.
        done: f64,
    },
    /// Chose a token. A stop id is reported like any other, and ends the generation.
    Token(u32),
    /// Nothing is left to do.
    Done(StopReason),
}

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

/// An answer in progress: an iterator over its tokens. Dropping it interrupts it, and leaves the
/// session usable.
pub struct Generation<'a> {
    session: &'a mut Session,
    settings: Settings,
    prompt_len: usize,
    /// The pass under way, and the position at which its tokens end and its drafts start.
    pass: Option<(Pass, usize)>,
    /// Where the rows start that lead to the next token.
    start: usize,
    logits: Vec<f32>,
    /// Present while a thinking budget has yet to be enforced.
    thinking: Option<Parser>,
    /// Tokens that are due whatever the logits say, last first.
    forced: Vec<u32>,
    stop: Option<StopReason>,
    failed: bool,
    checking: Checking,
    routes: Vec<LayerRoutes>,
    recorder: Recorder,
}

impl Session {
    pub(crate) fn new(model: Model) -> Self {
        Self { model, sequence: None, ids: Vec::new(), prompt_end: None }
    }

    /// Starts continuing `prompt`. The work is done as the result is stepped or iterated.
    pub fn generate(&mut self, prompt: &[u32], settings: &Settings) -> Result<Generation<'_>> {
        settings.check()?;
        self.model.check_ids(prompt)?;
        self.model.check_length(prompt.len())?;

        let shared = self.ids.iter().zip(prompt).take_while(|(old, new)| old == new).count();
        let known =
            self.prompt_end.take().filter(|(len, _)| *len == shared && shared == prompt.len());
        let keep = shared.min(prompt.len() - usize::from(known.is_none()));
        let start = self.sequence.as_mut().map_or(0, |sequence| sequence.rewind(keep));
        self.ids = prompt.to_vec();

        let tokenizer = settings.thinking_budget.and(self.model.0.tokenizer.as_ref());
        Ok(Generation {
            thinking: tokenizer
                .map(|tokenizer| tokenizer.parser(&tokenizer.prompt(prompt.to_vec()))),
            recorder: Recorder::new(self.model.clone(), prompt.len(), start),
            logits: known.map(|(_, logits)| logits).unwrap_or_default(),
            stop: (settings.max_new == 0).then_some(StopReason::MaxNew),
            settings: settings.clone(),
            prompt_len: prompt.len(),
            session: self,
            start,
            pass: None,
            forced: Vec::new(),
            failed: false,
            checking: Checking::default(),
            routes: Vec::new(),
        })
    }

    fn computed(&self) -> usize {
        self.sequence.as_ref().map_or(0, Sequence::len)
    }
}

impl Generation<'_> {
    /// Runs one layer or chooses one token, so that the caller can show progress and stop early.
    pub fn step(&mut self) -> Result<Step> {
        if self.failed {
            return Err(Error::Invalid("this generation has failed; start another".into()));
        }
        if let Some(reason) = self.stop {
            return Ok(Step::Done(reason));
        }
        let step = match self.has_token_ready() {
            true => self.choose().map(Step::Token),
            false => self.compute().or_else(|error| self.retry_without_drafts(error)),
        };
        step.inspect_err(|_| self.failed = true)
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

    fn compute(&mut self) -> Result<Step> {
        let (pass, end) = match &mut self.pass {
            Some(running) => running,
            None => {
                let started = self.start_pass();
                self.pass.insert(started)
            }
        };
        let layer = pass.layers_done();
        pass.advance()?;
        self.recorder.work += std::mem::take(&mut pass.work);
        if let Some((ids, weights)) = pass.routes().filter(|_| self.settings.trace_routes) {
            let (pass, top_k) =
                (self.recorder.passes(), self.session.model.0.graph.outline().top_k);
            self.routes.push(LayerRoutes {
                pass,
                layer,
                top_k,
                ids: ids.to_vec(),
                weights: weights.to_vec(),
            });
        }

        let drafts = self.checking.drafts.len();
        let rows = pass.rows() - drafts;
        let to_come =
            rows as f64 * (1.0 - pass.layers_done() as f64 / self.session.model.layers() as f64);
        let done =
            ((*end - self.start) as f64 - to_come) / (self.session.ids.len() - self.start) as f64;
        if let Some((pass, _)) = self.pass.take_if(|(pass, _)| pass.is_done()) {
            for output in pass.finish()? {
                self.session.sequence = Some(output.sequence);
                self.logits = self.checking.take_in(output.logits, output.taps);
            }
            self.recorder.pass_ended(rows + drafts, drafts);
        }
        Ok(Step::Working { done })
    }

    /// A pass over as many of the waiting tokens as memory allows, since each pass of a long prompt
    /// reads nearly every expert. Also returns where they end.
    fn start_pass(&mut self) -> (Pass, usize) {
        let start = self.session.computed();
        let end = start + most(self.session.ids.len() - start, |rows| self.fits(rows, 0)).max(1);
        let Session { model, sequence, ids, .. } = &mut *self.session;
        let mut sequence = sequence.take().unwrap_or_else(|| model.sequence());
        if start <= self.prompt_len {
            // An interruption falls back to here, and so does a next prompt that words the answer anew.
            sequence.mark();
        }
        let Checking { drafts, tapped, .. } = &self.checking;
        let feed = Feed::ids(sequence, &[&ids[start..end], drafts].concat())
            .logits(usize::from(end == ids.len()) + drafts.len())
            .stage(drafts.len())
            .tap(tapped);
        (model.pass([feed]), end)
    }

    /// Whether memory allows a pass over this many more tokens and drafts.
    fn fits(&self, tokens: usize, drafts: usize) -> bool {
        let (Session { model, sequence, .. }, rows) = (&*self.session, tokens + drafts);
        let costs = &model.0.plan.costs;
        let needed = costs.sequence(self.session.computed() + rows, drafts)
            + costs.pass(rows, 1 + drafts)
            + Taps::bytes(model, rows, self.checking.tapped.len());
        needed <= model.0.ledger.free() + sequence.as_ref().map_or(0, Sequence::leased)
    }

    fn choose(&mut self) -> Result<u32> {
        self.enter_accepted_row();
        let Session { model, ids, prompt_end, .. } = &mut *self.session;
        let generated = ids.len() - self.prompt_len;
        if generated == 0 {
            *prompt_end = Some((self.prompt_len, self.logits.clone()));
        }
        let spent = self.settings.thinking_budget.is_some_and(|budget| generated >= budget);
        if self.thinking.take_if(|parser| spent && parser.is_thinking()).is_some() {
            let closing =
                model.0.tokenizer.iter().flat_map(|tokenizer| tokenizer.end_thinking_ids());
            self.forced = closing.rev().copied().collect();
        }
        let token =
            self.forced.pop().unwrap_or_else(|| self.settings.choose(&self.logits, ids.len()));
        if let Some(parser) = &mut self.thinking {
            parser.push(token);
        }
        self.start = ids.len();
        ids.push(token);
        self.recorder.token_chosen();
        self.stop = if model.stop_ids().contains(&token) {
            Some(StopReason::Eos)
        } else if generated + 1 >= self.settings.max_new {
            Some(StopReason::MaxNew)
        } else {
            (ids.len() > model.max_context()).then_some(StopReason::ContextFull)
        };
        self.compare_with_draft(token)?;
        Ok(token)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        while !self.failed {
            match self.step() {
                Ok(Step::Working { .. }) => {}
                Ok(Step::Token(token)) => return Some(Ok(token)),
                Ok(Step::Done(_)) => break,
                Err(error) => return Some(Err(error)),
            }
        }
        None
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        if let Some((pass, _)) = self.pass.take() {
            self.session.sequence = pass.abandon().pop();
        }
        // A sequence that cannot be committed is dropped, and the next prompt computes it again.
        _ = self.commit();
    }
}
