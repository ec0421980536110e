//! What the system must be told about a download that takes days and fills drives.

use std::path::Path;

/// Keeps the machine awake until this process ends.
pub(crate) fn keep_awake() {
    std::mem::forget(deltafin_sys::process::keep_awake("Deltafin is working on a model"));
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
