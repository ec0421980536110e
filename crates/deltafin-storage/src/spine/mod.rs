//! Spine tensors in the forms that a model computes on.

mod matrices;
mod table;

pub(crate) use self::matrices::MatrixSource;
pub use self::matrices::{Bytes, MatrixSet, SpineMatrix};
pub use self::table::Table;
use crate::blob::Blob;
use crate::int8::widen;
use crate::{Dtype, Error, Result};

/// How a matrix's weights are represented.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// As released.
    Bf16,
    /// Signed bytes with a scale for each row. This is lossy.
    RowInt8,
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
