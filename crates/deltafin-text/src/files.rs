//! Reads tokenizer files, which may have passed through an editor or a checkout on Windows.

use std::path::Path;

use deltafin_sys::text::{self, TextError};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The largest published tokenizers are about half of this.
const MAX_BYTES: u64 = 64 << 20;

/// The file's text, without a byte order mark and with Unix line ends.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = text::read(path, MAX_BYTES).map_err(|error| match error {
        TextError::Io(cause) => Error::Read { path: path.to_owned(), cause },
        other => Error::damaged(path, format_args!("it {other}")),
    })?;
    if text.starts_with("version https://git-lfs") {
        return Err(Error::damaged(path, "it is a Git LFS pointer, not the file itself"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| match error.is_data() {
        true => Error::damaged(path, error),
        false => Error::damaged(path, format_args!("it is not JSON ({error})")),
    })
}

/// Like [`read_json`], with the default for a file that does not exist.
pub(crate) fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}
