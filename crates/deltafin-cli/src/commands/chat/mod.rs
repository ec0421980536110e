//! `deltafin chat`: a conversation, typed at a terminal or piped in one turn a line.

mod conversation;
mod editor;

use std::io::{self, IsTerminal};

use anyhow::Result;
use deltafin_model::Family;

use self::{conversation::Conversation, editor::Editor};
use crate::{
    engine::EngineArgs,
    generate::{Driver, Ending, InstrumentArgs, SamplingArgs},
    input::Lines,
    interrupt::{self, Catch},
    terminal::{self, Exit},
};

const HELP: &str = "\
/clear     forget the conversation and start a new one
/exit      leave; so does Ctrl-D
/help      show this list
Ctrl-C     stop the answer and keep the conversation
Alt-Enter  start a new line; pasted lines also stay in one message
Up, Ctrl-R recall and search earlier messages";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Instructions that open the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    #[command(flatten)]
    pub(crate) sampling: SamplingArgs,

    #[command(flatten)]
    pub(crate) engine: EngineArgs,

    #[command(flatten)]
    pub(crate) instruments: InstrumentArgs,
}

enum Input<'a> {
    Blank,
    Help,
    Clear,
    Exit,
    Message(&'a str),
}

impl<'a> Input<'a> {
    fn of(line: &'a str) -> Self {
        match line.trim() {
            "" => Self::Blank,
            "/help" | "/?" => Self::Help,
            "/clear" | "/new" | "/reset" => Self::Clear,
            "/exit" | "/quit" | "/bye" => Self::Exit,
            _ => Self::Message(line.strip_suffix('\n').unwrap_or(line)),
        }
    }
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    let driver = Driver::new(&args.engine, &mut args.sampling, &args.instruments)?;
    let located = args.engine.model.locate()?;
    let (model, session) = args.engine.open_session(&located.dir)?;
    let name = match model.family() {
        _ if located.is_starter => "the starter model".to_owned(),
        Family::KimiK3 => "Kimi K3".to_owned(),
        _ => located.dir.display().to_string(),
    };
    let conversation = Conversation::new(model, session, driver, args)?;
    if io::stdin().is_terminal() { typed(conversation, &name) } else { piped(conversation) }
}

fn typed(mut conversation: Conversation, name: &str) -> Result<()> {
    let mut editor = Editor::open()?;
    let stop = Catch::start();
    say!("\nChatting with {name}. Ctrl-C stops an answer, Ctrl-D leaves, /help lists the rest.");
    while let Some(line) = editor.read()? {
        stop.reset();
        match Input::of(&line) {
            Input::Blank => continue,
            Input::Exit => break,
            Input::Help => say!("{HELP}"),
            Input::Clear => {
                conversation.clear();
                terminal::write_aside("[a new conversation]\n");
            }
            Input::Message(text) if looks_like_a_command(text) => {
                say!("There is no command {}; /help lists them.", text.trim());
            }
            Input::Message(text) => match conversation.turn(text, &stop) {
                Err(error)
                    if error.is::<deltafin_model::Error>()
                        || error.is::<deltafin_text::Error>() =>
                {
                    report(&error);
                }
                other => _ = other?,
            },
        }
    }
    Ok(())
}

fn piped(mut conversation: Conversation) -> Result<()> {
    let mut skipped_a_turn = false;
    for line in Lines::stdin() {
        match Input::of(&line?) {
            Input::Blank => {}
            Input::Exit => break,
            Input::Help => say!("{HELP}"),
            Input::Clear => conversation.clear(),
            Input::Message(text) => match conversation.turn(text, &Catch::start()) {
                Ok(Ending::Interrupted) => return Err(Exit(interrupt::EXIT_CODE).into()),
                Err(error) if is_too_long(&error) => {
                    report(&error);
                    skipped_a_turn = true;
                }
                other => _ = other?,
            },
        }
    }
    if skipped_a_turn { Err(Exit(1).into()) } else { Ok(()) }
}

/// A mistyped command should not cost minutes of the model's time.
fn looks_like_a_command(text: &str) -> bool {
    text.trim().strip_prefix('/').is_some_and(|word| word.chars().all(|c| c.is_ascii_alphabetic()))
}

fn is_too_long(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(deltafin_model::Error::ContextExceeded { .. }))
}

/// Reports a turn that failed, and left the conversation as it was.
fn report(error: &anyhow::Error) {
    let advice = if is_too_long(error) { ", or start anew with /clear" } else { "" };
    say!(
        "deltafin: {}{advice} (the conversation is kept, without that message)",
        terminal::describe(error)
    );
}
