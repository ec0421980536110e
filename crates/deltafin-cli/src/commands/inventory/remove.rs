//! `deltafin rm`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use deltafin_sys::file::FileId;
use deltafin_sys::size;

use super::item::{Holding, Item};
use super::model_items;
use crate::conversation::library;
use crate::terminal::{self, Exit};
use crate::{location, stores};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A name or a folder that `deltafin list` shows, a store's folder, or a conversation's number
    #[arg(required = true, value_name = "NAME")]
    names: Vec<PathBuf>,

    /// Delete without asking
    #[arg(short, long)]
    yes: bool,

    /// Delete a store although one of its drives is not connected, and leave its files there
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    inventory: super::Args,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut items = Vec::<Item>::new();
    for name in &args.names {
        for item in find(name, args.inventory.items()?)? {
            item.check_deletable()?;
            if !args.force {
                check_connected(&item)?;
            }
            if items.iter().all(|chosen| (&chosen.name, &chosen.dir) != (&item.name, &item.dir)) {
                items.push(item);
            }
        }
    }
    for item in &items {
        for place in item.places() {
            let note = place.note.map(|note| format!(" ({note})")).unwrap_or_default();
            say!(
                "{}: {} in {}{note}",
                item.name,
                size::decimal(place.bytes),
                place.folder.display()
            );
        }
    }
    if !args.yes && !terminal::confirm("Delete this? It cannot be undone.")? {
        say!("Nothing is deleted.");
        return Err(Exit(1).into());
    }
    items.iter().try_for_each(Item::delete)?;
    for item in &items {
        let Holding::Store(store) = &item.holding else { continue };
        for share in store.shares.iter().filter(|share| share.stays_because.is_none()) {
            // Its drafters were still in it when the store went.
            if std::fs::remove_dir(&share.folder).is_err() && share.folder.exists() {
                say!(
                    "{} stays, since it has files that are not the store's.",
                    share.folder.display()
                );
            }
        }
    }
    if items.iter().any(|item| matches!(item.holding, Holding::Conversations(_))) {
        say!("{}", library::TRACES);
    }
    outln!("Deleted.")
}

fn check_connected(item: &Item) -> Result<()> {
    let Holding::Store(store) = &item.holding else { return Ok(()) };
    match store.shares.iter().find(|share| share.stays_because.is_some() && !share.folder.exists())
    {
        Some(away) => bail!(
            "{} is not connected, and nothing would remember it afterwards; connect its drive, or pass \
             --force and delete that folder yourself",
            away.folder.display()
        ),
        None => Ok(()),
    }
}

/// The item that `name` stands for. A store comes with its drafters.
fn find(name: &Path, mut items: Vec<Item>) -> Result<Vec<Item>> {
    let text = name.to_string_lossy();
    if text.parse::<u32>().is_ok() {
        return Ok(vec![Item::conversations(&text, vec![library::find(&text)?])?]);
    }
    if items.iter().any(|item| item.name == text) {
        items.retain(|item| item.name == text);
    } else {
        // One of Deltafin's own names never stands for a folder that happens to be here.
        let is_reserved = location::NAMES.contains(&&*text);
        let dir = if is_reserved { PathBuf::new() } else { stores::resolve(name)? };
        let is_it =
            |item: &Item| item.name != "history" && FileId::at(&item.dir) == FileId::at(&dir);
        if !dir.is_dir() {
            bail!("nothing is called {text}; `deltafin list` shows what there is");
        }
        items.retain(is_it);
        if items.is_empty() {
            items = model_items(text.to_string(), &dir).into_iter().take(1).collect();
        }
    }
    match &items[..] {
        [Item { holding: Holding::Store(_), name, dir, .. }] => {
            // A link to the store goes with it, and so cannot lead to its drafters afterwards.
            let mut all = model_items(name.clone(), &dir.canonicalize()?);
            all.retain(|item| !matches!(item.holding, Holding::Foreign));
            Ok(all)
        }
        [_] => Ok(items),
        several => {
            let folders: Vec<_> = several.iter().map(|item| terminal::quoted(&item.dir)).collect();
            bail!("several things are called {text}; name one of {}", folders.join(", "))
        }
    }
}
