//! The flags that choose drafters, and finding and loading those.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use deltafin_hub::SMOLLM2;
use deltafin_model::{Companion, DSpark, Model, Spine};
use deltafin_spec::{ContextDrafter, DSparkDrafter, Drafters, MAX_DRAFT, TextDrafter, Width};
use deltafin_storage::install::Drafter;

use crate::{compat, hub, size, terminal, terminal::progress::Bar};

/// Unless they are named, drafters get at most one part in this many of the memory.
const MEMORY_PARTS: u64 = 5;

#[derive(clap::Args, Clone)]
pub(crate) struct DraftArgs {
    /// What guesses the next tokens, which changes only the speed. A drafter that is named is used
    /// even where it loses time [default: auto]
    #[arg(long, value_name = "DRAFTER", value_enum)]
    pub(crate) draft: Option<Choice>,

    /// A DSpark, or a small Qwen3 or Llama, in place of the drafters that are installed
    #[arg(long, value_name = "DIR")]
    pub(crate) draft_model: Option<PathBuf>,

    /// The most guesses that one pass checks [default: 63]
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

/// A drafter's weights, which have been checked and not yet loaded.
pub(crate) struct Found {
    /// [`Choice::Dspark`] or [`Choice::Text`].
    kind: Choice,
    dir: PathBuf,
    pub(crate) bytes: u64,
}

impl DraftArgs {
    pub(crate) fn choice(&self) -> Choice {
        self.draft.unwrap_or_default()
    }

    pub(crate) fn copies_from_context(&self) -> bool {
        matches!(self.choice(), Choice::Auto | Choice::Context)
    }

    /// The drafters with weights for the model in `dir`. Each that cannot be used gets a warning.
    pub(crate) fn find(&self, dir: &Path, ram: u64) -> Vec<Found> {
        let mut room = match self.choice() {
            Choice::Auto => ram.min(deltafin_storage::memory::available()) / MEMORY_PARTS,
            _ => u64::MAX,
        };
        let check = |(kind, folder): (Choice, Result<PathBuf>)| {
            let found = folder.and_then(|dir| {
                let bytes = match kind {
                    Choice::Dspark => DSpark::memory(&dir, Spine::Int8)?,
                    _ => Companion::memory(&dir)?,
                };
                ensure!(
                    bytes <= room,
                    "it needs {}, too much of the memory; raise --ram, or pass --draft {}",
                    size::human(bytes),
                    kind.name()
                );
                room -= bytes;
                Ok(Found { kind, dir, bytes })
            });
            found.inspect_err(|error| Drafters::warn(kind.name(), &terminal::describe(error))).ok()
        };
        self.folders(dir).into_iter().filter_map(check).collect()
    }

    fn folders(&self, root: &Path) -> Vec<(Choice, Result<PathBuf>)> {
        let (dspark, qwen) = (Drafter::DSPARK.dir(root), Drafter::QWEN.map(|one| one.dir(root)));
        let mut qwen = qwen.into_iter().filter(|dir| dir.exists());
        match (self.choice(), self.draft_model.clone()) {
            (choice @ (Choice::Off | Choice::Context), named) => {
                if named.is_some() {
                    tracing::warn!("--draft-model has no effect with --draft {}", choice.name());
                }
                Vec::new()
            }
            (Choice::Auto, Some(dir)) if DSpark::is_at(&dir) => vec![(Choice::Dspark, Ok(dir))],
            (Choice::Auto, Some(dir)) => vec![(Choice::Text, Ok(dir))],
            (kind, Some(dir)) => vec![(kind, Ok(dir))],
            (Choice::Dspark, None) => {
                let found = Some(dspark).filter(|dir| dir.exists());
                vec![(Choice::Dspark, found.ok_or_else(|| not_installed("setup-dspark")))]
            }
            (Choice::Text, None) if is_granite(root) => vec![(Choice::Text, fetch_smollm2())],
            (Choice::Text, None) => {
                vec![(Choice::Text, qwen.next().ok_or_else(|| not_installed("setup-qwen")))]
            }
            (Choice::Auto, None) => {
                let smollm2 = is_granite(root).then(|| hub::cache().ok()?.find(&SMOLLM2)).flatten();
                let dspark = dspark.exists().then_some((Choice::Dspark, dspark));
                let texts = qwen.chain(smollm2).map(|dir| (Choice::Text, dir));
                let is_allowed = |kind| self.draft.is_some() || !compat::turns_off(kind);
                let allowed = dspark.into_iter().chain(texts).filter(|(kind, _)| is_allowed(*kind));
                allowed.map(|(kind, dir)| (kind, Ok(dir))).collect()
            }
        }
    }

    /// Loads what was found, out of the memory of `model`.
    pub(crate) fn open(&self, model: &Model, found: Vec<Found>) -> Result<Drafters> {
        let is_auto = self.choice() == Choice::Auto;
        let mut drafters = Drafters::default()
            .width(if is_auto { Width::Auto } else { Width::Eager })
            .max_draft(self.draft_max.map_or(MAX_DRAFT, usize::from));
        if self.copies_from_context() {
            drafters = drafters.with(ContextDrafter::default());
        }
        let max_context = compat::dspark_max_context()?;
        for Found { kind, dir, bytes } in found {
            // Unasked, a drafter is not worth its loading beside a small model that is all in memory.
            let plan = model.plan();
            let is_quick =
                plan.expert_cache >= plan.expert_bytes && plan.spine_resident < 4 * bytes;
            if is_auto && is_quick && kind == Choice::Text && self.draft_model.is_none() {
                continue;
            }
            let before = drafters.stats().len();
            drafters = if kind == Choice::Dspark {
                let opened = DSpark::open(model, &dir, Spine::Int8);
                let drafter = |dspark| DSparkDrafter::new(&dspark).max_context(max_context);
                drafters.with_opened(kind.name(), opened.map(drafter))
            } else {
                let is_second = drafters.stats().iter().any(|stats| stats.name == "text");
                let name = if is_second { "text-large" } else { "text" };
                drafters
                    .with_opened(name, TextDrafter::open(model, &dir).map(|one| one.named(name)))
            };
            if let Some(stats) = drafters.stats().get(before) {
                say!("drafter: {} in {}, from {}", stats.name, size::human(bytes), dir.display());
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
        deltafin_storage::meta_dir(dir).ok().and_then(|dir| crate::input::model_config(&dir));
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
    say!("Downloading the drafter {} once ({}).", SMOLLM2.id, size::human(SMOLLM2.bytes()));
    let bar = Bar::bytes("Downloading");
    Ok(cache.fetch(&hub::connect()?, &SMOLLM2, &mut |done, total| bar.set(done, total))?)
}
