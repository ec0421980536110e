//! `deltafin verify`: reads all of a model's weights to check them, and repairs a store on request.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use deltafin_hub::STARTER;
use deltafin_storage::store::{self, Repair};
use deltafin_storage::{Upstream, Weights};

use crate::location::ModelArgs;
use crate::terminal::progress::Bar;
use crate::{compat, hub};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Restore what is damaged from another copy, or else download it
    #[arg(long)]
    repair: bool,

    /// Take what is lost from the same model in this folder, rather than download it
    #[arg(long, value_name = "DIR", requires = "repair")]
    from: Option<PathBuf>,

    /// Check a checkpoint against the hashes of this repository [default: the one it came from]
    #[arg(long, value_name = "OWNER/NAME", conflicts_with = "repair")]
    repo: Option<String>,

    /// That repository's branch, tag or commit
    #[arg(long, requires = "repo", default_value = "main")]
    revision: String,

    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let dir = args.model.existing()?;
    crate::long_jobs::keep_awake();
    if hub::cache().is_ok_and(|cache| cache.find(&STARTER).as_ref() == Some(&dir)) {
        return starter(&dir);
    }
    let is_store = store::is_store(&dir);
    ensure!(
        args.repo.is_none() || !is_store && !Upstream::is_at(&dir),
        "{} is not a checkpoint, and knows where it came from; leave --repo out",
        dir.display()
    );
    if !is_store {
        return in_place(&dir, &args);
    }
    let mut repair = Repair::default();
    if let Some(from) = &args.from {
        repair = repair.source(Weights::open(from, &compat::open_options())?);
    }
    if args.repair && !hub::is_offline() {
        repair = repair.hub(hub::connect()?);
    }
    let bar = Bar::long("Verifying");
    let repair = args.repair.then_some(&repair);
    let report = store::verify(&dir, repair, &|done, total| bar.set(done, total))?;
    drop(bar);
    let printed = outln!("{report}");
    // Damage decides the exit status even if nobody reads the report.
    report.problem.map_or(printed, |problem| Err(anyhow!(problem)))
}

fn starter(dir: &Path) -> Result<()> {
    for file in STARTER.files() {
        let path = dir.join(&file.name);
        ensure!(
            file.is_intact_at(&path),
            "{} is damaged; delete it, and the next run downloads it again",
            path.canonicalize().as_ref().unwrap_or(&path).display()
        );
    }
    outln!("The starter is sound.")
}

fn in_place(dir: &Path, args: &Args) -> Result<()> {
    ensure!(
        !args.repair,
        "{} is not a store, and Deltafin never modifies a checkpoint or an upstream install; run \
         `deltafin verify` without --repair to see what is damaged",
        dir.display()
    );
    let repo = match &args.repo {
        Some(id) => Some(hub::online()?.repo(id, &args.revision)?),
        None => None,
    };
    let bar = Bar::long("Verifying");
    let progress = |done, total| bar.set(done, total);
    let audit = deltafin_install::audit(dir, &hub::open_options(), repo.as_ref(), &progress)?;
    drop(bar);
    audit.problems.iter().for_each(|problem| say!("{problem}"));
    let printed = outln!("{audit}");
    let remedy = match Upstream::is_at(dir) {
        true => "move the bad files away, and `deltafin setup --full` downloads them again",
        false => "delete the bad files, and download or convert them again",
    };
    ensure!(audit.problems.is_empty(), "the model is damaged; {remedy}");
    printed
}
