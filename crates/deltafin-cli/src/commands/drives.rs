//! `deltafin drives`: shows and changes where a store lies.

use std::path::PathBuf;

use anyhow::Result;
use deltafin_storage::store::{self, Changes, DriveOptions};
use deltafin_sys::size;

use super::pack::{CopyArgs, parse_drive};
use crate::location::ModelArgs;
use crate::terminal::progress::Bar;

#[derive(clap::Args)]
#[command(
    mut_arg("model", |arg| arg.global(true)),
    mut_arg("model_root", |arg| arg.global(true))
)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,

    #[command(flatten)]
    model: ModelArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each drive's speed, share and free space (the default)
    List,

    /// Add drives and move their share to them, or change a drive's limit
    Add {
        /// A folder on the drive, and perhaps the most to put there
        #[arg(required = true, value_name = "DIR[=SIZE]", value_parser = parse_drive)]
        drives: Vec<DriveOptions>,

        #[command(flatten)]
        copies: CopyArgs,
    },

    /// Move everything off drives and stop using them
    Remove {
        /// The folders, as listed
        #[arg(required = true, value_name = "DIR")]
        drives: Vec<PathBuf>,

        /// Go on even if the only copy of something cannot be read
        #[arg(long)]
        force: bool,

        #[command(flatten)]
        copies: CopyArgs,
    },

    /// Share the store out anew, or finish a change that was interrupted
    Rebalance {
        /// Measure the drives' speeds again
        #[arg(long)]
        measure: bool,

        #[command(flatten)]
        copies: CopyArgs,
    },

    /// Point to a drive that is now mounted somewhere else, or claim it for a store that has moved
    Relocate {
        /// The drive's folder, where it is now
        #[arg(value_name = "DIR")]
        drive: PathBuf,
    },
}

pub(crate) fn run(args: Args) -> Result<()> {
    let dir = args.model.existing()?;
    let none = Changes::default();
    let request = match args.action.unwrap_or(Action::List) {
        Action::List => None,
        Action::Add { drives, copies } => {
            Some((drives.into_iter().fold(none, Changes::add_drive), copies))
        }
        Action::Remove { drives, force, copies } => {
            Some((drives.into_iter().fold(none, Changes::remove_drive).force(force), copies))
        }
        Action::Rebalance { measure, copies } => Some((none.measure(measure), copies)),
        Action::Relocate { drive } => {
            let before = store::relocate(&dir, &drive)?;
            if drive.canonicalize().is_ok_and(|now| now == before) {
                say!("The drive at {} belongs to this store.", before.display());
            } else {
                say!("The drive that was at {} is now at {}.", before.display(), drive.display());
            }
            None
        }
    };
    if let Some((mut changes, copies)) = request {
        changes = copies.copies.into_iter().fold(changes, Changes::copies);
        changes = changes.allow_same_disk(copies.allow_same_disk);
        changes = copies.spare.into_iter().fold(changes, Changes::spare);
        changes = copies.usage(&dir)?.into_iter().fold(changes, Changes::usage);
        crate::long_jobs::keep_awake();
        let (checking, moving) = (Bar::long("Checking"), Bar::long("Moving"));
        let moved = store::rebalance(
            &dir,
            &changes,
            &|done, total| checking.set(done, total),
            &|done, total| moving.set(done, total),
        )?;
        drop((checking, moving));
        store::status(&dir)?
            .drives
            .iter()
            .for_each(|drive| crate::long_jobs::exclude_from_backups(&drive.folder));
        say!("Moved {}.", size::decimal(moved));
    }
    outln!("{}", store::status(&dir)?)
}
