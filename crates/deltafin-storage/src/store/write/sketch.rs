//! A store that is placed and never written, for projections.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use deltafin_io::{Check, Location, ReadPlan};

use super::options::StoreOptions;
use super::place::{DriveOffer, Redundancy, place};
use crate::store::format::WEIGHTS_FILE;
use crate::store::format::geometry::Geometry;
use crate::store::format::placement::{Place, Placement};
use crate::{Contents, Error, ExpertSpec, Result, scale4};

/// Where `pack` would put a model's experts, given drives with room to spare.
pub(crate) struct Sketch {
    geometry: Geometry,
    placement: Placement,
    file: Arc<Path>,
}

impl Sketch {
    /// `rates` are the drives' bytes a second.
    pub(crate) fn new(spec: &ExpertSpec, rates: &[f64], copies: usize) -> Result<Self> {
        let (shards, spine, starts) = (Vec::new(), BTreeMap::new(), Vec::new());
        let contents = Contents { spec: spec.clone(), shards, spine, starts };
        let piece_bytes = Geometry::piece_bytes_for(spec, StoreOptions::new("").piece_bytes);
        let geometry = Geometry::new(&contents, piece_bytes, None)?;
        let capacity = geometry.total_room();
        let room =
            |(drive, &rate): (usize, &f64)| DriveOffer { drive, capacity, speed: rate as u64 };
        let rooms: Vec<_> = rates.iter().enumerate().map(room).collect();
        let redundancy = Redundancy { copies, spare: 0, ranked: &[], sparse: false };
        let placement =
            place(&geometry, &rooms, &Placement::default(), &redundancy).ok_or_else(|| {
                Error::Invalid(format!("{copies} copies do not fit on {} drives", rates.len()))
            })?;
        Ok(Self { geometry, placement, file: Path::new(WEIGHTS_FILE).into() })
    }

    /// The read of the expert with this index, if all its scales pack. Drive `i` is volume `i`.
    pub(crate) fn plan(&self, index: usize) -> ReadPlan {
        let total = scale4::stored_len(&self.geometry.spec, [0; 3]);
        let step = self.geometry.piece_bytes;
        let copy = |place: &Place| Location {
            volume: place.drive(),
            path: self.file.clone(),
            offset: place.offset(),
        };
        let mut plan = ReadPlan::new();
        for (start, piece) in (0..total).step_by(step).zip(self.geometry.pieces(index)) {
            let copies = self.placement.of(piece).iter().map(copy).collect();
            plan.push(step.min(total - start), Check::Whole(0), copies);
        }
        plan
    }
}
