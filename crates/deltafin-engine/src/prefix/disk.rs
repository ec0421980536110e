//! The tier on disk: an index of its folder, and a thread that writes in the background.

use std::collections::HashMap;
use std::io;

use crossbeam_channel::Sender;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::folder::Folder;
use super::key::Key;
use super::lru::PartLru;
use super::{Part, size_of_part};

/// How long the index may lag behind what other processes do in the folder.
const RESCAN: Duration = Duration::from_secs(60);
/// A file's header and lengths take less than this, and so does the rest of its last block.
const FILE_OVERHEAD: u64 = 8192;

pub(super) struct Disk {
    folder: Folder,
    /// Whether this process has written or read each file, and so knows it to be sound.
    index: PartLru<bool>,
    scanned: Instant,
    /// Parts that are in the index and not yet in the folder.
    pending: Arc<Mutex<HashMap<Key, Part>>>,
    tasks: Sender<Task>,
}

enum Task {
    Remove(Key),
    /// Writes the part if it is pending, and marks it as just used.
    Keep(Key),
    Report(Sender<()>),
}

impl Disk {
    pub(super) fn open(dir: PathBuf, budget: u64) -> io::Result<Self> {
        let (folder, pending, (tasks, queue)) =
            (Folder(dir), Arc::default(), crossbeam_channel::unbounded());
        folder.create()?;
        let shared = (folder.clone(), Arc::clone(&pending));
        let writer = thread::Builder::new().name("snapshots".into());
        writer.spawn(move || work(&shared.0, &shared.1, queue.into_iter()))?;
        let (index, scanned) = (PartLru::new(budget), Instant::now());
        let mut disk = Self { folder, index, scanned, pending, tasks };
        disk.scan()?;
        Ok(disk)
    }

    pub(super) fn budget(&self) -> u64 {
        self.index.budget
    }

    pub(super) fn bytes(&self) -> u64 {
        self.index.bytes()
    }

    /// The memory that parts take while they wait to be written.
    pub(super) fn pending_bytes(&self) -> u64 {
        self.pending.lock().values().map(|part| size_of_part(part)).sum()
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.index.peek(key).is_some()
    }

    pub(super) fn has_sound(&self, key: &Key) -> bool {
        self.index.peek(key) == Some(&true)
    }

    /// A part of at most `bytes`. One that is damaged is deleted.
    pub(super) fn read(&mut self, key: &Key, bytes: u64) -> Option<Part> {
        if let Some(part) = self.pending.lock().get(key) {
            return Some(Arc::clone(part));
        }
        self.index.peek(key)?;
        match self.folder.read(key, bytes + FILE_OVERHEAD) {
            Ok(arrays) => {
                self.index.put(*key, true, bytes + FILE_OVERHEAD);
                Some(arrays.into())
            }
            Err(error) => {
                if error.kind() != io::ErrorKind::NotFound {
                    let path = self.folder.path(key);
                    tracing::warn!("computing again what {} held: {error}", path.display());
                }
                match error.kind() {
                    io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => self.forget(key),
                    _ => self.index.remove(key),
                }
                None
            }
        }
    }

    pub(super) fn forget(&mut self, key: &Key) {
        self.index.remove(key);
        _ = self.tasks.send(Task::Remove(*key));
    }

    /// Marks these parts as used, in this order. Each comes with its size, and with its contents
    /// unless the file [is sound](Self::has_sound).
    pub(super) fn keep(&mut self, parts: &[(Key, u64, Option<Part>)]) {
        let is_new: Vec<_> = parts.iter().map(|(key, ..)| !self.has_sound(key)).collect();
        for (key, bytes, _) in parts {
            self.index.put(*key, true, bytes + FILE_OVERHEAD);
        }
        self.trim();
        for ((key, _, part), is_new) in parts.iter().zip(is_new) {
            if self.has(key) {
                if is_new && let Some(part) = part {
                    self.pending.lock().insert(*key, part.clone());
                }
                _ = self.tasks.send(Task::Keep(*key));
            }
        }
    }

    /// Waits until everything is written.
    pub(super) fn flush(&self) {
        let (report, done) = crossbeam_channel::unbounded();
        _ = self.tasks.send(Task::Report(report));
        _ = done.recv();
    }

    /// Catches up with other processes now and then.
    pub(super) fn refresh(&mut self) {
        if self.scanned.elapsed() > RESCAN && self.pending.lock().is_empty() {
            self.flush();
            _ = self.scan();
        }
    }

    fn scan(&mut self) -> io::Result<()> {
        let mut index = PartLru::new(self.budget());
        self.scanned = Instant::now();
        for (key, bytes) in self.folder.list()? {
            index.put(key, self.has_sound(&key), bytes.next_multiple_of(FILE_OVERHEAD / 2));
        }
        self.index = index;
        self.trim();
        Ok(())
    }

    fn trim(&mut self) {
        while let Some(key) = self.index.pop_excess() {
            _ = self.tasks.send(Task::Remove(key));
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.flush();
    }
}

fn work(folder: &Folder, pending: &Mutex<HashMap<Key, Part>>, tasks: impl Iterator<Item = Task>) {
    let (mut clock, mut has_warned) = (SystemTime::UNIX_EPOCH, false);
    for task in tasks {
        match task {
            Task::Remove(key) => folder.remove(&key),
            Task::Report(done) => _ = done.send(()),
            Task::Keep(key) => {
                let part = pending.lock().get(&key).cloned();
                if let Some(part) = part {
                    if let Err(error) = folder.write(&key, &part)
                        && !std::mem::replace(&mut has_warned, true)
                    {
                        warn_unusable(folder, &error);
                    }
                    pending.lock().remove(&key);
                }
                // The files' times keep the order of use for the next process.
                clock = SystemTime::now().max(clock + Duration::from_micros(1));
                folder.touch(&key, clock);
            }
        }
    }
}

pub(super) fn warn_unusable(folder: &Folder, error: &io::Error) {
    tracing::warn!(
        "snapshots cannot be kept in {}, which changes only the speed: {error}; name another folder \
         for the prefix cache, or give it no disk space",
        folder.0.display()
    );
}
