//! Tasks that are commands of the `deltafin` binary. Going through cargo keeps xtask quick to build.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

/// Replaces this process with `deltafin COMMAND ARGS`, built from this checkout.
pub(crate) fn run(command: &str, Args { args }: Args) -> Result<()> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.args(["run", "--package", "deltafin-cli", "--bin", "deltafin", "--", command]).args(args);
    Err(cargo.exec()).context("cannot run cargo")
}
