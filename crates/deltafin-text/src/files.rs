//! Reads tokenizer files, which may have passed through an editor or a checkout on Windows.

use std::{fs, io, path::Path};

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The largest published tokenizers are about half of this.
const MAX_BYTES: u64 = 64 << 20;

/// The file's text, without a byte order mark and with Unix line ends.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let unreadable = |cause| Error::Read { path: path.to_owned(), cause };
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(unreadable(io::Error::other("it is not a regular file")));
    }
    if metadata.len() > MAX_BYTES {
        return Err(Error::damaged(path, "it is larger than the limit of 64 MiB"));
    }
    let bytes = fs::read(path).map_err(unreadable)?;
    if let [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] = bytes[..] {
        return Err(Error::damaged(path, "it was saved as UTF-16, not UTF-8"));
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        Error::damaged(path, format_args!("byte {} is not UTF-8", error.valid_up_to()))
    })?;
    if text.starts_with("version https://git-lfs") {
        return Err(Error::damaged(path, "it is a Git LFS pointer, not the file itself"));
    }
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n"))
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
