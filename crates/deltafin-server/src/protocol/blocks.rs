//! An answer as a list of blocks, which is how Messages and Responses both see it.
//!
//! A block stays open until the next one begins. So once there is any, a silence can be filled by
//! adding nothing to it.

use deltafin_model::text::Event;

#[derive(Clone, PartialEq)]
pub(super) enum Kind {
    Thinking,
    Text,
    /// Of the tool with this name.
    Call(String),
}

pub(super) struct Block {
    /// Fresh, even in an answer from the response cache.
    pub(super) id: String,
    pub(super) kind: Kind,
    /// For a call, its arguments.
    pub(super) text: String,
    /// Whether it is a call that was cut short or is malformed.
    pub(super) is_dropped: bool,
}

/// What has happened to the block with this index.
pub(super) enum Change {
    Start(usize),
    Delta(usize, String),
    Stop(usize),
}

#[derive(Default)]
pub(super) struct Blocks {
    pub(super) all: Vec<Block>,
}

impl Blocks {
    pub(super) fn push(&mut self, events: Vec<Event>) -> Vec<Change> {
        let mut changes = Vec::new();
        for event in events {
            match event {
                Event::Reasoning(text) => self.write(Kind::Thinking, text, &mut changes),
                Event::Content(text) => self.write(Kind::Text, text, &mut changes),
                Event::CallStart(name) => changes.extend(self.start(Kind::Call(name))),
                Event::CallArguments(text) => changes.extend(self.append(text)),
                Event::CallDropped => {
                    if let Some(call) = self.all.last_mut() {
                        call.is_dropped = true;
                    }
                }
                _ => {}
            }
        }
        changes
    }

    pub(super) fn start(&mut self, kind: Kind) -> Vec<Change> {
        let changes = self.stop().into_iter().chain([Change::Start(self.all.len())]).collect();
        let id = super::fresh_id("");
        self.all.push(Block { id, kind, text: String::new(), is_dropped: false });
        changes
    }

    /// Adds to the open block, if there is one.
    pub(super) fn append(&mut self, text: String) -> Option<Change> {
        self.all.last_mut()?.text += &text;
        Some(Change::Delta(self.all.len() - 1, text))
    }

    /// The end of the open block, if there is one.
    pub(super) fn stop(&self) -> Option<Change> {
        self.all.len().checked_sub(1).map(Change::Stop)
    }

    fn write(&mut self, kind: Kind, text: String, changes: &mut Vec<Change>) {
        if self.all.last().is_none_or(|open| open.kind != kind) {
            changes.extend(self.start(kind));
        }
        changes.extend(self.append(text));
    }
}
