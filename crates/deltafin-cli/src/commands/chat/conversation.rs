//! The messages so far, and the model's state for them.

use anyhow::Result;
use deltafin_model::{Model, StopReason};
use deltafin_spec::{Generation, Session};
use deltafin_text::{Message, Tokenizer};

use super::Args;
use crate::{
    generate::{self, AnswerParser, Driver, Ending, ReplyView},
    interrupt::Catch,
    terminal,
};

pub(super) struct Conversation {
    args: Args,
    model: Model,
    tokenizer: Tokenizer,
    /// Computes only what a turn adds to the ones before it.
    session: Session,
    driver: Driver,
    messages: Vec<Message>,
    mentioned_budget: bool,
}

impl Conversation {
    pub(super) fn new(model: Model, session: Session, driver: Driver, args: Args) -> Result<Self> {
        let mut conversation = Self {
            tokenizer: model.tokenizer()?.clone(),
            session,
            messages: Vec::new(),
            mentioned_budget: args.sampling.thinking_budget.is_some(),
            model,
            driver,
            args,
        };
        conversation.clear();
        // A model that cannot chat should say so before the user has typed anything.
        conversation.tokenizer.encode_chat(&conversation.request("Hello"))?;
        Ok(conversation)
    }

    pub(super) fn clear(&mut self) {
        self.messages = self.args.system.iter().map(Message::system).collect();
    }

    fn request(&self, text: &str) -> deltafin_text::ChatRequest {
        self.args
            .sampling
            .request(self.messages.iter().cloned().chain([Message::user(text)]).collect())
    }

    /// Answers `text`. After an error the conversation is as it was.
    pub(super) fn turn(&mut self, text: &str, stop: &Catch) -> Result<Ending> {
        let prompt = self.tokenizer.encode_chat(&self.request(text))?;
        if prompt.thinking && !std::mem::replace(&mut self.mentioned_budget, true) {
            say!(
                "This model thinks before it answers, which can take very long. \
                 `--thinking-budget N` limits that to N tokens."
            );
        }

        let mut parser =
            AnswerParser::new(self.tokenizer.parser(&prompt), self.driver.stops.clone());
        let mut view = ReplyView::default();
        let show = |id, _: &Generation| view.show(parser.push(id)).map(|()| parser.has_stopped());
        let outcome =
            self.driver.generate(&self.model, &mut self.session, (&prompt.ids, &[]), stop, show);
        let (rest, reply) = parser.finish();
        // The line is ended even after an error, whose message would otherwise continue it.
        let (shown, outcome) = (view.show(rest).and_then(|()| view.finish()), outcome?);
        shown?;

        let answered = outcome.stats.generated > 0;
        if answered {
            // The reply brings its thinking along, which K3 was trained to see again.
            self.messages.extend([Message::user(text), reply.into()]);
        }
        terminal::write_aside(match outcome.ending {
            Ending::Interrupted if answered => "[stopped]\n",
            Ending::Interrupted => "\n[stopped; that message is not part of the conversation]\n",
            Ending::Model(StopReason::MaxNew) => "[cut short by --max-new]\n",
            Ending::Model(StopReason::ContextFull) => "[the context is full; /clear starts anew]\n",
            Ending::Model(_) | Ending::StopString => "",
        });
        if self.args.instruments.stats {
            say!("\n{}", generate::totals(&outcome.stats));
        }
        self.driver.report(&outcome);
        Ok(outcome.ending)
    }
}
