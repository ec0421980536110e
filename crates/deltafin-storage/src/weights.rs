//! A model's weights, whichever way they lie on disk.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_cache::{ExpertSource, Usage};
use deltafin_io::Readers;

use crate::blob::Blob;
use crate::checkpoint::Checkpoint;
use crate::fingerprint::Fingerprint;
use crate::inventory::expect;
use crate::layout::{InPlace, Layout};
use crate::sidecar::WithSidecars;
use crate::spine::{Encoding, MatrixSet, MatrixSource, SpineMatrix, Table};
use crate::store::Store;
use crate::{
    Dtype, Error, ExpertSpec, OpenOptions, Result, TensorInfo, Upstream, model_folder, spine, store,
};

/// The most rows or columns in a matrix, and the most values in a vector.
pub(crate) const MAX_DIMENSION: usize = 1 << 24;

/// The layouts that we read.
#[allow(missing_docs, reason = "the names say it")]
pub enum Kind {
    Checkpoint,
    Upstream,
    Store,
}

impl Kind {
    /// The layout of the folder `dir`.
    pub fn of(dir: &Path) -> Result<Self> {
        let refuse =
            |reason: &str| Err(Error::NotAModel { path: dir.to_owned(), reason: reason.into() });
        match dir.metadata() {
            Ok(metadata) if metadata.is_dir() => {}
            Ok(_) => return refuse("it is a file, and a model is a folder"),
            Err(e) if e.kind() == std::io::ErrorKind::NotFound => {
                return refuse("there is no such folder");
            }
            Err(e) => return Err(Error::io("open", dir)(e)),
        }

        Ok(if store::is_store(dir) {
            Self::Store
        } else if Upstream::is_at(dir) {
            Self::Upstream
        } else {
            Self::Checkpoint
        })
    }
}

