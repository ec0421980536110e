//! The `deltafin` command. Flags and variables are resolved here, and libraries get typed values.

// `println!` panics on a closed pipe. Use `outln!` and `say!`.
#![warn(clippy::print_stdout, clippy::print_stderr)]

#[macro_use]
mod terminal;

mod args;
mod care;
mod commands;
mod compat;
mod drafting;
mod engine;
mod generate;
mod hub;
mod input;
mod interrupt;
mod location;
mod serving;
mod size;

use std::process::ExitCode;

use anyhow::Result;

fn main() -> ExitCode {
    terminal::log::init();
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<terminal::ClosedPipe>() => ExitCode::SUCCESS,
        Err(error) => match error.downcast_ref() {
            Some(terminal::Exit(code)) => ExitCode::from(*code),
            None => {
                say!("deltafin: {}", terminal::describe(&error));
                ExitCode::FAILURE
            }
        },
    }
}

fn run() -> Result<()> {
    match args::parse(std::env::args_os().collect())? {
        Some(command) => command.run(),
        None => Ok(()),
    }
}
