//! Shows a chat turn as it arrives: the answer on stdout, and the thinking apart from it on stderr.

use std::mem;

use anyhow::Result;
use console::Term;
use deltafin_text::Event;
use serde_json::json;

use crate::terminal::{self, wrap::Wrapper};

#[derive(Clone, Copy, Default, PartialEq)]
enum Part {
    #[default]
    Nothing,
    Thinking,
    Answer,
}

#[derive(Default)]
pub(crate) struct ReplyView {
    showing: Part,
    wrapper: Wrapper,
}

impl ReplyView {
    pub(crate) fn show(&mut self, events: Vec<Event>) -> Result<()> {
        for event in events {
            match event {
                Event::Reasoning(text) => {
                    self.turn_to(Part::Thinking)?;
                    terminal::write_aside(&self.fit(text, &Term::stderr()));
                }
                Event::Content(text) => self.answer(text)?,
                Event::ToolCall(call) => {
                    self.answer(format!(
                        "\n{}",
                        json!({"tool": call.name, "arguments": call.arguments})
                    ))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Ends the answer's line. A pipe gets one even for an empty answer, so that its reader can go on.
    pub(crate) fn finish(mut self) -> Result<()> {
        let ends_a_line = self.showing == Part::Answer || !terminal::is_screen();
        self.turn_to(Part::Nothing)?;
        if ends_a_line { outln!() } else { Ok(()) }
    }

    fn answer(&mut self, text: String) -> Result<()> {
        self.turn_to(Part::Answer)?;
        terminal::write_out(&self.fit(text, &Term::stdout()))
    }

    /// Wraps text that goes to a screen.
    fn fit(&mut self, text: String, stream: &Term) -> String {
        match stream.size_checked() {
            Some((_, columns)) => self.wrapper.push(&text, columns.into()),
            None => text,
        }
    }

    fn turn_to(&mut self, part: Part) -> Result<()> {
        let before = mem::replace(&mut self.showing, part);
        if before == part {
            return Ok(());
        }
        let rest = mem::take(&mut self.wrapper).flush();
        match before {
            Part::Nothing => {}
            Part::Thinking => terminal::write_aside(&format!("{rest}\n[end of thinking]\n")),
            Part::Answer => terminal::write_out(&rest)?,
        }
        if part == Part::Thinking {
            terminal::write_aside(if before == Part::Answer {
                "\n[thinking]\n"
            } else {
                "[thinking]\n"
            });
        }
        Ok(())
    }
}
