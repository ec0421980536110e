//! What the system must be told about a download that takes days and fills drives.

use std::path::Path;

/// Keeps a Mac from sleeping until this process ends.
pub(crate) fn keep_awake() {
    if let Err(error) = deltafin_sys::process::keep_awake("Deltafin is writing a model") {
        tracing::warn!("cannot keep the machine awake: {error}");
    }
}

/// Keeps Spotlight and Time Machine off a folder of weights.
pub(crate) fn exclude_from_backups(folder: &Path) {
    if let Err(error) = deltafin_sys::disk::exclude_from_backups(folder) {
        tracing::warn!(
            "cannot keep Spotlight and Time Machine off {}: {error}; exclude it in System Settings",
            folder.display()
        );
    }
}