pub(crate) fn open_in_place(dir: &Path, options: &OpenOptions) -> Result<Box<dyn InPlace>> {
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

/// The folder that holds the configuration and tokenizer of the model in `dir`.
///
/// No weights are opened, and none need be there.
pub fn meta_dir(dir: impl AsRef<Path>) -> Result<PathBuf> {
    let dir = &model_folder(dir.as_ref());
    match Kind::of(dir)? {
        Kind::Checkpoint => Ok(dir.to_owned()),
        Kind::Upstream => Ok(Upstream::meta_dir_of(dir)),
        Kind::Store => store::meta_dir(dir),
    }
}

/// A model's weights on disk. Clones are cheap, and any number of threads may load at once.
#[derive(Clone)]
pub struct Weights {
    pub(crate) layout: Arc<dyn Layout>,
}

impl Weights {
    /// Opens the model in `dir`, reading only what describes its tensors.
    pub fn open(dir: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        let dir = &model_folder(dir.as_ref());
        let layout: Arc<dyn Layout> = match Kind::of(dir)? {
            Kind::Checkpoint | Kind::Upstream => Arc::new(WithSidecars::open(dir, options)?),

            Kind::Store => Arc::new(Store::open(dir, options)?),
        };
        Ok(Self { layout })
    }

    /// The folder that holds `config.json`, `generation_config.json` and the tokenizer.
    pub fn meta_dir(&self) -> &Path {
        self.layout.meta_dir()
    }

    /// Whether the spine has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.layout.tensor(name).is_some()
    }

    /// The names of the spine's tensors.
    pub fn names(&self) -> Vec<&str> {
        self.layout.names()
    }

    /// Changes whenever the bytes that these weights give may have. Take it before reading them.
    pub fn fingerprint(&self) -> Result<String> {
        let mut fingerprint = Fingerprint::default();
        self.layout.fingerprint(&mut fingerprint)?;
        Ok(fingerprint.finish())
    }

    /// A spine tensor's dimensions.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.info(name)?.shape)
    }

    /// Whether a ready-made row-int8 spine is on disk.
    pub fn has_int8(&self) -> bool {
        self.layout.has_int8()
    }

    /// A small BF16 or F32 tensor, widened. It must have this shape, and finite values.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let dtype = if self.info(name)?.dtype == Dtype::F32 { Dtype::F32 } else { Dtype::Bf16 };
        let blob = self.released(name, dtype, shape)?;
        check_dimensions(name, &[shape.iter().fold(1, |all, &n| n.saturating_mul(all))])?;
        spine::vector(name, &blob, dtype)
    }

    /// Loads a BF16 matrix of the spine. Where row-int8 is not on disk, it is made on the way.
    pub fn matrix(
        &self,
        name: &str,
        rows: usize,
        cols: usize,
        encoding: Encoding,
    ) -> Result<SpineMatrix> {
        self.matrix_set([(name, rows, cols)], encoding)?.load()
    }

    /// Prepares to read these matrices together, any number of times. Each is a name, rows and columns.
    pub fn matrix_set<'a>(
        &self,
        matrices: impl IntoIterator<Item = (&'a str, usize, usize)>,
        encoding: Encoding,
    ) -> Result<MatrixSet> {
        let mut sources = Vec::new();
        for (name, rows, cols) in matrices {
            check_dimensions(name, &[rows, cols])?;
            let released = self.released(name, Dtype::Bf16, &[rows, cols])?;
            let int8 = if encoding == Encoding::RowInt8 { self.layout.int8(name)? } else { None };
            sources.push(MatrixSource { name: name.to_owned(), cols, released, int8 });
        }
        Ok(MatrixSet::new(self.readers(), sources, encoding))
    }

    /// What reads the weights. Its own count of bytes is of everything but the expert cache's reads.
    pub fn readers(&self) -> &Readers {
        self.layout.readers()
    }

    /// The layout, for Deltafin's own crates.
    #[doc(hidden)]
    pub fn layout(&self) -> &dyn Layout {
        &*self.layout
    }

    /// Checks that [`matrix`](Self::matrix) will find this matrix, without reading it.
    pub fn check_matrix(&self, name: &str, rows: usize, cols: usize) -> Result<()> {
        self.check_bf16(name, &[rows, cols])
    }

    /// The same for a BF16 tensor of any shape.
    pub fn check_bf16(&self, name: &str, shape: &[usize]) -> Result<()> {
        check_dimensions(name, shape)?;
        self.released(name, Dtype::Bf16, shape).map(drop)
    }

    /// A BF16 matrix to be read a row at a time.
    pub fn table(&self, name: &str, rows: usize, cols: usize) -> Result<Table> {
        check_dimensions(name, &[rows, cols])?;
        Ok(Table::new(name, self.released(name, Dtype::Bf16, &[rows, cols])?, rows, cols))
    }

    /// The routed experts, for an [expert cache](deltafin_cache::ExpertCache). Each must be as `spec` says.
    pub fn experts(&self, spec: &ExpertSpec) -> Result<Arc<dyn ExpertSource>> {
        spec.check()?;
        self.layout.experts(spec)
    }

    /// How often upstream has used each expert of this install: a start for our own counts.
    pub(crate) fn inherited_usage(&self) -> Option<Usage> {
        self.layout.usage()
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.layout.tensor(name).ok_or_else(|| self.layout.lacks(name))
    }

    pub(crate) fn released(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Blob> {
        let info = self.info(name)?;
        let blob = self.layout.released(name)?;
        expect(blob.path(), name, (info.dtype, &info.shape), (dtype, shape))?;
        Ok(blob)
    }
}

fn check_dimensions(name: &str, dimensions: &[usize]) -> Result<()> {
    if dimensions.iter().all(|n| (1..=MAX_DIMENSION).contains(n)) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name} cannot be loaded as {dimensions:?}: a dimension must be 1 to {MAX_DIMENSION}; \
         use the config.json that came with the weights"
    )))
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Weights").field(&self.meta_dir()).finish()
    }
}
