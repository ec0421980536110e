//! `cargo xtask docs`: rewrites the part of the manual that comes from the flags.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

const PAGE: &str = "docs/reference/command-line.md";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Ask this program instead of building one
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let program = args.binary.map_or_else(|| shell::build_deltafin(&[]), Ok)?;
    let reference = shell::read(Command::new(std::path::absolute(program)?).arg("manual"))?;
    let (path, heading) = (shell::root().join(PAGE), reference.lines().next().unwrap_or_default());
    let page = fs::read_to_string(&path).with_context(|| format!("cannot read {PAGE}"))?;
    let written = page.split_once(&format!("\n{heading}\n")).map_or(&*page, |(before, _)| before);
    fs::write(path, format!("{written}\n{reference}\n"))
        .with_context(|| format!("cannot write {PAGE}"))
}
