//! What a plan means for a prompt, worked out without running it.

use deltafin_storage::projection::PromptPass;

use super::plan::Plan;
use super::prompt::{Prefill, Room};

#[doc(hidden)]
impl Plan {
    /// The passes that a session or the engine takes over a prompt of `tokens` that has the model to
    /// itself, if it fits.
    pub fn passes(&self, tokens: usize) -> Option<Vec<PromptPass>> {
        let vram = self.vram.as_ref().map(|vram| &vram.division);
        let room =
            Room { working: vram.unwrap_or(&self.ram).most(), ram: vram.map(|_| self.ram.most()) };
        let mut prefill = Prefill {
            costs: &self.costs,
            computed: 0,
            waiting: tokens,
            hidden_layers: 0,
            tower: &|_| Default::default(),
        };
        let mut passes = Vec::new();
        for size in prefill.passes(room).filter(|_| tokens <= self.max_context)? {
            let need = prefill.need(size)?;
            let kept = self.costs.layer_experts.filter(|_| size.chunks > 1).unwrap_or(0);
            let held = need.ram - kept + if vram.is_some() { 0 } else { need.working };
            let ahead =
                self.cache_for_pass(size.tokens, self.ram.spare.saturating_sub(held)).max(kept);
            let lent = self.ram.lent_for(held + ahead);
            passes.push(PromptPass {
                tokens: size.tokens,
                chunks: size.chunks,
                streamed_spine: self.spine_streamed
                    + self.ram.displaced_by(held + ahead)
                    + vram.map_or(0, |vram| vram.displaced_by(need.working)),
                cache_bytes: (self.ram.spare + lent - held).min(self.expert_cache.max(ahead)),
            });
            prefill.computed += size.tokens;
        }
        Some(passes)
    }
}
