//! Zeros in a store that has not matched the hub's hashes.
//!
//! Its checksums say only that it holds what it was given, which may have been a damaged file.

use deltafin_io::Slot;

use super::catalog::{Catalog, Stored, each_run};
use super::command;
use super::placement::Place;
use crate::Error;
use crate::spec::ExpertKind;
use crate::zeros::ZeroRule;

impl Catalog {
    /// What the user can do about zeros.
    pub(crate) fn zeros_remedy(&self) -> String {
        let remedy = match self.manifest.origin {
            Some(_) => format!("run {}", command("setup --full", &self.dir)),
            None => "download the model again, and pack it into a new folder".into(),
        };
        format!("the store was made from a damaged file, so {remedy}")
    }

    /// Reads one copy of a piece. Returns whether it is sound, and the error for any zeros in it.
    pub(crate) fn read_copy(
        &self,
        stored: &Stored,
        place: Place,
        scratch: &mut Slot,
    ) -> (bool, Option<Error>) {
        let mut has_zeros = false;
        let read = each_run(&self.blob_at(stored, &[place]), stored, scratch, |offset, padded| {
            let bytes = &padded[..padded.len().min((stored.len - offset) as usize)];
            has_zeros |= !self.manifest.checked && self.has_zeros(stored, offset, bytes);
            Ok(())
        });
        let error = has_zeros.then(|| Error::Zeros {
            what: self.geometry.describe(stored.entry),
            place: self.drives[&place.drive()].weights().display().to_string(),
            remedy: self.zeros_remedy(),
        });
        (read.is_ok(), error)
    }

    fn has_zeros(&self, stored: &Stored, offset: u64, bytes: &[u8]) -> bool {
        let (geometry, spec) = (&self.geometry, &self.geometry.spec);
        if geometry.spine_entries().contains(&stored.entry) {
            return geometry.released_tensor_of(stored.entry).is_some_and(|name| {
                let info = &self.contents.spine[name];
                ZeroRule::tensor(name, info, info.range.len)
                    .is_broken_by(bytes, stored.start + offset)
            });
        }
        // An expert begins with the weights of its three matrices.
        let start = stored.start as usize;
        let (len, down) = (spec.weight_bytes(), if spec.kind == ExpertKind::K3 { 1 } else { 2 });
        (0..3).any(|matrix| {
            let skipped = (matrix * len).saturating_sub(start).min(bytes.len());
            let within = start.saturating_sub(matrix * len) as u64;
            spec.zero_rule(matrix == down, len).is_broken_by(&bytes[skipped..], within)
        })
    }
}
