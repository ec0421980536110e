//! What each layer remembers of a sequence.
//!
//! A new kind of layer implements [`LayerState`], and reaches its state through a
//! [`Tile`](batch::Tile). Sequences, snapshots and the memory plan then work with it unchanged.

mod attention;
pub(crate) mod batch;
pub(crate) mod indexed;
pub(crate) mod kda;

use std::any::Any;
use std::slice;

use deltafin_kernels::{Backend, Saved};

use crate::memory::costs::StateSizes;
use crate::{Error, Result};

/// One layer's state. It may have *pages*, which hold an entry for each position and can be cut
/// anywhere, and a *recurrence*, which holds for one length only.
pub(crate) trait LayerState: Any + Send + Sync {
    fn sizes(&self) -> StateSizes;

    /// It is about to have `len` positions.
    fn expect(&mut self, _len: usize) {}

    /// Keeps the first `rows` of those that the last pass staged, after which it has `len` positions.
    fn commit(&mut self, ops: &Backend, len: usize, rows: usize) -> Result<()>;

    /// Drops staged rows, and any entries beyond `len` positions.
    fn truncate(&mut self, len: usize);

    /// Copies the recurrence, for [`roll_back`](Self::roll_back).
    fn set_rollback_point(&mut self) {}

    /// Moves the rollback point to the start of the sequence, which needs no copy.
    fn clear_rollback_point(&mut self) {}

    /// Returns the recurrence to the rollback point.
    fn roll_back(&mut self) {}

    fn save_page(&self, _ops: &Backend, _page: usize) -> Result<Vec<Saved>> {
        Ok(Vec::new())
    }

    fn save_recurrence(&self, _ops: &Backend) -> Result<Option<Saved>> {
        Ok(None)
    }

    /// The recurrence at each snapshot position of the last pass.
    fn take_snapshots(&mut self) -> Vec<Saved> {
        Vec::new()
    }

    /// Within a pass, goes back to `len` positions, where it took the last of its first `snapshots`.
    fn return_to_snapshot(&mut self, _ops: &Backend, len: usize, _snapshots: usize) -> Result<()> {
        self.truncate(len);
        Ok(())
    }

    /// Takes from `saved` what it gave to [`save_recurrence`](Self::save_recurrence).
    fn restore_recurrence(&mut self, _ops: &Backend, _saved: &mut SavedLayers<'_>) -> Result<()> {
        Ok(())
    }

    /// Takes from `saved` what it gave to the two methods that save.
    fn restore(&mut self, ops: &Backend, saved: &mut SavedLayers<'_>) -> Result<()>;
}

/// The saved state of `len` positions, from which each layer takes its own in turn.
pub(crate) struct SavedLayers<'a> {
    len: usize,
    pages: Vec<slice::Iter<'a, Saved>>,
    recurrence: slice::Iter<'a, Saved>,
}

impl<'a> SavedLayers<'a> {
    pub(crate) fn new(len: usize, pages: &[&'a [Saved]], recurrence: &'a [Saved]) -> Self {
        let pages = pages.iter().map(|page| page.iter()).collect();
        Self { len, pages, recurrence: recurrence.iter() }
    }

    fn next_pages(&mut self) -> Result<Vec<&'a Saved>> {
        self.pages.iter_mut().map(|page| page.next().ok_or_else(misfit)).collect()
    }

    fn next_recurrence(&mut self) -> Result<&'a Saved> {
        self.recurrence.next().ok_or_else(misfit)
    }

    /// Fails unless everything has been taken.
    pub(crate) fn finish(self) -> Result<()> {
        let mut parts = self.pages.iter().chain([&self.recurrence]);
        if parts.any(|part| part.len() > 0) { Err(misfit()) } else { Ok(()) }
    }
}

fn misfit() -> Error {
    Error::Invalid("the snapshot is of a model with other layers; delete it".into())
}
