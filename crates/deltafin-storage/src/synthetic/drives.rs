//! Scratch files on the drives that a store would use, and what goes onto which.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_io::{AlignedBuf, BLOCK, Location, Readers};
use deltafin_sys::disk::{nearest_existing, pool};
use deltafin_sys::file::{OpenOptionsExt, PositionedIo, flush, set_direct};

use crate::store::{DriveOptions, measure_drive, share};
use crate::{Error, Result, free_space};

/// Every place starts on a multiple of this. macOS keeps a page in its cache if a read or a write
/// covers only part of it, and its pages have 16 KiB.
const ALIGN: u64 = 64 << 10;

/// A drive that would hold part of a store.
#[derive(Clone, Debug)]
pub struct ScratchDrive {
    /// The folder that was named, or the nearest above it that exists.
    pub folder: PathBuf,
    /// The bytes that the store could have there.
    pub room: u64,
    /// The part of the store that it would get, from 0 to 1.
    pub share: f64,
}

/// Finds the different drives among `named`, and divides a store of `store_bytes` between them by
/// speed, as far as each has room. If together they lack the room, speed alone decides.
///
/// Several drives are measured, which takes two seconds each.
pub fn survey(named: &[DriveOptions], store_bytes: u64) -> Result<Vec<ScratchDrive>> {
    let mut drives: Vec<ScratchDrive> = Vec::new();
    for DriveOptions { dir, limit, .. } in named {
        let dir = std::path::absolute(dir).map_err(Error::io("examine", dir))?;
        let folder = nearest_existing(&dir).to_owned();
        let room = free_space(&folder)?.min(limit.unwrap_or(u64::MAX));
        let space = pool(&folder).map_err(Error::io("examine", &folder))?;
        match drives.iter_mut().find(|drive| pool(&drive.folder).is_ok_and(|its| its == space)) {
            // Naming a folder again is how the first drive is given a limit.
            Some(drive) if drive.folder == folder => drive.room = drive.room.min(room),
            Some(drive) => drive.room = drive.room.saturating_add(room).min(free_space(&folder)?),
            None => drives.push(ScratchDrive { folder, room, share: 1.0 }),
        }
    }
    if drives.len() > 1 {
        let room = drives.iter().map(|drive| drive.room).fold(0, u64::saturating_add);
        let mut takers = Vec::new();
        for drive in &drives {
            let most = if room >= store_bytes { drive.room } else { u64::MAX };
            takers.push((most, measure_drive(&drive.folder)?));
        }
        for (drive, bytes) in drives.iter_mut().zip(share(store_bytes, &takers)) {
            drive.share = bytes as f64 / store_bytes as f64;
        }
    }
    Ok(drives)
}

/// A file without a name, which therefore goes when this process does, however that happens.
pub(super) struct ScratchFile {
    file: File,
    /// The name that it had, by which the readers know it.
    pub(super) path: Arc<Path>,
    pub(super) is_direct: bool,
}

impl ScratchFile {
    pub(super) fn create(folder: &Path, readers: &Readers) -> Result<Self> {
        let path = folder.join(format!(".deltafin-scratch-{:016x}", deltafin_sys::random_u64()));
        let file = File::options().read(true).write(true).create_new(true).private().open(&path);
        let file = file.map_err(Error::io("write in", folder))?;
        let opened = readers.keep_open(&path);
        fs::remove_file(&path).map_err(Error::io("delete", &path))?;
        opened.map_err(Error::io("open", &path))?;
        let is_direct = bypass_cache(&file).map_err(Error::io("write", &path))?;
        Ok(Self { file, path: path.into(), is_direct })
    }

    pub(super) fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).map_err(Error::io("write", &self.path))
    }

    pub(super) fn flush(&self) -> Result<()> {
        flush(&self.file).map_err(Error::io("write", &self.path))
    }
}

/// Keeps writes out of the page cache, from which macOS would serve even uncached reads. Returns
/// whether the file system allows it.
fn bypass_cache(file: &File) -> io::Result<bool> {
    if set_direct(file, true).is_err() {
        return Ok(false);
    }
    let mut block = AlignedBuf::new(ALIGN as usize)?;
    match file.write_all_at(&block, 0).and_then(|()| file.read_exact_at(&mut block, 0)) {
        // Some file systems accept the flag and refuse its use.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            set_direct(file, false).map(|()| false)
        }
        result => result.map(|()| true),
    }
}

/// Hands out places in the files, so that each gets its drive's share.
pub(super) struct Placer {
    files: Vec<(Arc<Path>, f64)>,
    /// The length of each file so far.
    pub(super) ends: Vec<u64>,
}

impl Placer {
    /// `files` are the paths, each with its share.
    pub(super) fn new(files: Vec<(Arc<Path>, f64)>) -> Self {
        Self { ends: vec![0; files.len()], files }
    }

    /// Places for `count` pieces of `len` bytes. Each drive gets one run of them, which is one read.
    pub(super) fn place(&mut self, count: usize, len: usize) -> Vec<Location> {
        let (len, mut places) = (len.next_multiple_of(BLOCK) as u64, Vec::new());
        for _ in 0..count {
            let fullness =
                |volume: &usize| (self.ends[*volume] + len) as f64 / self.files[*volume].1;
            let emptiest = (0..self.files.len()).min_by(|a, b| fullness(a).total_cmp(&fullness(b)));
            let volume = emptiest.unwrap_or(0);
            let (path, offset) = (self.files[volume].0.clone(), self.ends[volume]);
            places.push(Location { volume, path, offset });
            self.ends[volume] += len;
        }
        self.ends.iter_mut().for_each(|end| *end = end.next_multiple_of(ALIGN));
        places.sort_by_key(|place| place.volume);
        places
    }
}
