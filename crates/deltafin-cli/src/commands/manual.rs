//! What is generated from the flags: completions, man pages and the reference in the manual.

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Arg, Command};
use clap_complete::Shell;

use crate::{args, terminal};

#[derive(clap::Args)]
pub(crate) struct CompletionArgs {
    /// The shell that is to read the script
    shell: Shell,
}

pub(crate) fn completions(args: CompletionArgs) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut args::flags(), "deltafin", &mut script);
    terminal::write_out(&String::from_utf8_lossy(&script))
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Write man pages into this folder instead
    #[arg(long, value_name = "DIR")]
    man: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let Some(dir) = args.man else { return terminal::write_out(&reference(&args::flags())) };
    fs::create_dir_all(&dir)
        .and_then(|()| clap_mangen::generate_to(args::flags(), &dir))
        .with_context(|| format!("cannot write to {}; name another folder", dir.display()))
}

/// A table for each command, in Markdown. Flags under a heading are listed once, at the end.
fn reference(cli: &Command) -> String {
    let mut cli = cli.clone().disable_help_subcommand(true);
    cli.build();
    let commands: Vec<_> =
        visible(&cli).flat_map(|command| [command].into_iter().chain(visible(command))).collect();
    let mut groups = BTreeMap::<&str, Vec<&Arg>>::new();
    for arg in commands.iter().flat_map(|command| arguments(command)) {
        let Some(group) = arg.get_help_heading().map(|name| groups.entry(name).or_default()) else {
            continue;
        };
        if group.iter().all(|known| known.get_id() != arg.get_id()) {
            group.push(arg);
        }
    }

    let mut text = String::from("## Reference\n\n<!-- Written by `cargo xtask docs`. -->\n");
    for command in commands {
        let (mut own, mut shared): (Vec<_>, _) = (arguments(command).collect(), Vec::new());
        for (name, group) in &groups {
            let is_listed = |arg: &mut &Arg| group.iter().any(|known| row(known) == row(arg));
            let taken: Vec<_> = own.extract_if(.., is_listed).collect();
            if taken.len() == group.len() {
                let anchor = name.to_lowercase().replace(' ', "-");
                shared.push(format!("[{name}](#{anchor}-flags)"));
            } else {
                shared.extend(
                    taken.iter().filter_map(|arg| Some(format!("`--{}`", arg.get_long()?))),
                );
            }
        }
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        text +=
            &format!("\n### `{}`\n\n{}.", command.get_bin_name().unwrap_or_default(), cell(&about));
        if !shared.is_empty() {
            text += &format!(" Shared flags: {}.", shared.join(", "));
        }
        text += &format!("\n{}", table(&own));
    }
    for (name, group) in groups {
        text += &format!("\n### {name} flags\n{}", table(&group));
    }
    text
}

fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| !arg.is_hide_set() && arg.get_id() != "help")
}

fn visible(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|command| !command.is_hide_set())
}

fn table(arguments: &[&Arg]) -> String {
    let rows: String = arguments.iter().map(|arg| row(arg)).collect();
    if rows.is_empty() { rows } else { format!("\n| Argument | Meaning |\n|---|---|\n{rows}") }
}

fn row(arg: &Arg) -> String {
    let mut meaning = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let values = arg.get_possible_values();
        let names: Vec<_> =
            values.iter().filter(|v| !v.is_hide_set()).map(|v| v.get_name()).collect();
        if !names.is_empty() {
            meaning += &format!(" [one of: {}]", names.join(", "));
        }
        if let [default] = arg.get_default_values() {
            meaning += &format!(" [default: {}]", default.display());
        }
    }
    let usage = arg.to_string().replace(['<', '>'], "").replace('|', "\\|");
    format!("| `{usage}` | {} |\n", cell(&meaning))
}

/// `text` on one line, with what Markdown would act on escaped.
fn cell(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    line.replace('|', "\\|").replace('<', "\\<").replace('*', "\\*")
}
