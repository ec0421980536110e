//! Drafting from Kimi K3's own hidden states.

use std::time::Instant;

use deltafin_model::{DSpark, DSparkCache, Result, Taps};

use crate::drafter::blend;
use crate::{Drafter, Effort, Guess, Request};

/// Drafts with [`DSpark`], which must follow every pass of the sequence from its start.
pub struct DSparkDrafter {
    taps: Vec<usize>,
    cache: DSparkCache,
    max_context: usize,
    /// For one block; 0 until one has run.
    seconds: f64,
}

impl DSparkDrafter {
    /// For an empty sequence.
    pub fn new(dspark: &DSpark) -> Self {
        Self::resume(dspark, dspark.cache())
    }

    /// For a sequence that was saved together with `cache`.
    pub fn resume(dspark: &DSpark, cache: DSparkCache) -> Self {
        Self { taps: dspark.taps().to_vec(), cache, max_context: usize::MAX, seconds: 0.0 }
    }

    /// Stops drafting beyond this many tokens. Without it, measured acceptance decides.
    #[must_use]
    pub fn max_context(self, max_context: usize) -> Self {
        Self { max_context, ..self }
    }
}

impl Drafter for DSparkDrafter {
    fn name(&self) -> &str {
        "dspark"
    }

    fn propose(&mut self, request: Request<'_>) -> Result<Vec<Guess>> {
        let Some((&anchor, read)) = request.tokens.split_last() else { return Ok(Vec::new()) };
        // What lies beyond is rejected rows, or an answer that was taken back.
        self.cache.truncate(read.len());
        if self.cache.positions() < read.len() || request.tokens.len() > self.max_context {
            return Ok(Vec::new());
        }
        let began = Instant::now();
        let draft = self.cache.propose(anchor, request.limit)?;
        blend(&mut self.seconds, began.elapsed().as_secs_f64());
        Ok(draft.into_iter().map(|(id, confidence)| Guess { id, confidence }).collect())
    }

    fn effort(&self, _tokens: &[u32]) -> Effort {
        Effort { backlog: 0.0, draft: self.seconds }
    }

    fn holds_memory(&self) -> bool {
        true
    }

    fn taps(&self) -> &[usize] {
        &self.taps
    }

    fn follow(&mut self, taps: &Taps) -> Result<()> {
        self.cache.append(taps)
    }

    fn dspark_cache(&self) -> Option<&DSparkCache> {
        Some(&self.cache)
    }
}
