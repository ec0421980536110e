//! The row-int8 spine in upstream's form: `NAME.i8` holds the bytes, and `NAME.sc` the `f16` scales.
//!
//! Beside those that we write lie their [checksums](super::int8_sums).

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use deltafin_hub::{Digest, check_space};
use deltafin_io::Slot;
use serde_json::Value;

use super::int8_sums;
use super::int8_sums::{Summer, Sums};
use crate::blob::{Blob, CHECKED_BLOCK, Checks, Extent};
use crate::files::{NewFile, file_len, read_bounded};
use crate::int8::quantise;
use crate::layout::{InPlace, Int8Blobs, is_file_name};
use crate::parallel::{Meter, in_parallel};
use crate::weights::{MAX_DIMENSION, open_in_place};
use crate::{Dtype, Error, OpenOptions, Progress, Result, TensorInfo};

pub(super) const DIR: &str = "k3-resident-int8/tensors";
const NEVER_CONVERTED: [&str; 10] = [
    "conv1d",
    "norm",
    "A_log",
    "dt_bias",
    "res_proj",
    "e_score_correction_bias",
    ".experts.",
    ".indexer.",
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
    sums: PathBuf,
    /// Where upstream's converter records its hashes.
    receipt: PathBuf,
}

impl<'a> Matrix<'a> {
    fn new(root: &Path, name: &'a str, info: &TensorInfo) -> Option<Self> {
        let &[rows @ 1..=MAX_DIMENSION, cols @ 1..=MAX_DIMENSION] = &info.shape[..] else {
            return None;
        };
        let converted = info.dtype == Dtype::Bf16
            && is_file_name(name)
            && !NEVER_CONVERTED.iter().any(|word| name.contains(word));
        let [values, scales, sums, receipt] = ["i8", "sc", "sums", "row-i8.json"]
            .map(|end| root.join(DIR).join(format!("{name}.{end}")));
        converted.then_some(Self { name, rows, cols, values, scales, sums, receipt })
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

    fn read_sums(&self) -> Option<Sums> {
        int8_sums::read(&self.sums, self.files().map(|(_, len)| len))
    }

    fn plain_blobs(&self, layout: &dyn InPlace) -> [Blob; 2] {
        self.files().map(|(path, len)| layout.file(path, len))
    }

    fn checked_blobs(&self, layout: &dyn InPlace, sums: Sums) -> [Blob; 2] {
        let ([values, scales], [of_values, of_scales]) = (self.files(), sums);
        [(values, of_values), (scales, of_scales)].map(|((path, len), sums)| {
            let (what, repair, warned) = (self.name.into(), String::new(), Default::default());
            let checks = Checks { block: CHECKED_BLOCK, sums, what, repair, warned };
            let extent = Extent { start: 0, copies: vec![layout.location(path)] };
            Blob::checked(layout.readers(), vec![extent], len, checks)
        })
    }

    /// Whether the first, middle and last rows are what the released ones quantise to. That costs
    /// next to nothing, and exposes files that were zeroed or made from other weights.
    fn agrees_with(&self, layout: &dyn InPlace) -> Result<bool> {
        let released = layout.released(self.name)?;
        let (cols, [stored_values, stored_scales]) = (self.cols, self.plain_blobs(layout));
        let (mut scratch, mut values) = (Slot::default(), vec![0; cols]);
        for row in [0, self.rows / 2, self.rows - 1] {
            let mut scale = Vec::new();
            let bf16 = released.read(&mut scratch, (2 * row * cols) as u64, 2 * cols)?;
            if quantise(bf16, cols, &mut values, &mut scale).is_none()
                || stored_values.read(&mut scratch, (row * cols) as u64, cols)? != values
                || stored_scales.read(&mut scratch, 2 * row as u64, 2)? != scale[0].to_le_bytes()
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Quantises the matrix, gives its values to `visit` in order, and returns its scales and the
    /// checksums of both.
    fn quantise(
        &self,
        released: &Blob,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<(Vec<u8>, Sums)> {
        let (mut values, mut scales, mut summers) =
            (Vec::new(), Vec::new(), <[Summer; 2]>::default());
        released.stream(2 * self.cols, |rows| {
            values.resize(rows.len() / 2, 0);
            quantise(rows, self.cols, &mut values, &mut scales).ok_or_else(|| {
                Error::NonFinite { path: released.path().into(), tensor: self.name.into() }
            })?;
            summers[0].add(&values);
            visit(&values)
        })?;
        let scales: Vec<u8> = scales.iter().flat_map(|scale| scale.to_le_bytes()).collect();
        summers[1].add(&scales);
        Ok((scales, summers.map(Summer::finish)))
    }

    /// Writes whichever of the two files is absent. The checksums come from the released weights,
    /// so they do not vouch for a file that was there.
    fn convert(&self, released: &Blob, meter: &Meter) -> Result<()> {
        let create = |path: &Path| (!path.exists()).then(|| NewFile::create(path)).transpose();
        let (values_file, scales_file) = (create(&self.values)?, create(&self.scales)?);
        let (scales, sums) = self.quantise(released, |values| {
            meter.add(2 * values.len() as u64);
            values_file.iter().try_for_each(|file| file.append(values))
        })?;
        scales_file.iter().try_for_each(|file| file.append(&scales))?;
        let sums_file = NewFile::create(&self.sums)?;
        sums_file.append(&int8_sums::to_bytes(&sums))?;
        [Some(sums_file), values_file, scales_file]
            .into_iter()
            .flatten()
            .try_for_each(NewFile::publish)
    }

    /// Fails unless its files hold just what the released weights quantise to.
    fn verify(&self, layout: &dyn InPlace) -> Result<()> {
        let (_, sums) = self.quantise(&layout.released(self.name)?, |_| Ok(()))?;
        let wrong = |path: &Path| {
            Error::Invalid(format!(
                "{} is not the int8 form of the weights; delete it and run \
                 `deltafin convert-spine-int8`",
                path.display()
            ))
        };
        if self.sums.exists() && self.read_sums().as_ref() != Some(&sums) {
            return Err(wrong(&self.sums));
        }
        let blobs = self.checked_blobs(layout, sums);
        blobs.iter().try_for_each(|blob| blob.stream(1, |_| Ok(())).map_err(|_| wrong(blob.path())))
    }
}

/// The problems of the int8 files.
pub fn verify(root: &Path, layout: &dyn InPlace) -> Vec<String> {
    let mut problems = Vec::new();
    for matrix in Matrix::all(root, layout.tensors()) {
        if matrix.values.exists() && matrix.scales.exists() {
            problems.extend(matrix.verify(layout).err().map(|error| error.to_string()));
        }
    }
    problems
}

/// The int8 form of `name`, if it is on disk, or else the file that is there but cannot be used.
pub(super) fn find(
    root: &Path,
    layout: &dyn InPlace,
    name: &str,
) -> Result<Result<Option<Int8Blobs>, PathBuf>> {
    let Some(info) = layout.tensor(name) else { return Ok(Ok(None)) };
    let matrix = Matrix::new(root, name, info);
    let Some(matrix) = matrix.filter(|m| m.values.exists() && m.scales.exists()) else {
        return Ok(Ok(None));
    };
    if !matrix.is_on_disk() || !matrix.agrees_with(layout)? {
        return Ok(Err(matrix.values));
    }
    let [values, scales] = match matrix.read_sums() {
        Some(sums) => matrix.checked_blobs(layout, sums),
        None if matrix.sums.exists() => return Ok(Err(matrix.sums)),
        None => {
            let [values, scales] = matrix.plain_blobs(layout);
            [values.refusing_zeros(name, info, ""), scales.refusing_zeros(name, info, "")]
        }
    };
    Ok(Ok(Some(Int8Blobs { values, scales, is_sidecar: true })))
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
    for Matrix { values, scales, receipt, .. } in Matrix::all(root, tensors) {
        let receipt = read_bounded(&receipt, 1 << 20);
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
/// without quantising. Files that are there already are left alone, and get checksums unless
/// upstream has left a receipt for them. Returns the number of matrices that were converted.
pub fn convert_spine_int8(dir: &Path, workers: usize, progress: Progress) -> Result<usize> {
    let layout = open_in_place(dir, &OpenOptions::default())?;
    let is_done = |m: &Matrix| {
        m.is_on_disk() && (m.read_sums().is_some() || m.receipt.exists() && !m.sums.exists())
    };
    let (done, missing): (Vec<_>, Vec<_>) = Matrix::all(dir, layout.tensors()).partition(is_done);
    for matrix in done {
        if !matrix.agrees_with(&*layout)? {
            return Err(Error::Invalid(format!(
                "{} is damaged or was made from other weights; delete its files, or its whole folder \
                 if you have replaced the model, and run the same command again",
                matrix.values.display()
            )));
        }
    }
    let files = missing.iter().flat_map(Matrix::files);
    if let Some((path, len)) =
        files.clone().find(|&(p, len)| p.exists() && file_len(p) != Some(len))
    {
        return Err(Error::Invalid(format!(
            "{} is not {len} bytes long; delete it and run the same command again",
            path.display()
        )));
    }
    check_space(
        &dir.join(DIR),
        files.filter(|(path, _)| !path.exists()).map(|(_, len)| len).sum(),
    )?;
    let meter = Meter::new(missing.iter().map(|m| 2 * (m.rows * m.cols) as u64).sum(), progress);
    in_parallel(&missing, workers, |matrix| {
        matrix.convert(&layout.released(matrix.name)?, &meter)
    })?;
    Ok(missing.len())
}
