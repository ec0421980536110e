//! What every arrangement of weights on disk offers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use deltafin_cache::{ExpertSource, Usage};
use deltafin_io::{Location, Readers};
use deltafin_sys::disk::device;

use crate::blob::Blob;
use crate::fingerprint::Fingerprint;
use crate::{Contents, Error, ExpertSpec, Origin, Result, TensorInfo};

/// A ready-made row-int8 matrix.
pub struct Int8Blobs {
    /// `rows * cols` signed bytes.
    pub(crate) values: Blob,
    /// `rows` little-endian `f16` values.
    pub(crate) scales: Blob,
    /// These are optional files, which nothing repairs. If they fail, the matrix is quantised anew.
    pub(crate) is_sidecar: bool,
}

impl Int8Blobs {
    pub(crate) fn warn_of_damage(&self) {
        warn_of_int8(self.values.path());
    }
}

/// Says, once, that an int8 file is passed over.
pub(crate) fn warn_of_int8(path: &Path) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!(
            "the int8 form in {} is damaged or was made from other weights, so that matrix is \
             quantised afresh; delete its files and run `deltafin convert-spine-int8`",
            path.display()
        );
    });
}

/// A checkpoint, an upstream install or a store.
///
/// Methods that take a name are called only for tensors that [`tensor`](Self::tensor) knows.
pub trait Layout: Send + Sync {
    /// The folder with `config.json` and the tokenizer.
    fn meta_dir(&self) -> &Path;

    /// What reads its files, the experts' included.
    fn readers(&self) -> &Readers;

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

/// A checkpoint or an upstream install.
pub trait InPlace: Layout {
    /// Every tensor but those of K3's experts.
    fn tensors(&self) -> &BTreeMap<String, TensorInfo>;

    /// The volume of the model's own folder, where its sidecars lie.
    fn home_volume(&self) -> usize;

    /// Where a file in that folder starts.
    fn location(&self, path: &Path) -> Location {
        Location { volume: self.home_volume(), path: path.into(), offset: 0 }
    }

    /// The first `len` bytes of such a file.
    fn file(&self, path: &Path, len: u64) -> Blob {
        Blob::plain(self.readers(), self.location(path), len)
    }
}

/// Whether `name` can be joined to a folder without leaving it.
pub(crate) fn is_file_name(name: &str) -> bool {
    (1..=230).contains(&name.len())
        && !name.starts_with('.')
        && !name.contains(|c: char| c == '/' || c.is_control())
}

/// One of `volumes` that is on the same drive as `folder`, which is added if there is none.
pub(crate) fn volume_on_device(volumes: &mut Vec<PathBuf>, folder: &Path) -> usize {
    if let Some(volume) = volumes.iter().position(|known| device(known) == device(folder)) {
        return volume;
    }
    volumes.push(folder.to_owned());
    volumes.len() - 1
}
