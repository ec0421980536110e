//! `deltafin upgrade`: fast-forward the checkout, then rebuild. Weights are never touched.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, bail};

use crate::location::path_variable;

const PACKAGE: &str = "crates/deltafin-cli";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The Git checkout to update [default: the one that this program was built from]
    #[arg(long, value_name = "DIR")]
    checkout: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let program = env::current_exe().and_then(|path| path.canonicalize());
    let program = program.context("cannot tell where this program is; run it by its path")?;
    let checkout = find_checkout(args.checkout, &program)?;
    fast_forward(&checkout)?;

    // Even with nothing new, since the last build may have failed.
    let profile_dir = Path::new(env!("BUILD_PROFILE_DIR"));
    let build =
        Build { features: env!("BUILD_FEATURES"), target: env!("BUILD_TARGET"), profile_dir };
    let (arguments, built) = build.again(&checkout, &program);
    say!("Running cargo {}", arguments.join(" ".as_ref()).display());
    let status = Command::new(path_variable("CARGO").unwrap_or("cargo".into()))
        .args(&arguments)
        .current_dir(&checkout)
        .stdout(io::stderr())
        .status()
        .context("cannot run cargo; install Rust, then run `deltafin upgrade` again")?;
    if !status.success() {
        bail!(
            "the checkout is up to date, but the build failed, so this program is unchanged; deal \
             with cargo's message above and run `deltafin upgrade` again"
        );
    }
    if built == program {
        outln!("Upgraded {}.", built.display())
    } else {
        outln!("Built {}; use it in place of {}.", built.display(), program.display())
    }
}

fn find_checkout(named: Option<PathBuf>, program: &Path) -> Result<PathBuf> {
    let is_ours = |dir: &&Path| dir.join(".git").exists() && dir.join(PACKAGE).is_dir();
    let found = match &named {
        Some(dir) => Some(dir.as_path()).filter(is_ours),
        None => {
            let source = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
            program.ancestors().chain(source).find(is_ours)
        }
    };
    // Cargo marks its own copies of a repository, which are not ours to change.
    if found.is_some_and(|dir| dir.join(".cargo-ok").exists()) {
        bail!("this program came from `cargo install --git`; run that command again to upgrade it");
    }
    let found = found.with_context(|| {
        let place =
            named.as_ref().map_or("this program's source".into(), |d| d.display().to_string());
        format!("{place} is not a Git checkout of Deltafin; name one with --checkout DIR")
    })?;
    Ok(found.canonicalize()?)
}

fn fast_forward(checkout: &Path) -> Result<()> {
    let git = |arguments: &[&str]| -> Result<Result<String, String>> {
        let mut git = Command::new("git");
        // Set inside a hook, these would send Git to another repository.
        for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
            git.env_remove(variable);
        }
        let output = git.args(arguments).current_dir(checkout).stdin(Stdio::inherit()).output();
        let output = output.context("cannot run git; install it, then try again")?;
        let text =
            |bytes| String::from_utf8_lossy(bytes).split_whitespace().collect::<Vec<_>>().join(" ");
        Ok(if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(text(&output.stderr))
        })
    };
    let place = checkout.display();
    let failed = |what: &str, why: String| {
        anyhow::anyhow!(
            "cannot {what} {place}: {why}; put that right and run `deltafin upgrade` again"
        )
    };

    // Weights often lie untracked in the checkout, and do not make it dirty.
    let changes = git(&["status", "--porcelain", "--untracked-files=no"])?;
    if !changes.map_err(|why| failed("inspect", why))?.is_empty() {
        bail!("{place} has uncommitted changes, so nothing was done; commit or stash them first");
    }
    let Ok(upstream) = git(&["rev-parse", "--abbrev-ref", "@{upstream}"])? else {
        bail!("{place} is not on a branch that follows another; run `git switch main` there first");
    };
    git(&["fetch", "--quiet"])?.map_err(|why| failed("fetch updates for", why))?;
    let count = |range| git(&["rev-list", "--count", range])?.map_err(|why| failed("inspect", why));
    let (ahead, behind) = (count("@{upstream}..HEAD")?, count("HEAD..@{upstream}")?);
    if behind == "0" {
        say!("{place} has everything in {upstream}.");
        return Ok(());
    }
    if ahead != "0" {
        bail!(
            "{place} has diverged from {upstream} ({ahead} ahead, {behind} behind), so nothing was \
             done; run `git pull --rebase` there first"
        );
    }
    // Git would otherwise overwrite ignored files without a word, and weights are such files.
    git(&["merge", "--ff-only", "--no-overwrite-ignore", "--quiet", "@{upstream}"])?
        .map_err(|why| failed("fast-forward", why))?;
    say!("Fast-forwarded {place} to {upstream} ({behind} new).");
    Ok(())
}

