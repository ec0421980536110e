//! `deltafin verify`: checks every copy in a store, and repairs it on request.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use deltafin_hub::STARTER;
use deltafin_storage::{
    Upstream, Weights,
    store::{self, Repair},
};

use crate::{care, compat, hub, location::ModelArgs, terminal::progress::Bar};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Restore what is damaged from another copy, or else download it
    #[arg(long)]
    repair: bool,

    /// Take what is lost from the same model in this folder, rather than download it
    #[arg(long, value_name = "DIR", requires = "repair")]
    from: Option<PathBuf>,

    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let dir = args.model.existing()?;
    care::stay_awake();
    if !store::is_store(&dir) && Upstream::is_at(&dir) {
        return upstream(&dir, args.repair);
    }
    if hub::cache().is_ok_and(|cache| cache.find(&STARTER).as_ref() == Some(&dir)) {
        return starter(&dir);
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

fn upstream(dir: &Path, repair: bool) -> Result<()> {
    ensure!(
        !repair,
        "{} is an upstream install, which Deltafin never modifies; run `deltafin verify` without \
         --repair to see what is damaged",
        dir.display()
    );
    let bar = Bar::long("Verifying");
    let install = Upstream::open(dir, &compat::open_options())?;
    let (problems, unchecked) = install.verify(&|done, total| bar.set(done, total))?;
    drop(bar);
    problems.iter().for_each(|problem| say!("{problem}"));
    ensure!(
        problems.is_empty(),
        "the install is damaged; move the bad files away, and `deltafin setup --full` downloads \
         them again"
    );
    outln!(
        "Found no damage. {unchecked} experts have no second copy or hash to be checked against."
    )
}
