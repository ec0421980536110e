//! The tier on disk: an index of its folder, and a thread that reads and writes in the background.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use deltafin_model::Saved;

use super::allowance::Allowance;
use super::folder::{Folder, MANIFEST, PART};
use super::index::{Index, Removed};
use super::key::Key;
use super::snapshot::Part;

/// How long the index may lag behind what other processes do in the folder.
const RESCAN: Duration = Duration::from_secs(60);
/// A file's header and lengths take less than this, and so does the rest of its last block.
pub(super) const FILE_OVERHEAD: u64 = 8192;
/// The most bytes that wait to be written.
const MOST_PENDING: u64 = 1 << 30;

/// Where snapshots go, and the bytes that they may take there and that may be written in a day.
pub(crate) struct DiskOptions {
    pub(crate) dir: PathBuf,
    pub(crate) bytes: u64,
    pub(crate) daily_writes: u64,
}

/// Each part that was asked for, in order.
pub(super) type ReadParts = Vec<(Key, io::Result<Vec<Saved>>)>;

pub(super) struct Disk {
    folder: Folder,
    /// It runs ahead of the folder. The thread works in order, so a read finds what was written before.
    pub(super) index: Index,
    pub(super) allowance: Allowance,
    scanned: Instant,
    pending: Arc<AtomicU64>,
    tasks: Sender<Task>,
}

enum Task {
    Read(Vec<(Key, u64)>, Sender<ReadParts>),
    Write(Key, Arc<Part>),
    WriteManifest(Key, Vec<u8>),
    Touch(Key),
    Remove(Removed),
}

impl Disk {
    /// A folder that cannot be used gives a warning.
    pub(super) fn open(options: DiskOptions) -> Option<Self> {
        let folder = Folder(options.dir.clone());
        Self::start(options).inspect_err(|error| warn_unusable(&folder, error)).ok()
    }

    fn start(DiskOptions { dir, bytes, daily_writes }: DiskOptions) -> io::Result<Self> {
        let allowance = Allowance::new(dir.join("written.json"), daily_writes);
        let (folder, pending) = (Folder(dir), Arc::<AtomicU64>::default());
        folder.create()?;
        let ((tasks, queue), shared) =
            (crossbeam_channel::unbounded(), (folder.clone(), pending.clone()));
        let worker = thread::Builder::new().name("snapshots".into());
        worker.spawn(move || work(&shared.0, &shared.1, &queue))?;
        let (index, scanned) = (Index::new(bytes), Instant::now());
        let mut disk = Self { folder, index, allowance, scanned, pending, tasks };
        disk.scan()?;
        Ok(disk)
    }

    /// The memory that parts take while they wait to be written.
    pub(super) fn pending_bytes(&self) -> u64 {
        self.pending.load(Ordering::SeqCst)
    }

    /// Starts reading these parts, each of at most its bytes.
    pub(super) fn read(&self, parts: Vec<(Key, u64)>) -> Receiver<ReadParts> {
        let (sender, result) = crossbeam_channel::bounded(1);
        _ = self.tasks.send(Task::Read(parts, sender));
        result
    }

    /// Drops a part that could not be read. Only a damaged one is deleted.
    pub(super) fn give_up(&mut self, key: &Key, error: &io::Error) {
        if error.kind() != io::ErrorKind::NotFound {
            let path = self.folder.path(key, PART);
            tracing::warn!("computing again what {} held: {error}", path.display());
        }
        let removed = self.index.forget(key);
        if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof) {
            self.remove(removed);
        }
    }

    pub(super) fn write(&self, key: Key, part: Arc<Part>) {
        if self.pending_bytes() > MOST_PENDING {
            self.flush();
        }
        self.pending.fetch_add(part.bytes(), Ordering::SeqCst);
        _ = self.tasks.send(Task::Write(key, part));
    }

    pub(super) fn write_manifest(&self, key: Key) {
        if let Some(manifest) = self.index.manifest(&key) {
            _ = self.tasks.send(Task::WriteManifest(key, manifest.encode()));
        }
    }

    pub(super) fn touch(&mut self, path: &[(usize, Key)]) {
        self.index.touch(path);
        for &(_, key) in path {
            _ = self.tasks.send(Task::Touch(key));
        }
    }

    pub(super) fn remove(&self, removed: Removed) {
        _ = self.tasks.send(Task::Remove(removed));
    }

    /// Waits until everything is written.
    pub(super) fn flush(&self) {
        _ = self.read(Vec::new()).recv();
    }

    /// Catches up with other processes now and then.
    pub(super) fn refresh(&mut self) {
        if self.scanned.elapsed() > RESCAN && self.tasks.is_empty() && self.pending_bytes() == 0 {
            self.flush();
            _ = self.scan();
        }
    }

    fn scan(&mut self) -> io::Result<()> {
        let on_disk = |bytes: u64| bytes.next_multiple_of(FILE_OVERHEAD / 2);
        self.scanned = Instant::now();
        let ([parts, manifests], mut index) = (self.folder.list()?, Index::new(self.index.budget));
        for part in parts {
            index.add_part(part.key, on_disk(part.bytes));
        }
        for file in manifests {
            let known = self.index.manifest(&file.key).cloned();
            match known.or_else(|| self.folder.read_manifest(&file.key)) {
                Some(manifest) if manifest.parts.iter().all(|part| index.has_part(part)) => {
                    index.add(file.key, manifest, on_disk(file.bytes), file.used);
                }
                _ if file.is_abandoned() => self.folder.remove(&file.key, MANIFEST),
                _ => {}
            }
        }
        index.inherit(&self.index);
        self.remove(index.trim(None, false));
        self.index = index;
        Ok(())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.flush();
    }
}

fn work(folder: &Folder, pending: &AtomicU64, tasks: &Receiver<Task>) {
    let mut has_warned = false;
    let mut check = |written: io::Result<()>| {
        if let Err(error) = written
            && !std::mem::replace(&mut has_warned, true)
        {
            warn_unusable(folder, &error);
        }
    };
    for task in tasks {
        match task {
            Task::Read(parts, result) => {
                // It reads on after a failure, to find all damage at once.
                let read = |(key, bytes)| (key, folder.read(&key, bytes + FILE_OVERHEAD));
                _ = result.send(parts.into_iter().map(read).collect());
            }
            Task::Write(key, part) => {
                check(folder.write(&key, &part.arrays));
                let bytes = part.bytes();
                drop(part);
                pending.fetch_sub(bytes, Ordering::SeqCst);
            }
            Task::WriteManifest(key, bytes) => check(folder.write_manifest(&key, &bytes)),
            Task::Touch(key) => folder.touch(&key),
            Task::Remove(Removed { snapshots, parts }) => {
                snapshots.iter().for_each(|key| folder.remove(key, MANIFEST));
                parts.iter().for_each(|key| folder.remove(key, PART));
            }
        }
    }
}

fn warn_unusable(folder: &Folder, error: &io::Error) {
    tracing::warn!(
        "snapshots cannot be kept in {}, which changes only the speed: {error}; name another folder \
         for the prefix cache, or give it no disk space",
        folder.0.display()
    );
}
