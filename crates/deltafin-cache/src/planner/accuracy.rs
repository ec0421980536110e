//! Which predictions are worth following.
//!
//! Every prediction is scored against the request that follows it, whether or not it was read, so a rank
//! that is not followed goes on being measured for free.

/// Ranks are told apart this finely. A longer list shares them out evenly.
const RANKS: usize = 16;
/// A wrong prefetch costs little, since it is read while the drives would be idle, but it does take
/// memory bandwidth and a slot.
const LEAST_PRECISION: f32 = 0.3;
const FIRST_PRECISION: f32 = 0.6;
/// The early router costs about this much of an expert's read, so a prediction must save more.
const LEAST_GAIN: f32 = 0.1;
/// What one observation replaces of an average.
const RATE: f32 = 1.0 / 16.0;
/// Where predictions do not pay, one visit in this many still asks for them.
const PROBE_EVERY: usize = 16;

#[derive(Clone)]
struct Record {
    /// For each rank, how often a pick that was not in memory was then requested.
    precision: [f32; RANKS],
    /// The reading that a prediction saved, less the delay that it caused, in experts.
    gain: f32,
    misses: f32,
    visits: usize,
}

/// One expert of a prediction that was not in memory.
#[derive(Clone, Copy)]
pub(crate) struct Pick {
    pub(crate) expert: usize,
    rank: usize,
}

impl Pick {
    /// The pick at `place` in a list of `len`.
    pub(crate) fn new(expert: usize, place: usize, len: usize) -> Self {
        Self { expert, rank: place * RANKS / len.max(RANKS) }
    }
}

pub(crate) struct Accuracy {
    /// For each layer, the records of passes of one row and of many, whose predictions differ in kind.
    records: Vec<[Record; 2]>,
    wide: bool,
}

impl Accuracy {
    pub(crate) fn new(layers: usize) -> Self {
        // Layers probe in turn, so that no token pays for all of them.
        let record =
            |visits| Record { precision: [FIRST_PRECISION; RANKS], gain: 1.0, misses: 1.0, visits };
        Self {
            records: (0..layers).map(|layer| [record(layer), record(layer)]).collect(),
            wide: false,
        }
    }

    pub(crate) fn wants(&self, layer: usize) -> bool {
        let record = &self.records[layer][usize::from(self.wide)];
        record.misses >= LEAST_GAIN
            && (record.gain >= LEAST_GAIN || record.visits.is_multiple_of(PROBE_EVERY))
    }

    pub(crate) fn follows(&self, layer: usize, pick: Pick) -> bool {
        self.records[layer][usize::from(self.wide)].precision[pick.rank] >= LEAST_PRECISION
    }

    /// Notes a request. The predictions that come next belong to the same pass, so they are as wide.
    pub(crate) fn visit(&mut self, layer: usize, wide: bool, misses: usize) {
        self.wide = wide;
        let record = &mut self.records[layer][usize::from(wide)];
        record.visits += 1;
        blend(&mut record.misses, misses as f32);
    }

    /// Scores the prediction for the layer just visited: its gain, and whether each pick was right.
    pub(crate) fn judge(
        &mut self,
        layer: usize,
        gain: f32,
        picks: impl Iterator<Item = (Pick, bool)>,
    ) {
        let record = &mut self.records[layer][usize::from(self.wide)];
        blend(&mut record.gain, gain);
        // A long list has many picks of each rank, and one prediction is still one observation.
        let mut tallies = [(0.0, 0.0); RANKS];
        for (pick, right) in picks {
            tallies[pick.rank].0 += f32::from(right);
            tallies[pick.rank].1 += 1.0;
        }
        for (precision, (right, all)) in record.precision.iter_mut().zip(tallies) {
            if all > 0.0 {
                blend(precision, right / all);
            }
        }
    }
}

fn blend(average: &mut f32, observed: f32) {
    *average += RATE * (observed - *average);
}
