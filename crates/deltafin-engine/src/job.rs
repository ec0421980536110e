//! One answer to a request, from the queue to its last event.

use std::time::Duration;

use deltafin_model::internal::{Lease, RequestState, Speculator};
use deltafin_model::{Model, Output, Pass, Result};
use deltafin_spec::Speculation;

use crate::client::OutputSink;
use crate::{Event, Outcome, Request, Token, TokenDetail, logprobs};

/// No snapshot is taken within this many tokens after another: an answer's last leaves out the stop id.
const NEAR: usize = 2;

/// What a request asks of one answer, once it has been checked.
pub(crate) struct ValidatedRequest {
    state: RequestState,
    options: OutputOptions,
    prediction: Vec<u32>,
    snapshot_positions: Vec<usize>,
}

/// What is reported besides the tokens.
struct OutputOptions {
    logprobs: Option<usize>,
    watches_layers: bool,
    watches_logits: Option<bool>,
}

pub(crate) struct Job {
    /// Older jobs have lower ones.
    pub(crate) age: (u64, usize),
    pub(crate) output: OutputSink,
    pub(crate) state: RequestState,
    options: OutputOptions,
    prediction: Vec<u32>,
    /// The lengths within the prompt that deserve a snapshot, best first.
    snapshot_positions: Vec<usize>,
    /// Without drafters while it is in the queue.
    pub(crate) speculation: Speculation,
    pub(crate) snapshots: PassSnapshots,
    /// The job whose snapshot it has waited for.
    pub(crate) leader: Option<(u64, usize)>,
}

/// The lengths at which a pass saves the state, ascending, and the memory for that.
#[derive(Default)]
pub(crate) struct PassSnapshots {
    pub(crate) lengths: Vec<usize>,
    pub(crate) _memory: Option<Lease>,
}

/// What a job that has ended leaves behind.
pub(crate) struct FinishedJob {
    pub(crate) state: RequestState,
    pub(crate) speculation: Speculation,
    pub(crate) snapshots: PassSnapshots,
}

impl ValidatedRequest {
    pub(crate) fn new(model: &Model, request: &Request, choice: usize) -> Result<Self> {
        let &Request { ref chat, logprobs, watches_layers, watches_logits, .. } = request;
        let state = RequestState::new(
            model,
            request.input.clone(),
            chat.as_ref(),
            &request.settings.for_choice(choice),
        )?;
        let snapshot_positions = match chat {
            Some(prompt) => by_worth(prompt.boundaries()),
            // A text that goes on may spell its last token anew.
            None => vec![state.tokens().len() - 1],
        };
        Ok(Self {
            state: state.constrained(request.constraint.clone()),
            options: OutputOptions { logprobs, watches_layers, watches_logits },
            prediction: request.prediction.clone(),
            snapshot_positions,
        })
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
    pub(crate) fn new(number: u64, request: ValidatedRequest, output: OutputSink) -> Self {
        let ValidatedRequest { state, options, prediction, snapshot_positions } = request;
        Self {
            age: (number, output.choice),
            output,
            state,
            options,
            prediction,
            snapshot_positions,
            speculation: Speculation::default(),
            snapshots: PassSnapshots::default(),
            leader: None,
        }
    }

    /// The lengths within the prompt that deserve a snapshot and are still to come, best first.
    pub(crate) fn snapshot_positions(&self) -> impl Iterator<Item = usize> {
        let near = if self.state.computed() > 0 { NEAR } else { 0 };
        let ahead = self.state.computed() + near + 1..self.state.tokens().len();
        self.snapshot_positions.iter().copied().filter(move |len| ahead.contains(len))
    }

    /// Ranks it just after the end of the last message.
    pub(crate) fn add_snapshot_position(&mut self, len: usize) {
        if !self.snapshot_positions.contains(&len) {
            self.snapshot_positions.insert(self.snapshot_positions.len().min(1), len);
        }
    }

    /// Leaves the queue, with its sequence and its drafters' states in place.
    pub(crate) fn begin(&mut self, speculation: Speculation) {
        self.speculation = speculation;
        self.speculation.begin(self.state.tokens(), &self.prediction);
        self.state.capture_for(&self.speculation);
        self.output.start(self.state.tokens().len(), self.state.computed());
    }

    /// Notes the layer that its pass has run, whose time it has shared with `jobs` in all.
    pub(crate) fn note_layer(&mut self, pass: &Pass, feed: usize, took: Duration, jobs: u32) {
        let done = self.state.note_layer(pass, feed, took / jobs, &mut self.speculation) as f32;
        if self.state.is_prefilling() {
            self.output.send(Event::Prefill { done });
        }
        let routes = self.state.take_routes();
        if self.options.watches_layers {
            let stats = Box::new(self.state.stats(&self.speculation));
            self.output.send(Event::Layer { took, routes, stats });
        }
    }

    pub(crate) fn end_pass(&mut self, output: Output) {
        let proposed = self.state.end_pass(output, &mut self.speculation);
        self.output.count(|status| status.drafts_proposed += proposed as u64);
    }

    /// Chooses and sends every token that is ready. Returns whether the answer has ended.
    pub(crate) fn emit(&mut self) -> Result<bool> {
        let Self { state, output, options, speculation, .. } = self;
        while state.has_token_ready() {
            let chosen = state.next_token(speculation)?;
            let (id, is_content) = (chosen.id, chosen.is_content);
            output.count(|status| {
                status.generated_tokens += 1;
                status.drafts_accepted += u64::from(chosen.is_accepted);
            });
            if let Some(with_logits) = options.watches_logits {
                output.send(Event::TokenDetail(Box::new(TokenDetail {
                    id,
                    logits: if with_logits { state.logits().to_vec() } else { Vec::new() },
                    round: state.round(),
                    ends_pass: !chosen.is_accepted,
                    stats: state.stats(speculation),
                })));
            }
            let (logprob, top) =
                options.logprobs.map(|top| logprobs::of(state.logits(), id, top)).unzip();
            let token = Token { id, is_content, logprob, top: top.unwrap_or_default() };
            output.send(Event::Token { choice: output.choice, token, text: chosen.text });
        }
        Ok(state.stop().is_some())
    }

    /// Sends the last event, and gives the drafters back to their `owner`.
    pub(crate) fn finish(self, owner: &mut Speculation) -> FinishedJob {
        let Self { output, mut state, mut speculation, snapshots, .. } = self;
        let ending = state.finish();
        let outcome = Outcome {
            reason: ending.reason,
            stop: state.stop(),
            reasoning_tokens: ending.reasoning_tokens,
            reply: ending.reply,
            stats: state.stats(&speculation),
            drafters: speculation.stats().to_vec(),
        };
        let choice = output.choice;
        output.finish(Event::Finished { choice, text: ending.text, outcome: Box::new(outcome) });
        owner.take_back(&mut speculation);
        FinishedJob { state, speculation, snapshots }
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
