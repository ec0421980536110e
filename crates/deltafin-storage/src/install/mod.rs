//! Bringing a model from a hub to this machine.

pub(crate) mod remote;

use deltafin_io::ReadPlan;

use crate::ExpertSpec;
use crate::cache::ExpertRead;

/// Downloads made during a run are not kept on a drive with less room than this.
pub(crate) const KEEP_FREE: u64 = 1 << 30;

/// The read of an expert whose released bytes lie at the start of its slot.
pub(crate) fn back_to_back(spec: &ExpertSpec, plan: ReadPlan) -> ExpertRead {
    let mut end = 0;
    let parts = spec.part_bytes().into_iter().map(|len| {
        end += len;
        end - len..end
    });
    spec.read(plan, &parts.collect::<Vec<_>>())
}
