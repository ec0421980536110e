//! Drafters whose weights lie on disk: finding them, sizing them and loading them.

use std::path::{Path, PathBuf};

use deltafin_model::{DSpark, DraftModel, Model, Result, Spine};
use deltafin_storage::drafter_folders;

use crate::{DSparkDrafter, Drafters, TextDrafter};

/// How a drafter with weights works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DrafterKind {
    /// It reads Kimi K3's hidden states.
    DSpark,
    /// It is a small dense model that continues the text.
    Text,
}

impl DrafterKind {
    /// The kind of the drafter in `dir`, judging by its `config.json`.
    pub fn of(dir: &Path) -> Self {
        if DSpark::is_at(dir) { Self::DSpark } else { Self::Text }
    }

    /// What statistics and warnings call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::DSpark => "dspark",
            Self::Text => "text",
        }
    }

    /// The folders of the drafters of this kind that are installed beside the model in `root`, the
    /// smallest first.
    pub fn installed(self, root: &Path) -> Vec<PathBuf> {
        let names = match self {
            Self::DSpark => &[drafter_folders::DSPARK][..],
            Self::Text => &drafter_folders::QWEN,
        };
        names.iter().map(|name| root.join(name)).filter(|dir| dir.exists()).collect()
    }
}

/// A drafter's weights, which have been checked and not yet loaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DrafterWeights {
    /// How it works.
    pub kind: DrafterKind,
    /// Where it lies.
    pub dir: PathBuf,
    /// The memory that it will take, for [`Builder::set_aside`](deltafin_model::Builder::set_aside).
    pub bytes: u64,
    /// DSpark stops drafting beyond this many tokens. By default, measured acceptance decides.
    pub max_context: usize,
}

impl DrafterWeights {
    /// Checks the drafter in `dir`.
    pub fn check(kind: DrafterKind, dir: PathBuf) -> Result<Self> {
        let bytes = match kind {
            DrafterKind::DSpark => DSpark::memory(&dir, Spine::Int8)?,
            DrafterKind::Text => DraftModel::memory(&dir)?,
        };
        Ok(Self { kind, dir, bytes, max_context: usize::MAX })
    }

    /// Whether it could pay for its loading. A text drafter cannot, beside a small model that is all
    /// in memory.
    pub fn is_worth_loading(&self, target: &Model) -> bool {
        let plan = target.plan();
        let is_quick =
            plan.expert_cache >= plan.expert_bytes && plan.spine_resident < 4 * self.bytes;
        self.kind != DrafterKind::Text || !is_quick
    }
}

impl Drafters {
    /// Loads a drafter out of the memory of `target` and adds it.
    pub fn load(&mut self, target: &Model, weights: &DrafterWeights) -> Result<()> {
        let (dir, name) = (&weights.dir, weights.kind.name());
        if weights.kind == DrafterKind::DSpark {
            let drafter = DSparkDrafter::new(&DSpark::open(target, dir, Spine::Int8)?);
            *self = std::mem::take(self).with(drafter.max_context(weights.max_context));
        } else {
            let is_second = self.stats().iter().any(|stats| stats.name == name);
            let drafter =
                TextDrafter::open(target, dir)?.named(if is_second { "text-large" } else { name });
            *self = std::mem::take(self).with(drafter);
        }
        Ok(())
    }
}
