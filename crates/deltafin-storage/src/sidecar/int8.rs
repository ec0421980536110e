//! The row-int8 spine in upstream's form: `NAME.i8` holds the bytes, and `NAME.sc` the `f16` scales.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use deltafin_hub::Digest;
use deltafin_hub::disk::check_space;
use serde_json::Value;

use super::{InPlace, is_file_name, open_in_place};
use crate::blob::Blob;
use crate::chores::{NewFile, file_len, in_parallel, read_bounded};
use crate::int8::quantise;
use crate::layout::Int8Blobs;
use crate::store::{Meter, Progress};
use crate::weights::MAX_DIMENSION;
use crate::{Dtype, Error, OpenOptions, Result, TensorInfo};

const DIR: &str = "k3-resident-int8/tensors";
const NEVER_CONVERTED: [&str; 9] = [
    "conv1d",
    "norm",
    "A_log",
    "dt_bias",
    "res_proj",
    "e_score_correction_bias",
    ".experts.",
    "vision",
    "mm_projector",
];

/// A matrix that has an int8 form, and where that would lie.
struct Matrix<'a> {
    name: &'a str,
    rows: usize,
    cols: usize,
    values: PathBuf,
    scales: PathBuf,
}

impl<'a> Matrix<'a> {
    fn new(root: &Path, name: &'a str, info: &TensorInfo) -> Option<Self> {
        let &[rows @ 1..=MAX_DIMENSION, cols @ 1..=MAX_DIMENSION] = &info.shape[..] else {
            return None;
        };
        let converted = info.dtype == Dtype::Bf16
            && is_file_name(name)
            && !NEVER_CONVERTED.iter().any(|word| name.contains(word));
        let [values, scales] = ["i8", "sc"].map(|end| root.join(DIR).join(format!("{name}.{end}")));
        converted.then_some(Self { name, rows, cols, values, scales })
    }

    fn all(root: &Path, tensors: &'a BTreeMap<String, TensorInfo>) -> impl Iterator<Item = Self> {
        tensors.iter().filter_map(move |(name, info)| Self::new(root, name, info))
    }

    fn files(&self) -> [(&PathBuf, u64); 2] {
        [(&self.values, (self.rows * self.cols) as u64), (&self.scales, 2 * self.rows as u64)]
    }

    fn is_on_disk(&self) -> bool {
        self.files().iter().all(|&(path, len)| file_len(path) == Some(len))
    }

    /// Whether the first, middle and last rows are what the released ones quantise to. That costs
    /// next to nothing, and exposes files that were zeroed or made from other weights.
    fn agrees_with(&self, released: &Blob, blobs: &Int8Blobs) -> Result<bool> {
        let cols = self.cols;
        let (mut scratch, mut values) = (released.scratch(2 * cols)?, vec![0; cols]);
        for row in [0, self.rows / 2, self.rows - 1] {
            let mut scale = Vec::new();
            let bf16 = released.read(&mut scratch, (2 * row * cols) as u64, 2 * cols)?;
            if quantise(bf16, cols, &mut values, &mut scale).is_none()
                || blobs.values.read(&mut scratch, (row * cols) as u64, cols)? != values
                || blobs.scales.read(&mut scratch, 2 * row as u64, 2)? != scale[0].to_le_bytes()
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Writes whichever of the two files is absent.
    fn convert(&self, released: &Blob, meter: &Meter) -> Result<()> {
        let create = |path: &Path| (!path.exists()).then(|| NewFile::create(path)).transpose();
        let (values_file, scales_file) = (create(&self.values)?, create(&self.scales)?);
        let (mut values, mut scales) = (Vec::new(), Vec::new());
        released.stream(2 * self.cols, |rows| {
            values.resize(rows.len() / 2, 0);
            quantise(rows, self.cols, &mut values, &mut scales).ok_or_else(|| {
                Error::NonFinite { path: released.path().into(), tensor: self.name.into() }
            })?;
            meter.add(rows.len() as u64);
            values_file.iter().try_for_each(|file| file.append(&values))
        })?;
        let scales: Vec<u8> = scales.iter().flat_map(|scale| scale.to_le_bytes()).collect();
        scales_file.iter().try_for_each(|file| file.append(&scales))?;
        [values_file, scales_file].into_iter().flatten().try_for_each(NewFile::publish)
    }
}

/// The int8 form of `name`, if it is on disk, or else the file that is there but cannot be used.
pub(super) fn find(
    root: &Path,
    layout: &dyn InPlace,
    name: &str,
) -> Result<Result<Option<Int8Blobs>, PathBuf>> {
    let matrix = layout.tensor(name).and_then(|info| Matrix::new(root, name, info));
    let Some(matrix) = matrix.filter(|m| m.values.exists() && m.scales.exists()) else {
        return Ok(Ok(None));
    };
    let [values, scales] = matrix.files().map(|(path, len)| Blob::plain(path.clone(), 0, len));
    let blobs = Int8Blobs { values, scales };
    let sound = matrix.is_on_disk() && matrix.agrees_with(&layout.released(name)?, &blobs)?;
    Ok(if sound { Ok(Some(blobs)) } else { Err(matrix.values) })
}

/// Whether every matrix but the embedding, which is always read as released, is on disk.
pub(super) fn is_complete(root: &Path, layout: &dyn InPlace) -> bool {
    let mut needed =
        Matrix::all(root, layout.tensors()).filter(|m| !m.name.contains("embed_tokens"));
    root.join(DIR).is_dir() && needed.all(|matrix| matrix.is_on_disk())
}

/// The files whose hashes upstream's converter has recorded.
pub(crate) fn receipts(
    root: &Path,
    tensors: &BTreeMap<String, TensorInfo>,
) -> Vec<(PathBuf, Digest)> {
    let mut files = Vec::new();
    for Matrix { name, values, scales, .. } in Matrix::all(root, tensors) {
        let receipt = read_bounded(&root.join(DIR).join(format!("{name}.row-i8.json")), 1 << 20);
        let receipt: Value =
            serde_json::from_slice(&receipt.unwrap_or_default()).unwrap_or_default();
        for (path, key) in [(values, "quantized_sha256"), (scales, "scales_sha256")] {
            files
                .extend(receipt[key].as_str().and_then(Digest::parse).map(|digest| (path, digest)));
        }
    }
    files
}

/// Writes the row-int8 spine of the checkpoint or upstream install in `dir`, which then loads
/// without quantising. Files that are there already are left alone. Returns the number of matrices
/// that were converted.
pub fn convert_spine_int8(dir: &Path, workers: usize, progress: Progress) -> Result<usize> {
    let layout = open_in_place(dir, &OpenOptions::default())?;
    let missing: Vec<_> = Matrix::all(dir, layout.tensors()).filter(|m| !m.is_on_disk()).collect();
    let files = missing.iter().flat_map(Matrix::files);
    if let Some((path, len)) =
        files.clone().find(|&(p, len)| p.exists() && file_len(p) != Some(len))
    {
        return Err(Error::Invalid(format!(
            "{} is not {len} bytes long; delete it and run the same command again",
            path.display()
        )));
    }
    check_space(&dir.join(DIR), files.map(|(_, len)| len).sum())?;
    let meter = Meter::new(missing.iter().map(|m| 2 * (m.rows * m.cols) as u64).sum(), progress);
    in_parallel(&missing, workers, |matrix| {
        matrix.convert(&layout.released(matrix.name)?, &meter)
    })?;
    Ok(missing.len())
}
