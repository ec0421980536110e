//! The flags that choose drafters, and finding and loading those.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use deltafin_hub::SMOLLM2;
use deltafin_model::Model;
use deltafin_spec::{
    ContextDrafter, DraftLength, DrafterKind, DrafterWeights, Drafters, MAX_DRAFT,
};
use deltafin_sys::size;

use crate::terminal::progress::Bar;
use crate::{compat, hub, terminal};

/// Unless they are named, drafters get at most one part in this many of the memory.
const MEMORY_PARTS: u64 = 5;

#[derive(clap::Args, Clone)]
pub(crate) struct DraftArgs {
    /// What drafts the next tokens, which changes only the speed. A drafter that is named is used
    /// even where it loses time [default: auto]
    #[arg(long, value_name = "DRAFTER", value_enum)]
    pub(crate) draft: Option<Choice>,

    /// A DSpark, or a small Qwen3 or Llama, in place of the drafters that are installed
    #[arg(long, value_name = "DIR")]
    pub(crate) draft_model: Option<PathBuf>,

    /// The most draft tokens that one pass verifies [default: 191]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_DRAFT as i64))]
    pub(crate) draft_max: Option<u8>,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub(crate) enum Choice {
    #[default]
    Auto,
    Off,
    Context,
    Dspark,
    Text,
}

impl Choice {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Off => "off",
            Self::Context => "context",
            Self::Dspark => "dspark",
            Self::Text => "text",
        }
    }
}

impl DraftArgs {
    pub(crate) fn choice(&self) -> Choice {
        self.draft.unwrap_or_default()
    }

    pub(crate) fn copies_from_context(&self) -> bool {
        matches!(self.choice(), Choice::Auto | Choice::Context)
    }

    /// The drafters with weights for the model in `dir`. Each that cannot be used gets a warning.
    pub(crate) fn find(&self, dir: &Path, ram: u64) -> Vec<DrafterWeights> {
        let mut room = match self.choice() {
            Choice::Auto => ram.min(deltafin_sys::memory::available()) / MEMORY_PARTS,
            _ => u64::MAX,
        };
        let check = |(kind, folder): (DrafterKind, Result<PathBuf>)| {
            let found = folder.and_then(|dir| {
                let weights = DrafterWeights::check(kind, dir)?;
                ensure!(
                    weights.bytes <= room,
                    "it needs {}, too much of the memory; raise --ram, or pass --draft {}",
                    size::decimal(weights.bytes),
                    kind.name()
                );
                room -= weights.bytes;
                Ok(weights)
            });
            found.inspect_err(|error| Drafters::warn(kind.name(), &terminal::describe(error))).ok()
        };
        self.folders(dir).into_iter().filter_map(check).collect()
    }

    fn folders(&self, root: &Path) -> Vec<(DrafterKind, Result<PathBuf>)> {
        use DrafterKind::{DSpark, Text};
        let smallest = |kind: DrafterKind, command| {
            let dir = kind.installed(root).into_iter().next();
            vec![(kind, dir.ok_or_else(|| not_installed(command)))]
        };
        let is_k31 = deltafin_storage::is_kimi_k31(root) == Some(true);
        match (self.choice(), self.draft_model.clone()) {
            (choice @ (Choice::Off | Choice::Context), named) => {
                if named.is_some() {
                    tracing::warn!("--draft-model has no effect with --draft {}", choice.name());
                }
                Vec::new()
            }
            (Choice::Auto, Some(dir)) => vec![(DrafterKind::of(&dir), Ok(dir))],
            (Choice::Dspark, Some(dir)) => vec![(DSpark, Ok(dir))],
            (Choice::Text, Some(dir)) => vec![(Text, Ok(dir))],
            (Choice::Dspark, None) if is_k31 => {
                let error = anyhow::anyhow!("it drafts for Kimi K3 alone; pass --draft auto");
                vec![(DSpark, Err(error))]
            }
            (Choice::Dspark, None) => smallest(DSpark, "setup-dspark"),
            (Choice::Text, None) if is_granite(root) => vec![(Text, fetch_smollm2())],
            (Choice::Text, None) => smallest(Text, "setup-qwen"),
            (Choice::Auto, None) => {
                let mut folders = Vec::new();
                for (kind, choice) in [(DSpark, Choice::Dspark), (Text, Choice::Text)] {
                    let is_off = self.draft.is_none() && compat::turns_off(choice);
                    if is_off || kind == DSpark && is_k31 {
                        continue;
                    }
                    let mut dirs = kind.installed(root);
                    if kind == Text && is_granite(root) {
                        dirs.extend(hub::cache().ok().and_then(|cache| cache.find(&SMOLLM2)));
                    }
                    folders.extend(dirs.into_iter().map(|dir| (kind, Ok(dir))));
                }
                folders
            }
        }
    }

    /// Loads what was found, out of the memory of `model`.
    pub(crate) fn open(&self, model: &Model, found: Vec<DrafterWeights>) -> Result<Drafters> {
        let is_auto = self.choice() == Choice::Auto;
        let mut drafters = Drafters::default()
            .draft_length(if is_auto { DraftLength::Auto } else { DraftLength::Eager })
            .max_draft(self.draft_max.map_or(MAX_DRAFT, usize::from));
        if self.copies_from_context() {
            drafters = drafters.with(ContextDrafter::default());
        }
        let max_context = compat::dspark_max_context()?;
        for mut weights in found {
            if is_auto && self.draft_model.is_none() && !weights.is_worth_loading(model) {
                continue;
            }
            weights.max_context = max_context;
            let before = drafters.stats().len();
            if let Err(error) = drafters.load(model, &weights) {
                Drafters::warn(weights.kind.name(), &terminal::describe(&error.into()));
            }
            if let Some(stats) = drafters.stats().get(before) {
                say!(
                    "drafter: {} in {}, from {}",
                    stats.name,
                    size::decimal(weights.bytes),
                    weights.dir.display()
                );
            }
        }
        Ok(drafters)
    }
}

fn not_installed(command: &str) -> anyhow::Error {
    anyhow::anyhow!("it is not installed; run `deltafin {command}`, or pass --draft-model DIR")
}

/// Whether the model in `dir` is of the starter's family.
fn is_granite(dir: &Path) -> bool {
    let config =
        deltafin_storage::meta_dir(dir).ok().and_then(|dir| deltafin_storage::model_config(&dir));
    config.is_some_and(|config| config["model_type"] == "granitemoe")
}

fn fetch_smollm2() -> Result<PathBuf> {
    let cache = hub::cache()?;
    if let Some(dir) = cache.find(&SMOLLM2) {
        return Ok(dir);
    }
    if hub::is_offline() {
        bail!(
            "it is not downloaded and HF_HUB_OFFLINE is set; unset it, or pass --draft-model DIR"
        );
    }
    say!("Downloading the drafter {} once ({}).", SMOLLM2.id, size::decimal(SMOLLM2.bytes()));
    let bar = Bar::bytes("Downloading");
    Ok(cache.fetch(&hub::connect()?, &SMOLLM2, &mut |done, total| bar.set(done, total))?)
}
