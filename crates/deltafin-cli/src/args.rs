//! Reads the command line.

use std::ffi::OsString;

use anyhow::{Result, anyhow};
use clap::{
    CommandFactory, Parser,
    error::{ContextKind, ErrorKind},
};

use crate::{commands::Command, compat, terminal};

/// Run Kimi K3 on one machine, with its experts streamed from disk.
///
/// Without a command, `deltafin` chats, and `deltafin --prompt TEXT` runs that prompt.
#[derive(Parser)]
#[command(name = "deltafin", version, max_term_width = 100)]
#[command(override_usage = "deltafin [COMMAND] [OPTIONS]")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Every command and flag.
pub(crate) fn flags() -> clap::Command {
    Cli::command()
}

/// The command to run, or nothing if the help or the version was all that was wanted.
pub(crate) fn parse(args: Vec<OsString>) -> Result<Option<Command>> {
    let args = compat::with_variables(with_command(args), &Cli::command())?;
    match Cli::try_parse_from(&args) {
        Ok(cli) => Ok(Some(cli.command)),
        Err(error) if error.use_stderr() => Err(anyhow!(one_line(&error, &args))),
        Err(help) => help.print().map(|()| None).map_err(terminal::output_error),
    }
}

/// Supplies a command that was left out: `chat`, or `run` if a flag is not one of chat's.
fn with_command(mut args: Vec<OsString>) -> Vec<OsString> {
    let is_complete = args.get(1).is_some_and(|first| {
        !first.as_encoded_bytes().starts_with(b"-")
            || ["-h", "--help", "-V", "--version"].iter().any(|flag| first == flag)
    });
    if !is_complete && !args.is_empty() {
        args.insert(1, "chat".into());
        if Cli::try_parse_from(&args).is_err_and(|error| error.kind() == ErrorKind::UnknownArgument)
        {
            args[1] = "run".into();
        }
    }
    args
}

/// Puts clap's paragraphs in the form of every other error: the cause, then the remedy.
fn one_line(error: &clap::Error, args: &[OsString]) -> String {
    let rendered = error.render().to_string();
    let mut parts: Vec<String> = rendered
        .trim_start_matches("error: ")
        .split("\n\n")
        .filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more information"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .map(|part| part.trim_start_matches("tip: ").to_owned())
        .collect();
    let cli = Cli::command();
    let unexpected = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    if let Some(command) = unexpected.and_then(|word| cli.find_subcommand(word)) {
        return format!(
            "the command comes first; write `deltafin {}` and then the flags",
            command.get_name()
        );
    }
    parts.push(match args.get(1).and_then(|name| cli.find_subcommand(name)) {
        Some(command) => format!("see `deltafin {} --help`", command.get_name()),
        None => "see `deltafin --help`".into(),
    });
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        Cli::command().debug_assert();
    }
}
