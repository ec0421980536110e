//! The turns that `/undo`, `/retry` and `/edit` have taken out of a conversation.

use serde::{Deserialize, Serialize};

use super::transcript::{Answer, Question, Transcript};

/// The one that comes back next is last.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Replaced(Vec<Turn>);

#[derive(Clone, Serialize, Deserialize)]
struct Turn {
    /// The number of questions before it.
    after: usize,
    question: Question,
    answer: Answer,
}

impl Turn {
    fn take_last(transcript: &mut Transcript) -> Option<Self> {
        let (question, answer) = transcript.take_last()?;
        Some(Self { after: transcript.questions().count(), question, answer })
    }
}

impl Replaced {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the last turn out of `transcript`, and returns its question.
    pub(crate) fn take_last(&mut self, transcript: &mut Transcript) -> Option<Question> {
        let turn = Turn::take_last(transcript)?;
        let question = turn.question.clone();
        self.0.push(turn);
        Some(question)
    }

    /// Whether the last question is unanswered, and stands where an answered one stood.
    pub(super) fn gave_way_to_nothing(&self, transcript: &Transcript) -> bool {
        let place = transcript.unanswered().map(|_| transcript.questions().count() - 1);
        self.0.last().is_some_and(|turn| Some(turn.after) == place && !turn.answer.is_missing())
    }

    /// Brings a turn back, if there is one. Those whose place it takes come back last.
    pub(crate) fn bring_back(&mut self, transcript: &mut Transcript) -> bool {
        let Some(Turn { after, question, answer }) = self.0.pop() else { return false };
        let is_in_the_way = |transcript: &Transcript| transcript.questions().count() > after;
        let displaced = std::iter::from_fn(|| {
            is_in_the_way(transcript).then(|| Turn::take_last(transcript))?
        });
        self.0.splice(..0, displaced.collect::<Vec<_>>());
        transcript.push(question, answer);
        true
    }
}
