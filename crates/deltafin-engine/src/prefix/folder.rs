//! The folder of snapshots, with a file for each part. Files of other names are left alone.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter};

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use deltafin_model::Saved;

use super::file;
use super::key::Key;

const SUFFIX: &str = ".snapshot";
/// An unfinished file of this age was left by a process that has died.
const ABANDONED: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub(super) struct Folder(pub(super) PathBuf);

impl Folder {
    pub(super) fn create(&self) -> io::Result<()> {
        deltafin_sys::file::create_private_dir(&self.0)
    }

    pub(super) fn path(&self, key: &Key) -> PathBuf {
        self.0.join(hex::encode(key) + SUFFIX)
    }

    /// Each part's key and size, least recently used first.
    pub(super) fn list(&self) -> io::Result<Vec<(Key, u64)>> {
        let mut parts = Vec::new();
        for entry in fs::read_dir(&self.0)?.flatten() {
            let (name, mut key) = (entry.file_name(), Key::default());
            let Some((stem, rest)) = name.to_str().and_then(|name| name.split_once(SUFFIX)) else {
                continue;
            };
            let is_ours = hex::decode_to_slice(stem, &mut key).is_ok();
            let Some(file) = entry.metadata().ok().filter(|file| is_ours && file.is_file()) else {
                continue;
            };
            let used = file.modified()?;
            if rest.is_empty() {
                parts.push((used, key, file.len()));
            } else if rest.ends_with(".part") && used.elapsed().is_ok_and(|age| age > ABANDONED) {
                _ = fs::remove_file(entry.path());
            }
        }
        parts.sort_unstable();
        Ok(parts.into_iter().map(|(_, key, bytes)| (key, bytes)).collect())
    }

    /// Refuses a file of more than `most` bytes.
    pub(super) fn read(&self, key: &Key, most: u64) -> io::Result<Vec<Saved>> {
        let file = File::open(self.path(key))?;
        let len = file.metadata()?.len();
        file::read(BufReader::new(file), if len <= most { len } else { 0 }, key)
    }

    /// A file appears whole or not at all. It is not synced, since its checksum shows any loss.
    pub(super) fn write(&self, key: &Key, arrays: &[Saved]) -> io::Result<()> {
        self.create()?;
        deltafin_sys::file::replace_with(&self.path(key), |new| {
            file::write(BufWriter::new(new), key, arrays)
        })
    }

    pub(super) fn touch(&self, key: &Key, time: SystemTime) {
        _ = File::open(self.path(key)).and_then(|file| file.set_modified(time));
    }

    pub(super) fn remove(&self, key: &Key) {
        _ = fs::remove_file(self.path(key));
    }
}
