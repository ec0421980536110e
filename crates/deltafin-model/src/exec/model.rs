//! An open model.

use std::path::PathBuf;
use std::sync::Arc;

use deltafin_kernels::Backend;
use deltafin_text::{PromptImage, Tokenizer};

use super::experts::Experts;
use super::images::recent::RecentImages;
use super::images::tower::Tower;
use super::sharing::Budgets;
use super::spine::SpineMemory;
use crate::arch::graph::{Common, Graph};
use crate::memory::prompt::Need;
use crate::{Error, Family, Feed, Pass, Plan, Result, Sequence};

/// Up to this many rows, memory and not arithmetic sets a CPU's pace.
const FEW_ROWS: usize = 4;

/// A model that is ready to run. Clones are cheap, and share its weights, cache and threads.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) family: Family,
    pub(crate) graph: Box<dyn Graph>,
    pub(crate) ops: Backend,
    /// The threads that a pass of few rows leaves to the readers.
    pub(crate) spared_threads: usize,
    pub(crate) spine: Arc<SpineMemory>,
    /// Absent in a dense model.
    pub(crate) experts: Option<Arc<dyn Experts>>,
    /// Or why the model has none that can be used.
    pub(crate) tower: Result<Tower>,
    pub(crate) images: RecentImages,
    /// About the arithmetic of one row, against which the tower's is weighed.
    pub(crate) row_flops: f64,
    pub(crate) plan: Plan,
    pub(crate) budgets: Budgets,
    pub(crate) fingerprint: String,
    pub(crate) tokenizer: Option<Tokenizer>,
    pub(crate) stop_ids: Vec<u32>,
    pub(crate) meta_dir: PathBuf,
}

impl Inner {
    pub(crate) fn common(&self) -> &Common {
        &self.graph.shape().common
    }

    pub(crate) fn tower(&self) -> Result<&Tower> {
        let refuse = |reason| Error::Invalid(format!("this model cannot read images: {reason}"));
        self.tower.as_ref().map_err(refuse)
    }

    /// What the tower needs for the largest of `images`, and the rows of them all. `ram` is zero unless
    /// that is another memory than the one in which the model computes.
    pub(crate) fn tower_need<'a>(&self, images: impl Iterator<Item = &'a PromptImage>) -> Need {
        let Ok(tower) = &self.tower else { return Need::default() };
        let (mut working, mut ram, mut rows) = (0, 0, 0);
        for image in images {
            let need = tower.need(&self.ops, image.scaled());
            (working, ram) = (need.working.max(working), need.ram.max(ram));
            rows += image.scaled().tokens() as u64 * self.plan.costs.hidden_row;
        }
        match self.plan.vram {
            Some(_) => Need { working, ram: ram + rows },
            None => Need { working: working + ram + rows, ram: 0 },
        }
    }

    /// The threads for a pass of `rows`. One of a few is many short jobs at memory's pace, each of which
    /// would wait for a thread that a reader's checksum has displaced. So it leaves the readers room.
    pub(crate) fn threads_for(&self, rows: usize) -> usize {
        let reads = self.plan.expert_cache < self.plan.expert_bytes;
        self.plan.threads - if rows <= FEW_ROWS && reads { self.spared_threads } else { 0 }
    }
}

impl Model {
    /// Its architecture.
    pub fn family(&self) -> Family {
        self.0.family
    }

    /// How its memory is divided.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// The length of a row of logits.
    pub fn vocab_size(&self) -> usize {
        self.0.common().vocab
    }

    /// How many layers a pass runs.
    pub fn layers(&self) -> usize {
        self.0.common().layers
    }

    /// The most tokens in a sequence, by the model's own limit and by memory.
    pub fn max_context(&self) -> usize {
        self.0.plan.max_context
    }

    /// Its tokenizer and chat format. A model without them still takes and gives ids.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.as_ref().ok_or_else(|| Error::NoTokenizer(self.0.meta_dir.clone()))
    }

    /// The ids that end generation.
    pub fn stop_ids(&self) -> &[u32] {
        &self.0.stop_ids
    }

    /// An empty sequence, for callers that run passes themselves.
    pub fn sequence(&self) -> Sequence {
        Sequence::new(self.clone())
    }

    /// A forward pass over `feeds`. Nothing is checked or computed until it advances.
    pub fn pass(&self, feeds: impl IntoIterator<Item = Feed>) -> Pass {
        Pass::new(self.clone(), feeds.into_iter().collect())
    }

    pub(crate) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        let vocab = self.vocab_size();
        match ids.iter().find(|&&id| id as usize >= vocab) {
            Some(&id) => Err(Error::UnknownId { id, vocab }),
            None if ids.is_empty() => Err(Error::EmptyPrompt),
            None => Ok(()),
        }
    }

    pub(crate) fn check_length(&self, tokens: usize) -> Result<()> {
        let (limit, positions) = (self.max_context(), self.0.common().max_positions);
        match tokens {
            _ if tokens > positions => {
                Err(Error::ContextExceeded { tokens, limit: positions, by_memory: false })
            }
            _ if tokens > limit => Err(Error::ContextExceeded { tokens, limit, by_memory: true }),
            _ => Ok(()),
        }
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Model").field(&self.0.family).field(&self.0.meta_dir).finish()
    }
}
