//! Drafting from Kimi K3's own hidden states.

use std::time::Instant;

use deltafin_model::{DSpark, DSparkCache, Result, Taps};

use crate::drafter::blend;
use crate::{Drafter, Effort, Guess, Request};

/// Drafts with [`DSpark`], which must follow every pass of the sequence from its start.
pub struct DSparkDrafter {
    #[doc(hidden)]
    pub dspark: DSpark,
    /// Without one it sits the answer out, since a cache cannot be made from the tokens alone.
    #[doc(hidden)]
    pub cache: Option<DSparkCache>,
    max_context: usize,
    /// For one block; 0 until one has run.
    seconds: f64,
}

impl DSparkDrafter {
    /// For an empty sequence.
    pub fn new(dspark: &DSpark) -> Self {
        let cache = Some(dspark.cache());
        Self { dspark: dspark.clone(), cache, max_context: usize::MAX, seconds: 0.0 }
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
        let Some((cache, (&anchor, read))) = self.cache.as_mut().zip(request.tokens.split_last())
        else {
            return Ok(Vec::new());
        };
        // What lies beyond is rejected rows, or an answer that was taken back.
        cache.truncate(read.len());
        if cache.positions() < read.len() || request.tokens.len() > self.max_context {
            return Ok(Vec::new());
        }
        let began = Instant::now();
        let draft = cache.propose(anchor, request.limit)?;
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
        if self.cache.is_some() { self.dspark.taps() } else { &[] }
    }

    fn follow(&mut self, taps: &Taps) -> Result<()> {
        self.cache.as_mut().map_or(Ok(()), |cache| cache.append(taps))
    }

    fn fork(&self) -> Option<Box<dyn Drafter>> {
        let Self { max_context, seconds, .. } = *self;
        Some(Box::new(Self { max_context, seconds, ..Self::new(&self.dspark) }))
    }

    fn as_dspark(&mut self) -> Option<&mut DSparkDrafter> {
        Some(self)
    }
}
