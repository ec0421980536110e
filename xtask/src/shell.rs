//! Running other programs.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The workspace's folder.
pub(crate) fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

/// The cargo that started us, in the workspace.
pub(crate) fn cargo() -> Command {
    cargo_at(env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// The same for another cargo.
pub(crate) fn cargo_at(program: impl AsRef<OsStr>) -> Command {
    let mut cargo = Command::new(program);
    cargo.current_dir(root());
    // `cargo run` sets these for us. ring's build script watches them, so passing them on would
    // rebuild it, and all above it, now and again at the next plain build.
    for (name, _) in env::vars_os() {
        let starts = |start: &&str| name.as_encoded_bytes().starts_with(start.as_bytes());
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(starts) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Builds the `deltafin` program with these further arguments, and returns where it is.
pub(crate) fn build_deltafin(arguments: &[&str]) -> Result<PathBuf> {
    let mut cargo = cargo();
    cargo.args(["build", "--package", "deltafin-cli", "--message-format=json-render-diagnostics"]);
    let messages = read(cargo.args(arguments).stderr(Stdio::inherit()))?;
    // The package has a second program, and either may be finished last.
    let program = messages.lines().find_map(|line| {
        let message = serde_json::from_str::<Value>(line).ok()?;
        message["executable"]
            .as_str()
            .filter(|_| message["target"]["name"] == "deltafin")
            .map(Into::into)
    });
    program.context("cargo did not say where it put the program")
}

/// Runs `command` in plain view. Failure is an error.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

/// What `command` prints. What it says on stderr is shown only if it fails.
pub(crate) fn read(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{:?} ended with {}:\n{said}",
        command.get_program(),
        output.status
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
