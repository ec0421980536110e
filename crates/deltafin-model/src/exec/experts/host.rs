//! Experts on the CPU, computed where they were read.

use deltafin_cache::{Delivery, Expert, ExpertCache};
use deltafin_kernels::{Backend, Mixture};

use super::{ExpertSink, Experts, mlp};
use crate::Result;
use crate::memory::costs::TILE_ROWS;

pub(crate) struct HostExperts(pub(crate) ExpertCache);

impl Experts for HostExperts {
    fn cache(&self) -> &ExpertCache {
        &self.0
    }

    fn sink<'a>(
        &'a self,
        _: &'a Backend,
        _: usize,
        rows: usize,
        width: usize,
    ) -> Box<dyn ExpertSink + 'a> {
        Box::new(HostSink { rows, width })
    }
}

struct HostSink {
    rows: usize,
    width: usize,
}

impl ExpertSink for HostSink {
    fn add(&mut self, mixture: &mut Mixture<'_>, ready: Vec<Expert>) -> Result<()> {
        let mlps = ready.iter().map(|expert| Ok((expert.id() as u32, mlp(expert, self.width)?)));
        Ok(mixture.add(&mlps.collect::<Result<Vec<_>>>()?)?)
    }

    /// An expert that comes early must keep its outputs until its turn. A long pass has no room for
    /// that, and enough to compute while it waits.
    fn delivery(&self) -> Delivery {
        if self.rows <= TILE_ROWS { Delivery::AsReady } else { Delivery::InOrder }
    }
}
