//! Experts on a GPU that shares RAM with the CPU, computed where they were read.

use std::sync::Arc;

use deltafin_cache::{Expert, ExpertCache};
use deltafin_kernels::{Backend, Gpu, Mixture};

use super::gpu::{add_on_gpu, matrices, pin};
use super::{ExpertSink, Experts};
use crate::Result;

pub(crate) struct UnifiedExperts {
    pub(crate) cache: ExpertCache,
    pub(crate) gpu: Gpu,
}

impl Experts for UnifiedExperts {
    fn cache(&self) -> &ExpertCache {
        &self.cache
    }

    fn sink<'a>(
        &'a self,
        _: &'a Backend,
        _: usize,
        _: usize,
        width: usize,
    ) -> Box<dyn ExpertSink + 'a> {
        Box::new(UnifiedSink { gpu: &self.gpu, width })
    }
}

struct UnifiedSink<'a> {
    gpu: &'a Gpu,
    width: usize,
}

impl ExpertSink for UnifiedSink<'_> {
    fn add(&mut self, mixture: &mut Mixture<'_>, ready: Vec<Expert>) -> Result<()> {
        let mut on_gpu = Vec::new();
        for expert in &ready {
            let (matrices, pinned) = (matrices(expert, self.width)?, pin(self.gpu, expert));
            // SAFETY: a slot stays as it is while its expert lives, and `ready` outlives `on_gpu`.
            on_gpu.push((
                expert.id() as u32,
                Arc::new(unsafe { self.gpu.place(&matrices, pinned) }?),
            ));
        }
        add_on_gpu(mixture, &on_gpu)?;
        for (_, weights) in &on_gpu {
            weights.wait()?;
        }
        Ok(())
    }
}
