//! The seam between the layouts on disk and the cache.

use std::ops::Range;

use deltafin_io::{ReadError, ReadPlan, Readers};

/// An error of a source. Its message names the cause and the remedy, and is shown as it is.
pub type SourceError = Box<dyn std::error::Error + Send + Sync>;

/// Where one matrix of an expert lies in its slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MatrixPlace {
    /// Four-bit values, with a scale byte for every 32.
    Mxfp4 {
        /// The values, two to a byte.
        packed: Range<usize>,
        /// The scale bytes, as they are once [`ExpertSource::finish`] has run.
        scales: Range<usize>,
    },
    /// BF16 values.
    Bf16(Range<usize>),
}

/// How to read one expert into a slot.
#[derive(Clone, Debug)]
pub struct ExpertRead {
    /// The pieces and their copies.
    pub plan: ReadPlan,
    /// Where the gate projection lies once the expert is read and finished.
    pub gate: MatrixPlace,
    /// The same for the up projection.
    pub up: MatrixPlace,
    /// The same for the down projection.
    pub down: MatrixPlace,
}

impl ExpertRead {
    /// The files that it may have come from, for messages.
    pub fn source(&self) -> String {
        let Some(first) = self.plan.pieces().first() else { return "its download".into() };
        let paths: Vec<_> = first.copies.iter().map(|copy| copy.path.to_string_lossy()).collect();
        paths.join(" or ")
    }

    /// Whether a scale byte in `slot` is 255, which stands for NaN and is in no sound checkpoint.
    pub fn has_nan_scale(&self, slot: &[u8]) -> bool {
        [&self.gate, &self.up, &self.down].into_iter().any(|matrix| match matrix {
            MatrixPlace::Mxfp4 { scales, .. } => {
                memchr::memchr(u8::MAX, &slot[scales.clone()]).is_some()
            }
            MatrixPlace::Bf16(_) => false,
        })
    }
}

/// A layout of experts on disk.
///
/// The cache passes only layers and experts that are in range.
pub trait ExpertSource: Send + Sync {
    /// The layers that have routed experts.
    fn layers(&self) -> Range<usize>;

    /// The number of experts in each of those layers.
    fn experts(&self) -> usize;

    /// The bytes of one expert's three matrices.
    fn expert_bytes(&self) -> usize;

    /// The memory that one entry takes: no less than any plan's [`ReadPlan::slot_bytes`].
    fn slot_bytes(&self) -> usize;

    /// The readers whose volumes the [locations](deltafin_io::Location) of its experts count.
    fn readers(&self) -> &Readers;

    /// Where an expert lies, or `None` if it is not on disk yet and [`download`](Self::download)
    /// can bring it. This runs on every miss, under the cache's lock, so it must not wait.
    fn locate(&self, layer: usize, expert: usize) -> Result<Option<ExpertRead>, SourceError>;

    /// Brings an expert that [`locate`](Self::locate) did not find, and may take seconds.
    ///
    /// The source either keeps the expert and returns where it now lies, or, with no room to keep
    /// it, writes it to `slot` and returns a read whose plan has no pieces. [`finish`](Self::finish)
    /// follows in both cases. Calls come from the cache's own threads, several at once for
    /// different experts, and never for a prefetch.
    fn download(
        &self,
        layer: usize,
        expert: usize,
        _slot: &mut [u8],
    ) -> Result<ExpertRead, SourceError> {
        Err(format!("expert {expert} of layer {layer} is not on disk; run `deltafin setup`").into())
    }

    /// Makes the bytes that were read ready to compute on, or refuses them: expands packed scales,
    /// and checks [`ExpertRead::has_nan_scale`]. Runs on a reader's thread after every read.
    fn finish(
        &self,
        layer: usize,
        expert: usize,
        read: &ExpertRead,
        slot: &mut [u8],
    ) -> Result<(), SourceError>;

    /// Takes the place of [`finish`](Self::finish) for a read that failed or was cancelled. Like
    /// [`locate`](Self::locate), it must not wait.
    fn abandon(&self, _layer: usize, _expert: usize) {}

    /// Hears of each expert that a pass asks for, whether it is in memory or not. It must not wait.
    fn used(&self, _layer: usize, _expert: usize) {}

    /// Keeps what [`used`](Self::used) has told it for later runs. Called every few minutes, and
    /// when the cache is dropped.
    fn save(&self) {}

    /// What the user can do about an expert with no good copy, such as
    /// "run `deltafin verify --repair`". The cache puts the expert, the files and the causes first.
    fn remedy(&self, error: &ReadError) -> String;
}
