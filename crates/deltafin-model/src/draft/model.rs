//! Small models that run beside a large one, on its device and out of its memory.

use std::path::Path;

use crate::memory::budget::Lease;
use crate::{Device, Error, Model, Plan, Result, Spine};

/// Tokens of context that the target keeps room for, whatever its drafters would like.
const LEAST_CONTEXT: usize = 256;
const LEAST_ROWS: usize = 16;

/// A dense model that drafts for another. Dropping it returns its memory to that one.
pub struct DraftModel {
    model: Model,
    _memory: Lease,
}

impl DraftModel {
    /// The most tokens of context that it has room for.
    pub const CONTEXT: usize = 2048;
    /// The most rows that it has room for in a pass.
    pub const ROWS: usize = 128;

    /// The bytes that [`open`](Self::open) will take, for
    /// [`Builder::set_aside`](crate::Builder::set_aside).
    pub fn memory(dir: &Path) -> Result<u64> {
        Self::need(
            &Model::builder(dir).device(Device::Cpu).spine(Spine::Int8).plan_for(u64::MAX)?,
            dir,
        )
    }

    /// Loads the model in `dir` as row-int8, since the target verifies every draft.
    pub fn open(target: &Model, dir: &Path) -> Result<Self> {
        let builder = || Model::builder(dir).spine(Spine::Int8).threads(target.plan().threads);
        let memory = target.lease_for_drafter(Self::need(
            &builder().device(Device::Cpu).plan_for(u64::MAX)?,
            dir,
        )?)?;
        Ok(Self { model: builder().device(target.plan().device).open()?, _memory: memory })
    }

    /// The model, for running passes.
    pub fn model(&self) -> &Model {
        &self.model
    }

    fn need(plan: &Plan, dir: &Path) -> Result<u64> {
        if plan.expert_bytes > 0 {
            return Err(Error::Invalid(format!(
                "{} is a mixture of experts, which is too slow to draft; use a small dense model",
                dir.display()
            )));
        }
        let working = plan.costs.sequence(Self::CONTEXT, 0) + plan.costs.pass(Self::ROWS, 2);
        Ok(plan.budget - plan.ram.spare + working)
    }
}

impl Model {
    /// Takes memory from the expert cache, the spine and the longest contexts.
    pub(crate) fn lease_for_drafter(&self, bytes: u64) -> Result<Lease> {
        let (costs, mut lease) = (&self.0.plan.costs, self.0.budgets.working.lease());
        let kept = costs.sequence(LEAST_CONTEXT, LEAST_ROWS) + costs.pass(LEAST_ROWS, LEAST_ROWS);
        lease.resize(bytes.saturating_add(kept))?;
        lease.shrink(bytes);
        Ok(lease)
    }
}
