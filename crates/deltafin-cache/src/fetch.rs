//! A request under way, and the experts that it delivers.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use crate::planner::{Key, Take};
use crate::runtime::{Resident, Runtime};
use crate::{CacheError, Delivery, MatrixPlace};

/// The experts of one [`request`](crate::ExpertCache::request), which are read whether or not
/// anyone is waiting. Dropping it cancels what is left.
pub struct Fetch {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) claim: u64,
}

/// The experts that a [`Fetch`] has yet to deliver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Undelivered {
    /// All of them.
    pub count: usize,
    /// Those whose reads have ended.
    pub ready: usize,
    /// Those that wait for a slot.
    pub unstarted: usize,
}

impl Fetch {
    /// What is left, for a caller that holds earlier batches and must know when to let them go.
    pub fn undelivered(&self) -> Undelivered {
        self.runtime.state.lock().planner.undelivered(self.claim)
    }

    /// Waits until an expert is ready, and returns all that are. Returns none once all have been
    /// delivered.
    ///
    /// Experts hold their slots, and the call waits for one to be free. So drop each batch before
    /// asking this or another fetch for more, unless some of its experts are [being read](Undelivered).
    pub fn next(&mut self, order: Delivery) -> Result<Vec<Expert>, CacheError> {
        let runtime = &self.runtime;
        let mut state = runtime.state.lock();
        loop {
            let taken = state.planner.take(self.claim, order);
            runtime.run(&mut state);
            match taken {
                Take::Ready(keys) => {
                    let lease = |key: Key| Expert {
                        resident: state.residents[key].clone().expect("a ready expert is resident"),
                        lease: Lease { runtime: runtime.clone(), key },
                    };
                    return Ok(keys.into_iter().map(lease).collect());
                }
                Take::Failed(key) => return Err(state.errors[&key].clone()),
                // A read that `run` started may have failed on the spot, with nobody asleep to wake.
                Take::Wait if state.planner.can_take(self.claim) => {}
                Take::Wait => {
                    let start = Instant::now();
                    runtime.delivery.wait(&mut state);
                    state.waited += start.elapsed();
                }
            }
        }
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        self.runtime.update(|state| state.planner.close(self.claim));
    }
}

impl fmt::Debug for Fetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetch").finish_non_exhaustive()
    }
}

/// One matrix of an expert, row by row, at any alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertMatrix<'a> {
    /// Four-bit values, with a scale byte for every 32.
    Mxfp4 {
        /// The values, two to a byte.
        packed: &'a [u8],
        /// The scale bytes.
        scales: &'a [u8],
    },
    /// Little-endian BF16 values.
    Bf16(&'a [u8]),
}

/// An expert in memory. Its slot is not reused until this is dropped.
pub struct Expert {
    // Fields drop in order, and this reference must be gone when the lease ends, so that the
    // runtime holds the only one and can take the slot back.
    resident: Arc<Resident>,
    lease: Lease,
}

struct Lease {
    runtime: Arc<Runtime>,
    key: Key,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.runtime.update(|state| state.planner.release(self.key));
    }
}

impl Expert {
    /// Its id within its layer.
    pub fn id(&self) -> usize {
        self.lease.runtime.name(self.lease.key).1
    }

    /// The gate projection.
    pub fn gate(&self) -> ExpertMatrix<'_> {
        self.matrix(0)
    }

    /// The up projection.
    pub fn up(&self) -> ExpertMatrix<'_> {
        self.matrix(1)
    }

    /// The down projection.
    pub fn down(&self) -> ExpertMatrix<'_> {
        self.matrix(2)
    }

    /// See [`Slot::attachment`](deltafin_io::Slot::attachment).
    pub fn attachment<T: Any + Send + Sync>(
        &self,
        make: impl FnOnce(*const [u8]) -> T,
    ) -> Option<Arc<T>> {
        self.resident.slot.attachment(make)
    }

    fn matrix(&self, index: usize) -> ExpertMatrix<'_> {
        let slot = &self.resident.slot;
        match self.resident.matrices[index].clone() {
            MatrixPlace::Mxfp4 { packed, scales } => {
                ExpertMatrix::Mxfp4 { packed: &slot[packed], scales: &slot[scales] }
            }
            MatrixPlace::Bf16(values) => ExpertMatrix::Bf16(&slot[values]),
        }
    }
}

impl fmt::Debug for Expert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Expert").field("id", &self.id()).finish_non_exhaustive()
    }
}
