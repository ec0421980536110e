//! One answer to a request, from the queue to its last event.

use std::time::Duration;

use deltafin_model::internal::{Answer, Lease};
use deltafin_model::text::{Constraint, FinishReason};
use deltafin_model::{DSparkCache, Model, Output, Pass, Result, StopReason};
use deltafin_spec::{Draft, Drafters};

use crate::client::Line;
use crate::reader::Reader;
use crate::request::Input;
use crate::{Event, Outcome, Request, Token, logprobs};

/// No snapshot is taken within this many tokens after another: an answer's last leaves out the stop id.
const NEAR: usize = 2;

/// What a request asks of one answer, once it has been checked.
pub(crate) struct Order {
    answer: Answer,
    brief: Brief,
}

struct Brief {
    reader: Reader,
    constraint: Option<Constraint>,
    prediction: Vec<u32>,
    logprobs: Option<usize>,
    watches_layers: bool,
    landmarks: Vec<usize>,
}

pub(crate) struct Job {
    /// Older jobs have lower ones.
    pub(crate) age: (u64, usize),
    pub(crate) line: Line,
    pub(crate) answer: Answer,
    brief: Brief,
    reasoning_tokens: usize,
    /// Empty while it is in the queue.
    pub(crate) drafters: Drafters,
    pub(crate) draft: Draft,
    pub(crate) keeping: Keeping,
    /// The job whose snapshot it has waited for.
    pub(crate) leader: Option<(u64, usize)>,
    /// It was in a pass that failed, so its next has no other rows and no drafts.
    pub(crate) is_suspect: bool,
}

/// The lengths at which a pass saves the state, ascending, and the memory for that.
#[derive(Default)]
pub(crate) struct Keeping {
    pub(crate) lengths: Vec<usize>,
    pub(crate) _memory: Option<Lease>,
}

/// What a job that has ended leaves behind.
pub(crate) struct Remains {
    pub(crate) answer: Answer,
    pub(crate) dspark: Option<DSparkCache>,
    pub(crate) keeping: Keeping,
}

impl Order {
    pub(crate) fn new(model: &Model, request: &Request, choice: usize) -> Result<Self> {
        let ids = request.input.ids();
        let answer = Answer::new(model, ids, &request.settings.for_choice(choice))?;
        let landmarks = match &request.input {
            Input::Chat(prompt) => by_worth(prompt.boundaries()),
            // A text that goes on may spell its last token anew.
            Input::Raw(_) => vec![ids.len() - 1],
        };
        let brief = Brief {
            reader: Reader::new(model, &request.input, &request.stop)?,
            constraint: request.constraint.clone(),
            prediction: request.prediction.clone(),
            logprobs: request.logprobs,
            watches_layers: request.watches_layers,
            landmarks,
        };
        Ok(Self { answer, brief })
    }
}

/// The ends of messages, those first from which a later prompt is likeliest to go on: the last two
/// for the next turn and an edit, the first two for a shared system prompt, then the latest.
fn by_worth(boundaries: &[usize]) -> Vec<usize> {
    let (earlier, last) = boundaries.split_at(boundaries.len().saturating_sub(2));
    let (first, middle) = earlier.split_at(earlier.len().min(2));
    last.iter().rev().chain(first).chain(middle.iter().rev()).copied().collect()
}

impl Job {
    pub(crate) fn new(request: u64, Order { answer, brief }: Order, line: Line) -> Self {
        let (drafters, draft, keeping) = Default::default();
        Self {
            age: (request, line.choice),
            line,
            answer,
            brief,
            reasoning_tokens: 0,
            drafters,
            draft,
            keeping,
            leader: None,
            is_suspect: false,
        }
    }

    /// Whether its prompt has yet to be computed to the end.
    pub(crate) fn is_prefilling(&self) -> bool {
        self.answer.generated() == 0 && self.answer.waiting() > 0
    }

    /// The lengths within the prompt that deserve a snapshot and are still to come, best first.
    pub(crate) fn landmarks(&self) -> impl Iterator<Item = usize> {
        let near = if self.answer.computed() > 0 { NEAR } else { 0 };
        let ahead = self.answer.computed() + near + 1..self.answer.tokens().len();
        self.brief.landmarks.iter().copied().filter(move |len| ahead.contains(len))
    }

    /// Ranks it just after the end of the last message.
    pub(crate) fn add_landmark(&mut self, len: usize) {
        let landmarks = &mut self.brief.landmarks;
        if !landmarks.contains(&len) {
            landmarks.insert(landmarks.len().min(1), len);
        }
    }

