//! Finds or installs a Rust toolchain that has another target's standard library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::{APPLE_SILICON, ARM_LINUX, installed};
use crate::shell;

/// The oldest Rust that the workspace supports, so that these builds test that claim too.
const VERSION: &str = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");

/// The cargo that started us if it has `target`, and otherwise one from conda-forge.
pub(super) fn cargo(target: &str) -> Result<Command> {
    if Path::new(&ask_rustc(&["target-libdir", "--target", target])?).is_dir() {
        return Ok(shell::cargo());
    }
    let home = cache()?.join(format!("rust-{VERSION}"));
    if !home.is_dir() {
        ensure!(
            installed("micromamba"),
            "Rust has no {target} target; run `rustup target add {target}` or install micromamba"
        );
        install(&home).context("cannot install a toolchain")?;
    }
    let (bin, path) = (home.join("bin"), env::var_os("PATH").unwrap_or_default());
    let mut cargo = shell::cargo_at(bin.join("cargo"));
    cargo.env("RUSTC", bin.join("rustc")).env_remove("CARGO");
    cargo.env("PATH", env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?);
    Ok(cargo)
}

fn ask_rustc(question: &[&str]) -> Result<String> {
    shell::read(Command::new("rustc").arg("--print").args(question))
}

/// Outside the checkout, so that every checkout shares it.
fn cache() -> Result<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let caches = named.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(caches.context("neither XDG_CACHE_HOME nor HOME is set")?.join("deltafin-cross"))
}

/// `home` appears whole or not at all.
fn install(home: &Path) -> Result<()> {
    eprintln!("Installing Rust {VERSION} (1.1 GB) in {}", home.display());
    let staging = home.with_file_name(format!("staging-{}", std::process::id()));
    let (prefix, host) = (staging.join("rust"), ask_rustc(&["host-tuple"])?);
    let mut create = Command::new("micromamba");
    // The dependencies are a C toolchain, and the system has one.
    create.args(["create", "--yes", "--quiet", "--no-deps", "--channel", "conda-forge"]);
    create.arg("--prefix").arg(&prefix).arg(format!("rust={VERSION}"));
    create.args([&host, ARM_LINUX, APPLE_SILICON].map(|name| format!("rust-std-{name}={VERSION}")));
    create.env("CONDA_PKGS_DIRS", staging.join("packages"));
    let result = shell::run(&mut create).and_then(|()| {
        let _ = fs::remove_dir_all(prefix.join("share/doc"));
        // Another checkout may have got there first.
        Ok(fs::rename(&prefix, home).or_else(|error| home.is_dir().then_some(()).ok_or(error))?)
    });
    let _ = fs::remove_dir_all(&staging);
    result
}
