//! Tasks that are commands of the `deltafin` binary. Going through cargo keeps xtask quick to build.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

/// Replaces this process with `deltafin COMMAND ARGS`, built from this checkout.
pub(crate) fn run(command: &str, Args { args }: Args) -> Result<()> {
    let program = shell::build_deltafin(&[])?;
    let error = Command::new(&program).arg(command).args(args).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
