//! `deltafin chat`: a conversation, typed at a terminal or piped in one turn a line.

mod attachments;
mod command;
mod editor;
mod state;

use std::io::{self, IsTerminal};

use anyhow::Result;

use self::command::{Command, Line};
use self::{editor::Editor, state::Chat};
use crate::{
    generate::{self, EndReason, GenerateArgs},
    input::Lines,
    interrupt::{self, Catch},
    terminal::{self, ClosedPipe, Exit},
};

pub(crate) fn run(mut args: GenerateArgs) -> Result<()> {
    let (saves, is_typed) = (args.prefixes.saves(), io::stdin().is_terminal());
    let mut conversation = args.open_conversation(true)?;
    let (driver, choice) = args.choose(false)?;
    let responder = choice.open(&args.engine, &args.prefixes)?;
    conversation.set_model(&choice.located);
    if is_typed {
        let keys = "Ctrl-C stops an answer, Ctrl-D leaves, /help lists the rest.";
        say!("\nChatting with {}. {keys}", choice.located.name());
    }
    let chat = Chat::new(responder, driver, conversation, args, is_typed)?;
    chat.show_end()?;
    if is_typed { typed(chat, Editor::open(saves)?) } else { piped(chat) }
}

fn typed(mut chat: Chat, mut editor: Editor) -> Result<()> {
    let stop = Catch::start();
    while let Some(line) = editor.read()? {
        let turn = match Line::of(&line) {
            Ok(Line::Blank) => continue,
            Ok(Line::Command(Command::Exit, _)) => break,
            Ok(Line::Message("exit" | "quit")) => {
                say!("Ctrl-D or /exit leaves.");
                continue;
            }
            Ok(Line::Message(text)) => Ok(Some(chat.ask(text))),
            Ok(Line::Command(Command::Edit, "")) => match chat.last_message() {
                Ok(last) => {
                    editor.edit(last)?.map_or(Ok(None), |new| chat.obey(Command::Edit, &new))
                }
                Err(error) => Err(error),
            },
            Ok(Line::Command(command, rest)) => chat.obey(command, rest),
            Err(error) => Err(error),
        };
        stop.reset();
        match turn.map(|turn| turn.map(|turn| chat.answer(turn, &stop))) {
            Ok(Some(Err(error))) if error.is::<ClosedPipe>() => return Err(error),
            Ok(Some(Err(error))) => report(&mut chat, &error),
            Ok(_) => {}
            Err(error) => say!("deltafin: {}", terminal::describe(&error)),
        }
    }
    if let Some(number) = chat.conversation.number() {
        say!("This was conversation {number}. `deltafin --resume {number}` goes on with it.");
    }
    Ok(())
}

fn piped(mut chat: Chat) -> Result<()> {
    let mut skipped_a_turn = false;
    for line in Lines::stdin() {
        let turn = match Line::of(&line?)? {
            Line::Blank => None,
            Line::Command(Command::Exit, _) => break,
            Line::Command(command, rest) => chat.obey(command, rest)?,
            Line::Message(text) => Some(chat.ask(text)),
        };
        match turn.map(|turn| chat.answer(turn, &Catch::start())).transpose() {
            Ok(Some(EndReason::Interrupted)) => return Err(Exit(interrupt::EXIT_CODE).into()),
            Err(error) if generate::is_too_long(&error) => {
                report(&mut chat, &error);
                skipped_a_turn = true;
            }
            other => _ = other?,
        }
    }
    if skipped_a_turn { Err(Exit(1).into()) } else { Ok(()) }
}

/// Reports an answer that failed.
fn report(chat: &mut Chat, error: &anyhow::Error) {
    let advice = if generate::is_too_long(error) {
        chat.drop_files_of_unanswered();
        ", or start anew with /clear (the conversation is kept, without that message)"
    } else {
        " (the conversation is kept, and /continue tries again)"
    };
    say!("deltafin: {}{advice}", terminal::describe(error));
}
