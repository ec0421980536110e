//! Drafting from Kimi K3's own hidden states.

use std::time::Instant;

use deltafin_model::{DSpark, DSparkCache, Error, HiddenStates, Result, Saved};

use crate::drafter::blend;
use crate::{DraftRequest, DraftToken, Drafter, DrafterState, Effort};

/// Drafts with [`DSpark`], which must follow every pass of the sequence from its start.
pub struct DSparkDrafter {
    dspark: DSpark,
    /// Without one it sits the answer out, since a cache cannot be made from the tokens alone.
    cache: Option<DSparkCache>,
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

    fn propose(&mut self, request: DraftRequest<'_>) -> Result<Vec<DraftToken>> {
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
        Ok(draft.into_iter().map(|(id, confidence)| DraftToken { id, confidence }).collect())
    }

    fn effort(&self, _tokens: &[u32]) -> Effort {
        Effort { backlog: 0.0, draft: self.seconds }
    }

    fn holds_memory(&self) -> bool {
        true
    }

    fn hidden_layers(&self) -> &[usize] {
        if self.cache.is_some() { self.dspark.hidden_layers() } else { &[] }
    }

    fn follow(&mut self, hidden: &HiddenStates) -> Result<()> {
        let Some(cache) = &mut self.cache else { return Ok(()) };
        match cache.append(hidden) {
            Err(Error::GpuLost(_)) => cache.append(hidden),
            result => result,
        }
    }

    fn fork(&self) -> Option<Box<dyn Drafter>> {
        let Self { max_context, seconds, .. } = *self;
        Some(Box::new(Self { max_context, seconds, ..Self::new(&self.dspark) }))
    }

    fn state(&mut self) -> Option<&mut dyn DrafterState> {
        Some(self)
    }
}

impl DrafterState for DSparkDrafter {
    fn fingerprint(&self) -> &str {
        self.dspark.fingerprint()
    }

    fn page_bytes(&self) -> u64 {
        self.dspark.page_bytes()
    }

    fn positions(&self) -> usize {
        self.cache.as_ref().map_or(0, DSparkCache::positions)
    }

    fn save_page(&self, page: usize) -> Result<Vec<Saved>> {
        self.cache.as_ref().map_or(Ok(Vec::new()), |cache| cache.save_page(page))
    }

    fn restore(&mut self, len: usize, pages: &[&[Saved]]) -> Result<()> {
        self.cache = Some(self.dspark.restore(len, pages)?);
        Ok(())
    }

    fn miss_prefix(&mut self) {
        self.cache = None;
    }
}
