//! The temporary folder with the synthetic model's `config.json`. Of all that a rehearsal writes, only
//! this has a name.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;
use std::{env, process, thread};

use anyhow::{Context, Result};
use crossbeam_channel::RecvTimeoutError;
use deltafin_storage::synthetic::Shape;
use tempfile::TempDir;

use crate::interrupt::{self, Catch};

const PREFIX: &str = "deltafin-rehearsal-";
const FILE: &str = "config.json";
/// The key that tells the file from anyone else's. Its value is the format's version.
const MARK: &str = "deltafin_rehearsal";
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// Goes when it is dropped.
pub(super) struct ConfigFolder {
    /// Tells other rehearsals that this one is alive.
    _locked: File,
    folder: TempDir,
    ctrl_c: Catch,
}

impl ConfigFolder {
    /// Also removes the folders of rehearsals that were killed.
    pub(super) fn create(shape: &Shape) -> Result<Self> {
        let (parent, ctrl_c) = (env::temp_dir(), Catch::start());
        for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
            // What cannot be removed is somebody else's.
            _ = remove_if_abandoned(&entry);
        }
        let mut config = shape.config();
        config[MARK] = 1.into();
        let write = || -> io::Result<Self> {
            let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(&parent)?;
            let mut file = File::create_new(folder.path().join(FILE))?;
            file.lock()?;
            file.write_all(config.to_string().as_bytes())?;
            Ok(Self { _locked: file, folder, ctrl_c })
        };
        write().with_context(|| {
            format!("cannot write in {}; set TMPDIR to another folder", parent.display())
        })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Does `work`, during which Ctrl-C removes the folder and ends the program at once. Loading and
    /// long layers could not be stopped for minutes.
    pub(super) fn removed_on_ctrl_c<T>(&self, work: impl FnOnce() -> T) -> T {
        thread::scope(|scope| {
            let (_working, ended) = crossbeam_channel::bounded::<()>(0);
            scope.spawn(move || {
                while ended.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
                    if self.ctrl_c.is_requested() {
                        _ = remove(self.path());
                        process::exit(interrupt::EXIT_CODE.into());
                    }
                }
            });
            work()
        })
    }
}

fn remove_if_abandoned(entry: &fs::DirEntry) -> io::Result<()> {
    let (folder, file) = (entry.path(), entry.path().join(FILE));
    // Neither of these follows a link.
    if entry.file_name().to_string_lossy().starts_with(PREFIX)
        && entry.file_type()?.is_dir()
        && file.symlink_metadata()?.is_file()
        && deltafin_storage::model_config(&folder).is_some_and(|config| config[MARK] == 1)
        && File::open(&file)?.try_lock().is_ok()
    {
        remove(&folder)?;
    }
    Ok(())
}

/// A folder with anything else in it stays.
fn remove(folder: &Path) -> io::Result<()> {
    fs::remove_file(folder.join(FILE))?;
    fs::remove_dir(folder)
}
