//! Shows a chat turn as it arrives: the answer on stdout, and the thinking apart from it on stderr.

use anyhow::Result;
use deltafin_text::Event;
use serde_json::json;

use crate::terminal;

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
    answered: bool,
}

impl ReplyView {
    pub(crate) fn show(&mut self, events: Vec<Event>) -> Result<()> {
        for event in events {
            match event {
                Event::Reasoning(text) => {
                    if self.showing != Part::Thinking {
                        let gap = if self.showing == Part::Answer { "\n" } else { "" };
                        terminal::write_aside(&format!("{gap}[thinking]\n"));
                        self.showing = Part::Thinking;
                    }
                    terminal::write_aside(&text);
                }
                Event::Content(text) => self.answer(&text)?,
                Event::ToolCall(call) => self.answer(&format!(
                    "\n{}",
                    json!({"tool": call.name, "arguments": call.arguments})
                ))?,
                _ => {}
            }
        }
        Ok(())
    }

    fn answer(&mut self, text: &str) -> Result<()> {
        self.end_thinking();
        (self.showing, self.answered) = (Part::Answer, true);
        terminal::write_out(text)
    }

    fn end_thinking(&self) {
        if self.showing == Part::Thinking {
            terminal::write_aside("\n[end of thinking]\n");
        }
    }

    /// Ends the answer's line. A pipe gets one even for an empty answer, so that its reader can go on.
    pub(crate) fn finish(self) -> Result<()> {
        self.end_thinking();
        if self.answered || !terminal::is_screen() { outln!() } else { Ok(()) }
    }
}
