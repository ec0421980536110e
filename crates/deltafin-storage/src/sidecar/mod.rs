//! Optional files beside a model that is read in place, which make it quicker to load or to read.
//!
//! A store has both kinds built in.

pub(crate) mod int8;
mod int8_sums;
mod scale4;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

pub use int8::convert_spine_int8;
pub(crate) use scale4::Scale4Sums;
pub use scale4::{SCALE4_DIR, convert_experts_scale4};

use crate::blob::Blob;
use crate::cache::{ExpertSource, Usage};
use crate::checkpoint::Checkpoint;
use crate::fingerprint::Fingerprint;
use crate::layout::{Int8Blobs, Layout};
use crate::store::Origin;
use crate::weights::Kind;
use crate::{Contents, Error, ExpertSpec, OpenOptions, Result, TensorInfo, Upstream};

/// Whether `name` can be joined to a folder without leaving it.
pub(crate) fn is_file_name(name: &str) -> bool {
    (1..=230).contains(&name.len())
        && !name.starts_with('.')
        && !name.contains(|c: char| c == '/' || c.is_control())
}

/// A checkpoint or an upstream install.
pub(crate) trait InPlace: Layout {
    /// Every tensor but those of K3's experts.
    fn tensors(&self) -> &BTreeMap<String, TensorInfo>;
}

fn open_in_place(dir: &Path, options: &OpenOptions) -> Result<Box<dyn InPlace>> {
    Ok(match Kind::of(dir)? {
        Kind::Checkpoint => Box::new(Checkpoint::open(dir, options)?),
        Kind::Upstream => Box::new(Upstream::open(dir, options)?),
        Kind::Store => {
            return Err(Error::Invalid(format!(
                "{} is a store, which has int8 and scale4 already; there is nothing to convert",
                dir.display()
            )));
        }
    })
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

/// The layout in `root`, with whatever sidecars lie there.
pub(crate) struct WithSidecars {
    layout: Box<dyn InPlace>,
    root: PathBuf,
}

impl WithSidecars {
    pub(crate) fn open(root: &Path, options: &OpenOptions) -> Result<Self> {
        let layout = open_in_place(root, options)?;
        Ok(Self { layout, root: root.to_owned() })
    }
}

impl Layout for WithSidecars {
    fn meta_dir(&self) -> &Path {
        self.layout.meta_dir()
    }

    fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.layout.tensor(name)
    }

    fn names(&self) -> Vec<&str> {
        self.layout.names()
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.add_folder(&self.root.join(int8::DIR));
        fingerprint.add_folder(&self.root.join(SCALE4_DIR));
        self.layout.fingerprint(fingerprint)
    }

    fn lacks(&self, name: &str) -> Error {
        self.layout.lacks(name)
    }

    fn released(&self, name: &str) -> Result<Blob> {
        self.layout.released(name)
    }

    fn has_int8(&self) -> bool {
        int8::is_complete(&self.root, &*self.layout)
    }

    fn int8(&self, name: &str) -> Result<Option<Int8Blobs>> {
        Ok(int8::find(&self.root, &*self.layout, name)?.unwrap_or_else(|stale| {
            warn_of_int8(&stale);
            None
        }))
    }

    fn experts(&self, spec: &ExpertSpec) -> Result<Arc<dyn ExpertSource>> {
        Ok(scale4::wrap(&self.root, spec, self.layout.experts(spec)?))
    }

    fn contents(&self, spec: &ExpertSpec) -> Result<Contents> {
        self.layout.contents(spec)
    }

    fn origin(&self) -> Option<Origin> {
        self.layout.origin()
    }

    fn usage(&self) -> Option<Usage> {
        self.layout.usage()
    }
}
