//! Optional files beside a model that is read in place, which make it quicker to load or to read.
//!
//! A store has both kinds built in.

pub(crate) mod int8;
mod int8_sums;
mod scale4;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_cache::{ExpertSource, Usage};
use deltafin_io::Readers;

use crate::blob::Blob;
use crate::fingerprint::Fingerprint;
use crate::layout::{InPlace, Int8Blobs, Layout, warn_of_int8};
use crate::weights::open_in_place;
use crate::{Contents, Error, ExpertSpec, OpenOptions, Origin, Result, TensorInfo};

pub use int8::convert_spine_int8;
pub use scale4::Scale4Sums;
pub use scale4::{SCALE4_DIR, convert_experts_scale4};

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

    fn readers(&self) -> &Readers {
        self.layout.readers()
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
        Ok(scale4::wrap(&self.root, self.layout.home_volume(), spec, self.layout.experts(spec)?))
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
