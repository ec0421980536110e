//! What every arrangement of weights on disk offers.

use std::path::Path;
use std::sync::Arc;

use crate::blob::Blob;
use crate::cache::{ExpertSource, Usage};
use crate::fingerprint::Fingerprint;
use crate::store::Origin;
use crate::{Contents, Error, ExpertSpec, Result, TensorInfo};

/// A ready-made row-int8 matrix.
pub(crate) struct Int8Blobs {
    /// `rows * cols` signed bytes.
    pub(crate) values: Blob,
    /// `rows` little-endian `f16` values.
    pub(crate) scales: Blob,
    /// These are optional files, which nothing repairs. If they fail, the matrix is quantised anew.
    pub(crate) is_sidecar: bool,
}

/// A checkpoint, an upstream install or a store.
///
/// Methods that take a name are called only for tensors that [`tensor`](Self::tensor) knows.
pub(crate) trait Layout: Send + Sync {
    /// The folder with `config.json` and the tokenizer.
    fn meta_dir(&self) -> &Path;

    /// A spine tensor's type and shape.
    fn tensor(&self, name: &str) -> Option<&TensorInfo>;

    /// The names of the spine's tensors.
    fn names(&self) -> Vec<&str>;

    /// Adds whatever decides the bytes that this layout gives.
    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()>;

    /// The error for a tensor that is not there.
    fn lacks(&self, name: &str) -> Error {
        Error::mismatch(self.meta_dir(), format!("it has no tensor {name}"))
    }

    /// A spine tensor as released.
    fn released(&self, name: &str) -> Result<Blob>;

    /// Whether [`int8`](Self::int8) has the spine's matrices.
    fn has_int8(&self) -> bool {
        false
    }

    /// A matrix's row-int8 form, if it is on disk.
    fn int8(&self, _name: &str) -> Result<Option<Int8Blobs>> {
        Ok(None)
    }

    /// The experts, which must be those that `spec` describes.
    fn experts(&self, spec: &ExpertSpec) -> Result<Arc<dyn ExpertSource>>;

    /// Where the weights were released, if that is known.
    fn origin(&self) -> Option<Origin> {
        None
    }

    /// What a store that is packed from this one must hold.
    fn contents(&self, spec: &ExpertSpec) -> Result<Contents>;

    /// The counts that another engine has kept for these experts.
    fn usage(&self) -> Option<Usage> {
        None
    }
}