/// How a binary was built.
struct Build<'a> {
    features: &'a str,
    target: &'a str,
    /// `TARGET_DIR/[TRIPLE/]PROFILE`.
    profile_dir: &'a Path,
}

impl Build<'_> {
    /// Cargo's arguments for the same build from `checkout`, and the binary that they make.
    fn again(&self, checkout: &Path, program: &Path) -> (Vec<OsString>, PathBuf) {
        let folder = self.profile_dir.file_name().unwrap_or_default();
        let mut target_dir = self.profile_dir.parent().unwrap_or(checkout);
        let mut arguments: Vec<OsString> = vec!["--locked".into(), "--profile".into()];
        arguments.push(if folder == "debug" { "dev".into() } else { folder.into() });
        arguments.push("--no-default-features".into());
        if !self.features.is_empty() {
            arguments.extend(["--features".into(), self.features.into()]);
        }
        let mut within = PathBuf::from(folder);
        if target_dir.ends_with(self.target) {
            arguments.extend(["--target".into(), self.target.into()]);
            within = Path::new(self.target).join(within);
            target_dir = target_dir.parent().unwrap_or(checkout);
        }

        let root = program.ancestors().nth(2).filter(|root| root.join(".crates.toml").exists());
        if let Some(root) = root {
            arguments.splice(..0, ["install", "--force", "--path", PACKAGE].map(Into::into));
            arguments.extend(["--root".into(), root.into()]);
            return (arguments, program.to_owned());
        }
        // A checkout that has moved has taken its target folder along.
        let fallback = checkout.join("target");
        let target_dir = if program.starts_with(target_dir) { target_dir } else { &fallback };
        arguments.splice(..0, ["build", "--package", "deltafin-cli"].map(Into::into));
        arguments.extend(["--target-dir".into(), target_dir.into()]);
        (arguments, target_dir.join(within).join("deltafin"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn again(features: &str, profile_dir: &str, program: &Path) -> (String, PathBuf) {
        let build = Build { features, target: "triple", profile_dir: Path::new(profile_dir) };
        let (arguments, built) = build.again(Path::new("/src"), program);
        (arguments.join(" ".as_ref()).into_string().unwrap(), built)
    }

    #[test]
    fn the_rebuild_keeps_features_profile_target_and_place() {
        let program = Path::new("/out/triple/release/deltafin");
        let (line, built) = again("cuda,metal", "/out/triple/release", program);
        assert_eq!(
            line,
            "build --package deltafin-cli --locked --profile release --no-default-features \
             --features cuda,metal --target triple --target-dir /out"
        );
        assert_eq!(built, program);

        let (line, built) = again("", "/old/target/debug", Path::new("/copied/deltafin"));
        assert!(line.ends_with("--profile dev --no-default-features --target-dir /src/target"));
        assert_eq!(built, Path::new("/src/target/debug/deltafin"));
    }

    #[test]
    fn an_installed_program_is_installed_again() {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join(".crates.toml"), "").unwrap();
        let program = root.path().join("bin/deltafin");
        let (line, built) = again("metal", "/src/target/release", &program);
        assert!(line.starts_with("install --force --path crates/deltafin-cli --locked"), "{line}");
        assert!(line.ends_with(&format!("--features metal --root {}", root.path().display())));
        assert_eq!(built, program);
    }
}
