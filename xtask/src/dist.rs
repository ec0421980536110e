//! `cargo xtask dist`: the archive that a user downloads.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

/// Each shell, and the name under which it looks for a program's completions.
const COMPLETIONS: [(&str, &str); 3] =
    [("bash", "deltafin.bash"), ("zsh", "_deltafin"), ("fish", "deltafin.fish")];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Take this program, built for this machine, instead of making a release build
    #[arg(long, value_name = "FILE", conflicts_with = "features")]
    binary: Option<PathBuf>,
    /// Features to build with, such as cuda. They become part of the archive's name
    #[arg(long, value_delimiter = ',')]
    features: Vec<String>,
    /// The folder for the archive [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let features = args.features.join(",");
    let program = match args.binary {
        Some(program) => std::path::absolute(program)?,
        None => shell::build_deltafin(&["--locked", "--release", "--features", &features])?,
    };
    let version = shell::read(Command::new(&program).arg("--version"))?.replace(' ', "-");
    let host = shell::read(Command::new("rustc").args(["--print", "host-tuple"]))?;
    let name = [vec![version, host], args.features].concat().join("-");

    let out = args.out.unwrap_or_else(|| shell::root().join("target/dist"));
    let out = std::path::absolute(out)?;
    // Whatever `out` holds under the archive's own name, such as an unpacked one, is left alone.
    let stage = out.join(".deltafin-stage");
    let _ = fs::remove_dir_all(&stage);
    fill(&stage.join(&name), &program)?;
    let archive = out.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    // On macOS, tar would otherwise add a `._` file for each one.
    tar.env("COPYFILE_DISABLE", "1").current_dir(&stage).arg("-czf").arg(&archive).arg(&name);
    shell::run(&mut tar)?;
    fs::remove_dir_all(&stage)?;
    println!("{}", archive.display());
    Ok(())
}

fn fill(folder: &Path, program: &Path) -> Result<()> {
    for name in ["completions", "docs", "fuzz", "bench-results/gpu"] {
        let dir = folder.join(name);
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    }
    let copy = |from: &Path, to: &Path| {
        fs::copy(from, folder.join(to)).with_context(|| format!("cannot copy {}", from.display()))
    };
    copy(program, Path::new("deltafin"))?;
    let mut texts = ["README.md", "LICENSE", "fuzz/README.md"].map(PathBuf::from).to_vec();
    // What the README and its pages link to.
    let linked = [("docs", "md"), ("bench-results", "svg"), ("bench-results/gpu", "json")];
    for (dir, extension) in linked {
        for entry in shell::root().join(dir).read_dir()? {
            let path = Path::new(dir).join(entry?.file_name());
            if path.extension().is_some_and(|found| found == extension) {
                texts.push(path);
            }
        }
    }
    for path in texts {
        copy(&shell::root().join(&path), &path)?;
    }
    for (kind, name) in COMPLETIONS {
        let script = shell::read(Command::new(program).args(["completions", kind]))?;
        fs::write(folder.join("completions").join(name), script + "\n")?;
    }
    shell::run(Command::new(program).args(["manual", "--man"]).arg(folder.join("man")))
}
