//! What macOS must be told about a download that takes days and fills drives. Elsewhere, nothing.

use std::path::Path;
use std::process::{self, Command, Stdio};

/// Keeps the machine from sleeping until this process ends, however it ends.
pub(crate) fn stay_awake() {
    if cfg!(target_os = "macos") {
        let mut caffeinate = quiet("/usr/bin/caffeinate");
        match caffeinate.args(["-i", "-m", "-w", &process::id().to_string()]).spawn() {
            Ok(mut child) => _ = std::thread::spawn(move || child.wait()),
            Err(error) => tracing::warn!("cannot keep the machine awake: {error}"),
        }
    }
}

/// Keeps Spotlight and Time Machine off a folder of weights.
pub(crate) fn shield(folder: &Path) {
    if !cfg!(target_os = "macos") {
        return;
    }
    let unindexed = std::fs::write(folder.join(".metadata_never_index"), "").is_ok();
    // An absolute path cannot be mistaken for a flag.
    let excluded = std::path::absolute(folder)
        .and_then(|folder| quiet("/usr/bin/tmutil").arg("addexclusion").arg(folder).status());
    if !(unindexed && excluded.is_ok_and(|status| status.success())) {
        tracing::warn!(
            "cannot keep Spotlight and Time Machine off {}; exclude it in System Settings",
            folder.display()
        );
    }
}

fn quiet(program: &str) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}
