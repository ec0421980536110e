//! `deltafin setup-qwen`, and what the other commands that install a drafter share with it.

use std::path::Path;

use anyhow::{Result, bail};
use deltafin_install::DrafterFiles;

use crate::hub;
use crate::location::ModelArgs;
use crate::terminal::progress::Bar;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Hash the files that are there, and download nothing
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let root = args.model.folder()?;
    let action = if args.check { check } else { install };
    DrafterFiles::QWEN.into_iter().try_for_each(|drafter| action(drafter, &drafter.dir(&root)))
}

pub(crate) fn install(drafter: DrafterFiles, dir: &Path) -> Result<()> {
    if !drafter.is_at(dir) {
        let bar = Bar::long(drafter.name());
        drafter.install(&hub::online()?, dir, &|done, total| bar.set(done, total))?;
        crate::long_jobs::exclude_from_backups(dir);
    }
    outln!("{} is in {}.", drafter.name(), dir.display())
}

pub(crate) fn check(drafter: DrafterFiles, dir: &Path) -> Result<()> {
    if let Some(path) = drafter.damaged_files(dir).first() {
        bail!(
            "{} is missing or damaged; delete it if it is there, and run the same command without \
             --check",
            path.display()
        );
    }
    outln!("{} in {} is sound.", drafter.name(), dir.display())
}
