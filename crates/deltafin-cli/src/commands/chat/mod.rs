//! `deltafin chat`: a conversation, typed at a terminal or piped in one turn a line.

mod conversation;
mod editor;
mod transcript;

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use deltafin_model::Family;

use self::{conversation::Conversation, editor::Editor, transcript::Transcript};
use crate::{
    engine::EngineArgs,
    generate::{Driver, EndReason, InstrumentArgs, SamplingArgs},
    input::Lines,
    interrupt::{self, Catch},
    serving::PrefixArgs,
    terminal::{self, Exit},
};

const HELP: &str = "\
/clear        forget the conversation and start a new one
/image FILE   show the model an image with your next message
/save FILE    write the conversation to a file
/resume FILE  go on with a saved one
/exit         leave; so does Ctrl-D
/help         show this list
Ctrl-C        stop the answer and keep the conversation
Alt-Enter     start a new line; pasted lines also stay in one message
Up, Ctrl-R    recall and search earlier messages";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Instructions that open the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// Go on with a conversation that /save wrote
    #[arg(long, value_name = "FILE", conflicts_with = "system")]
    resume: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) sampling: SamplingArgs,

    #[command(flatten)]
    pub(crate) engine: EngineArgs,

    #[command(flatten)]
    prefix: PrefixArgs,

    #[command(flatten)]
    pub(crate) instruments: InstrumentArgs,
}

enum Input<'a> {
    Blank,
    Help,
    Clear,
    Exit,
    Image(&'a str),
    Save(&'a str),
    Resume(&'a str),
    Message(&'a str),
}

impl<'a> Input<'a> {
    fn of(line: &'a str) -> Self {
        let file_after = |command| {
            let rest = line.trim().strip_prefix(command)?;
            (!rest.contains('\n') && (rest.is_empty() || rest.starts_with(' ')))
                .then(|| rest.trim())
        };
        match line.trim() {
            "" => Self::Blank,
            "/help" | "/?" => Self::Help,
            "/clear" | "/new" | "/reset" => Self::Clear,
            "/exit" | "/quit" | "/bye" => Self::Exit,
            _ => (file_after("/save").map(Self::Save))
                .or(file_after("/image").map(Self::Image))
                .or(file_after("/resume").map(Self::Resume))
                .unwrap_or(Self::Message(line.strip_suffix('\n').unwrap_or(line))),
        }
    }
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    let driver = Driver::new(&args.engine, &mut args.sampling, &args.instruments)?;
    let transcript = match &args.resume {
        Some(path) => Transcript::load(path)?,
        None => Transcript::new(args.system.as_deref()),
    };
    let located = args.engine.model.locate()?;
    let engine = args.engine.open_engine(&located.dir, &args.prefix, 0)?;
    let name = match engine.model().family() {
        _ if located.is_starter => "the starter model".to_owned(),
        Family::KimiK3 => "Kimi K3".to_owned(),
        Family::KimiK31 => "Kimi K3.1".to_owned(),
        _ => located.dir.display().to_string(),
    };
    let conversation = Conversation::new(engine, driver, transcript, args)?;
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
            Input::Image(name) => image_file(name)
                .and_then(|path| conversation.attach(&path))
                .unwrap_or_else(complain),
            Input::Save(name) => {
                file(name).and_then(|path| conversation.save(&path)).unwrap_or_else(complain)
            }
            Input::Resume(name) => {
                file(name).and_then(|path| conversation.resume(&path)).unwrap_or_else(complain)
            }
            Input::Message(text) if looks_like_a_command(text) => {
                say!("There is no command {}; /help lists them.", text.trim());
            }
            Input::Message(text) => match conversation.turn(text, &stop) {
                Err(error)
                    if error.is::<deltafin_engine::Error>()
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
            Input::Image(name) => conversation.attach(&image_file(name)?)?,
            Input::Save(name) => conversation.save(&file(name)?)?,
            Input::Resume(name) => conversation.resume(&file(name)?)?,
            Input::Message(text) => match conversation.turn(text, &Catch::start()) {
                Ok(EndReason::Interrupted) => return Err(Exit(interrupt::EXIT_CODE).into()),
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

/// The file that a command names, where no shell has expanded `~`.
fn file(name: &str) -> Result<PathBuf> {
    ensure!(!matches!(name, "" | "-"), "the command needs a file; add one, as in /save talk.json");
    let in_home = name.strip_prefix("~/").zip(std::env::home_dir());
    Ok(in_home.map_or_else(|| Path::new(name).to_owned(), |(rest, home)| home.join(rest)))
}

/// The same for an image. A terminal quotes the name of a file that is dropped on it.
fn image_file(name: &str) -> Result<PathBuf> {
    ensure!(!matches!(name, "" | "-"), "the command needs a file; add one, as in /image cat.png");
    let path = file(name)?;
    match shlex::split(name).as_deref() {
        Some([unquoted]) if !path.exists() => file(unquoted),
        _ => Ok(path),
    }
}

fn complain(error: anyhow::Error) {
    say!("deltafin: {}", terminal::describe(&error));
}

/// A mistyped command should not cost minutes of the model's time.
fn looks_like_a_command(text: &str) -> bool {
    text.trim().strip_prefix('/').is_some_and(|word| word.chars().all(|c| c.is_ascii_alphabetic()))
}

fn is_too_long(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(deltafin_engine::Error::ContextExceeded { .. }))
}

/// Reports a turn that failed, and left the conversation as it was.
fn report(error: &anyhow::Error) {
    let advice = if is_too_long(error) { ", or start anew with /clear" } else { "" };
    say!(
        "deltafin: {}{advice} (the conversation is kept, without that message)",
        terminal::describe(error)
    );
}
