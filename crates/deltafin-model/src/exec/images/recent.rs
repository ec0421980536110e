//! The rows of the latest images, for one that comes again where no snapshot covers it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::Model;
use crate::exec::model::Inner;
use crate::memory::budget::Lease;

/// The rows take at most one part in this many of the RAM, or else those of one image.
const RAM_ONE_IN: u64 = 128;

/// An image's rows, one after another.
pub(crate) type ImageRows = Arc<Vec<f32>>;

#[derive(Default)]
pub(crate) struct RecentImages {
    /// The one that was used last is at the back.
    entries: Mutex<VecDeque<Entry>>,
    computed: AtomicU64,
}

struct Entry {
    digest: [u8; 32],
    rows: ImageRows,
    lease: Lease,
}

impl Inner {
    pub(crate) fn recall_image(&self, digest: &[u8; 32]) -> Option<ImageRows> {
        let mut entries = self.images.entries.lock();
        let index = entries.iter().position(|entry| entry.digest == *digest)?;
        let entry = entries.remove(index)?;
        let rows = entry.rows.clone();
        entries.push_back(entry);
        Some(rows)
    }

    /// Keeps rows that the tower has just computed, if there is room.
    pub(crate) fn remember_image(&self, digest: &[u8; 32], rows: &ImageRows) {
        self.images.computed.fetch_add(1, Ordering::Relaxed);
        let (mut entries, bytes) = (self.images.entries.lock(), size_of_val(&rows[..]) as u64);
        entries.retain(|entry| entry.digest != *digest);
        while held(&entries) + bytes > self.plan.budget / RAM_ONE_IN
            && entries.pop_front().is_some()
        {}
        let mut lease = self.budgets.ram.lease();
        if lease.resize(bytes).is_ok() {
            entries.push_back(Entry { digest: *digest, rows: rows.clone(), lease });
        }
    }
}

/// For the engine.
#[doc(hidden)]
impl Model {
    /// How many images have gone through the tower.
    pub fn images_computed(&self) -> u64 {
        self.0.images.computed.load(Ordering::Relaxed)
    }

    /// What [`forget_an_image`](Self::forget_an_image) can free of the memory in which it computes.
    pub fn image_bytes(&self) -> u64 {
        if self.0.plan.vram.is_some() { 0 } else { held(&self.0.images.entries.lock()) }
    }

    /// Frees the rows that have gone unused for longest, if that makes room where it computes. Returns
    /// whether it did.
    pub fn forget_an_image(&self) -> bool {
        self.0.plan.vram.is_none() && self.0.images.entries.lock().pop_front().is_some()
    }
}

fn held(entries: &VecDeque<Entry>) -> u64 {
    entries.iter().map(|entry| entry.lease.bytes).sum()
}
