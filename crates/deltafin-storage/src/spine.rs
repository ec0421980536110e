//! Spine tensors in the forms that a model computes on.

use std::fmt;
use std::sync::Arc;

use deltafin_io::AlignedBuf;
use half::f16;
use parking_lot::Mutex;

use crate::blob::Blob;
use crate::int8::{quantise, widen};
use crate::layout::Int8Blobs;
use crate::{Dtype, Error, Result};

/// How a matrix's weights are represented.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// As released.
    Bf16,
    /// Signed bytes with a scale for each row. This is lossy.
    RowInt8,
}

/// Immutable bytes that are cheap to share.
#[derive(Clone)]
pub struct Bytes(Arc<AlignedBuf>);

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({})", self.as_ref().len())
    }
}

/// A row-major matrix of the spine.
#[derive(Clone, Debug)]
pub struct SpineMatrix {
    /// Little-endian BF16 values, or signed bytes.
    pub bytes: Bytes,
    /// For row-int8, what each row's bytes are multiplied by: `f16` values, widened.
    pub row_scales: Option<Vec<f32>>,
}

impl SpineMatrix {
    pub(crate) fn released(blob: &Blob) -> Result<Self> {
        Ok(Self { bytes: Bytes(blob.load()?.into()), row_scales: None })
    }

    pub(crate) fn stored_int8(name: &str, blobs: &Int8Blobs) -> Result<Self> {
        let scales = values(name, &blobs.scales, |scale| f16::from_le_bytes(scale).to_f32())?;
        Ok(Self { bytes: Bytes(blobs.values.load()?.into()), row_scales: Some(scales) })
    }

    pub(crate) fn quantised(name: &str, blob: &Blob, cols: usize) -> Result<Self> {
        let mut out = blob.allocate(blob.len() as usize / 2)?;
        let mut scales = Vec::new();
        blob.stream(2 * cols, |rows| {
            let out = &mut out[scales.len() * cols..][..rows.len() / 2];
            quantise(rows, cols, out, &mut scales).ok_or_else(|| non_finite(name, blob))
        })?;
        let scales = scales.into_iter().map(f16::to_f32).collect();
        Ok(Self { bytes: Bytes(Arc::new(out)), row_scales: Some(scales) })
    }
}

/// A whole BF16 or F32 tensor, widened.
pub(crate) fn vector(name: &str, blob: &Blob, dtype: Dtype) -> Result<Vec<f32>> {
    match dtype {
        Dtype::F32 => values(name, blob, f32::from_le_bytes),
        _ => values(name, blob, widen),
    }
}

fn values<const N: usize>(name: &str, blob: &Blob, decode: fn([u8; N]) -> f32) -> Result<Vec<f32>> {
    let mut values = Vec::with_capacity(blob.len() as usize / N);
    blob.stream(N, |bytes| {
        values.extend(bytes.as_chunks::<N>().0.iter().copied().map(decode));
        Ok(())
    })?;
    if values.iter().all(|v| v.is_finite()) { Ok(values) } else { Err(non_finite(name, blob)) }
}

fn non_finite(name: &str, blob: &Blob) -> Error {
    Error::NonFinite { path: blob.path().to_owned(), tensor: name.to_owned() }
}

/// A BF16 matrix that stays on disk and is read a row at a time: the embedding.
pub struct Table {
    name: String,
    blob: Blob,
    rows: usize,
    cols: usize,
    scratch: Mutex<AlignedBuf>,
}

impl Table {
    pub(crate) fn new(name: &str, blob: Blob, rows: usize, cols: usize) -> Result<Self> {
        let scratch = Mutex::new(blob.scratch(2 * cols)?);
        Ok(Self { name: name.to_owned(), blob, rows, cols, scratch })
    }

    /// Reads row `index` into `out`, widened.
    pub fn row(&self, index: usize, out: &mut [f32]) -> Result<()> {
        let Self { name, rows, cols, .. } = self;
        if index >= *rows || out.len() != *cols {
            return Err(Error::Invalid(format!(
                "{name} has {rows} rows of {cols} values, so it has no row {index} of {}",
                out.len()
            )));
        }
        let mut scratch = self.scratch.lock();
        let bytes = self.blob.read(&mut scratch, (2 * index * cols) as u64, 2 * cols)?;
        if bytes.iter().all(|&byte| byte == 0) {
            self.blob.screen_around(index)?;
        }
        for (out, &value) in out.iter_mut().zip(bytes.as_chunks::<2>().0) {
            *out = widen(value);
        }
        if out.iter().all(|v| v.is_finite()) { Ok(()) } else { Err(non_finite(name, &self.blob)) }
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({}, {} x {})", self.name, self.rows, self.cols)
    }
}