    /// Leaves the queue, with the answer's sequence in place.
    pub(crate) fn begin(&mut self, mut drafters: Drafters, dspark: Option<DSparkCache>) {
        drafters.begin(self.answer.tokens(), &self.brief.prediction);
        if let Some(drafter) = drafters.dspark() {
            drafter.cache = dspark;
        }
        self.answer.tap(drafters.taps());
        self.drafters = drafters;
        self.line.start(self.answer.tokens().len(), self.answer.computed());
    }

    /// Notes the layer that its pass has run, in which it has `share` of the time.
    pub(crate) fn note_layer(&mut self, pass: &Pass, feed: usize, took: Duration, share: u32) {
        let done = self.answer.note_layer(pass, feed) as f32;
        self.drafters.target_worked(took / share);
        if self.is_prefilling() {
            self.line.send(Event::Prefill { done });
        }
        let routes = self.answer.take_routes();
        if self.brief.watches_layers {
            self.line.send(Event::Layer { took, routes, stats: Box::new(self.answer.stats()) });
        }
    }

    pub(crate) fn take_in(&mut self, output: Output) {
        let proposed = self.answer.drafts();
        self.answer.take_in(output);
        if let Some(taps) = self.answer.take_taps() {
            self.drafters.follow(&taps);
        }
        self.answer.tap(self.drafters.taps());
        self.drafters.record(&self.draft, proposed, 0);
        self.line.count(|status| status.drafts_proposed += proposed as u64);
        self.is_suspect = false;
    }

    /// Chooses and sends every token that is ready. Returns whether the answer has ended.
    pub(crate) fn speak(&mut self, model: &Model) -> Result<bool> {
        let Self { answer, line, brief: Brief { reader, constraint, logprobs, .. }, .. } = self;
        while answer.has_token_ready() && !reader.has_met_stop_string() {
            let [_, accepted_before] = answer.drafts_checked();
            let mask = |logits: &mut [f32]| constraint.iter_mut().try_for_each(|c| c.mask(logits));
            let id = answer.choose(|logits| Ok({ mask }(logits)?))?;
            constraint.iter_mut().try_for_each(|constraint| constraint.push(id))?;
            let accepted = answer.drafts_checked()[1] - accepted_before;
            self.drafters.record(&self.draft, 0, accepted as usize);
            line.count(|status| {
                status.generated_tokens += 1;
                status.drafts_accepted += accepted;
            });

            self.reasoning_tokens += usize::from(reader.is_thinking());
            let (text, is_content) = reader.push(id, model.stop_ids().contains(&id));
            let (logprob, top) = logprobs.map(|top| logprobs::of(answer.logits(), id, top)).unzip();
            let token = Token { id, is_content, logprob, top: top.unwrap_or_default() };
            line.send(Event::Token { choice: line.choice, token, text });
        }
        Ok(answer.stop().is_some() || reader.has_met_stop_string())
    }

    /// Sends the last event, and gives the drafters back to their `owner`.
    pub(crate) fn finish(self, owner: &mut Drafters) -> Remains {
        let Self { line, mut answer, brief, mut drafters, keeping, reasoning_tokens, .. } = self;
        let was_cut = brief.reader.has_met_stop_string();
        let (text, reply) = brief.reader.finish();
        let stop = answer.stop().filter(|_| !was_cut);
        let reason = match reply.as_ref().map_or(FinishReason::Length, |reply| reply.finish_reason)
        {
            FinishReason::Length if was_cut || stop == Some(StopReason::Eos) => FinishReason::Stop,
            reason => reason,
        };
        let (mut stats, each) = (answer.stats(), drafters.stats().to_vec());
        stats.time.drafting_s = each.iter().fold(0.0, |sum, one| sum + one.seconds);
        let outcome = Outcome { reason, stop, reasoning_tokens, reply, stats, drafters: each };
        let choice = line.choice;
        line.finish(Event::Finished { choice, text, outcome: Box::new(outcome) });

        answer.settle();
        let dspark = drafters.dspark().and_then(|drafter| drafter.cache.take());
        owner.take_back(drafters);
        Remains { answer, dspark, keeping }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_ends_of_a_conversation_come_before_its_middle() {
        assert_eq!(super::by_worth(&[1, 2, 3, 4, 5, 6, 7]), [7, 6, 1, 2, 5, 4, 3]);
        assert_eq!(super::by_worth(&[1, 2, 3]), [3, 2, 1]);
        assert!(super::by_worth(&[]).is_empty());
    }
}
