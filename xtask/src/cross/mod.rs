//! `cargo xtask cross`: checks the code for hardware that this machine does not have.

mod toolchain;

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::shell;

const ARM_LINUX: &str = "aarch64-unknown-linux-gnu";
const APPLE_SILICON: &str = "aarch64-apple-darwin";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// Fail if a part cannot run here
    #[arg(long)]
    strict: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Tests the NEON kernels, under qemu unless this is an Arm machine
    Neon,
    /// Runs clippy on the whole workspace for Apple Silicon
    Macos,
    /// Tests the GPU kernels, and tiny models through them, on the processor
    HostRun,
}

impl Part {
    /// An error is the reason why the part cannot run here.
    fn command(self) -> Result<Command> {
        match self {
            Self::Neon => neon(),
            Self::Macos => macos(),
            Self::HostRun => host_run(),
        }
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let parts = if args.parts.is_empty() { Part::value_variants() } else { &args.parts };
    let (mut report, mut failed, mut ignored) = (String::new(), 0, 0);
    for part in parts {
        let start = Instant::now();
        let outcome = match part.command().map(|mut command| shell::run(&mut command)) {
            Ok(Ok(())) => format!("passed in {} s", start.elapsed().as_secs()),
            Ok(Err(error)) => {
                failed += 1;
                format!("FAILED: {error:#}")
            }
            Err(reason) => {
                ignored += 1;
                format!("ignored: {reason:#}")
            }
        };
        let name = part.to_possible_value().unwrap_or_default();
        report += &format!("cross {} ... {outcome}\n", name.get_name());
    }
    print!("\n{report}");
    ensure!(failed == 0, "{failed} of {} parts failed", parts.len());
    ensure!(ignored == 0 || !args.strict, "{ignored} of {} parts could not run", parts.len());
    Ok(())
}

fn neon() -> Result<Command> {
    let mut cargo = if cfg!(target_arch = "aarch64") {
        let mut cargo = shell::cargo();
        cargo.arg("test");
        cargo
    } else {
        require("qemu-aarch64", "qemu-user")?;
        require("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")?;
        let mut cargo = cross("test", ARM_LINUX)?;
        let setting = |name| format!("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_{name}");
        cargo.env(setting("LINKER"), "aarch64-linux-gnu-gcc");
        cargo.env(setting("RUNNER"), "qemu-aarch64 -L /usr/aarch64-linux-gnu");
        cargo
    };
    cargo.args(["--lib", "--package", "deltafin-kernels"]).env("DELTAFIN_TEST_ISA", "NEON");
    Ok(cargo)
}

fn macos() -> Result<Command> {
    let mut cargo = cross("clippy", APPLE_SILICON)?;
    let compiler = shell::root().join("xtask/src/cross/cc-none");
    cargo.env("CC_aarch64_apple_darwin", &compiler).env("CXX_aarch64_apple_darwin", &compiler);
    cargo.args(["--workspace", "--all-targets", "--keep-going", "--", "-D", "warnings"]);
    Ok(cargo)
}

fn host_run() -> Result<Command> {
    ensure!(cfg!(target_os = "linux"), "it needs Linux; a Mac runs these tests on Metal itself");
    require("clang", "clang")?;
    // With fewer packages cargo would pick other features, and build the dependencies again.
    let mut cargo = shell::cargo();
    cargo.args(["test", "--workspace", "--features", "deltafin-engine/host-run"]);
    cargo.args(["--lib", "--test", "model", "--test", "engine", "gpu"]);
    Ok(cargo)
}

/// A cargo command for another target. Its folder is apart, so that no real build finds the empty
/// objects of `cc-none`.
fn cross(subcommand: &str, target: &str) -> Result<Command> {
    let builds = std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    let mut cargo = toolchain::cargo(target)?;
    cargo.env("CARGO_TARGET_DIR", shell::root().join(builds).join("cross"));
    cargo.args([subcommand, "--config", "xtask/src/cross/quick.toml", "--target", target]);
    Ok(cargo)
}

fn require(program: &str, packages: &str) -> Result<()> {
    ensure!(installed(program), "{program} is missing (on Debian, install {packages})");
    Ok(())
}

fn installed(program: &str) -> bool {
    let run = Command::new(program).arg("--version").stdout(Stdio::null()).status();
    run.is_ok_and(|status| status.success())
}
