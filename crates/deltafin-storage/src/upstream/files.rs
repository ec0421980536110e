//! Which folder holds which expert, as `L<layer>-E<expert>.bin`.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use super::{EXPERTS, OUR_EXPERTS, npz};
use crate::files::NewFile;
use crate::fingerprint::{DownloadLog, file_stamp};
use crate::parallel::in_parallel;
use crate::zeros::has_hole;
use crate::{Error, ExpertSpec, Result};

/// The length of an expert whose scales argodrive-ds4 has recoded. Its format is not published.
const RECODED_BYTES: u64 = 16_785_408;
const MAX_MORE_DIRS: usize = 30;

/// An expert's file that is not a plain copy.
pub(super) enum Odd {
    /// An archive of its six parts, with their offsets.
    Npz(PathBuf, [u64; 6]),
    /// Whole, but in a form that we cannot read. Downloading it again would be a waste.
    Unreadable(PathBuf, &'static str),
    /// Of the wrong length or with a hole, and so as good as missing.
    Cut(PathBuf),
}

pub(super) struct ExpertFiles {
    pub(super) spec: ExpertSpec,
    /// Upstream's own folder, the fork's, and lastly ours.
    pub(super) dirs: Vec<PathBuf>,
    /// For each expert, a bit for each folder that has a plain copy.
    held: Vec<AtomicU32>,
    /// For experts without a plain copy.
    pub(super) odd: BTreeMap<(usize, usize), Odd>,
}

impl ExpertFiles {
    /// The folders that may hold experts, in the order of [`dirs`](Self::dirs).
    pub(super) fn folders(root: &Path, more: &[PathBuf]) -> Result<Vec<PathBuf>> {
        if more.len() > MAX_MORE_DIRS {
            return Err(Error::Invalid(format!("name at most {MAX_MORE_DIRS} folders of experts")));
        }
        let mut dirs = vec![root.join(EXPERTS)];
        for dir in more {
            match dir.read_dir().and_then(|_| dir.canonicalize()) {
                Ok(real) if dirs.iter().any(|d| d.canonicalize().is_ok_and(|d| d == real)) => {}
                Ok(_) => dirs.push(dir.clone()),
                Err(cause) => warn_once!(
                    "cannot list {} ({cause}), so its experts are not used; is its drive connected?",
                    dir.display()
                ),
            }
        }
        dirs.push(root.join(OUR_EXPERTS));
        Ok(dirs)
    }

    pub(super) fn scan(dirs: Vec<PathBuf>, spec: &ExpertSpec) -> Result<Self> {
        let held = (0..spec.count()).map(|_| AtomicU32::new(0)).collect();
        let mut files = Self { spec: spec.clone(), dirs, held, odd: BTreeMap::new() };

        let odd = Mutex::new(Vec::new());
        let indices: Vec<_> = (0..files.dirs.len()).collect();
        in_parallel(&indices, indices.len(), |&dir| {
            let found = files.scan_dir(dir).map_err(Error::io("list", &files.dirs[dir]))?;
            odd.lock().extend(found);
            Ok(())
        })?;
        let mut odd = odd.into_inner();
        let mut cut = odd.iter().filter_map(|(_, odd)| match odd {
            Odd::Cut(path) => Some(path),
            _ => None,
        });
        if let Some(first) = cut.next() {
            let (first, bytes, all) = (first.display(), spec.expert_bytes(), 1 + cut.count());
            warn_once!(
                "{first} is not {bytes} bytes long or has a hole, so it is not used ({all} like it)"
            );
        }
        // The most useful of an expert's odd files comes last, and stays.
        odd.sort_by_key(|(_, odd)| (matches!(odd, Odd::Npz(..)), !matches!(odd, Odd::Cut(_))));
        odd.retain(|&(id, _)| files.holders(id).next().is_none());
        files.odd.extend(odd);
        Ok(files)
    }

    fn scan_dir(&self, dir: usize) -> io::Result<Vec<((usize, usize), Odd)>> {
        let entries = match self.dirs[dir].read_dir() {
            Err(e) if e.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut odd = Vec::new();
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name();
            let Some((id, extension)) = name.to_str().and_then(parse_name) else { continue };
            let (Ok(index), path) = (self.spec.index(id.0, id.1), entry.path()) else { continue };
            let Some(file) = path.metadata().ok().filter(|file| file.is_file()) else { continue };
            match (extension, file.len()) {
                ("bin" | "npz", len) if len != RECODED_BYTES && has_hole(&path, &file, None) => {
                    odd.push((id, Odd::Cut(path)));
                }
                ("bin", len) if len == self.spec.expert_bytes() as u64 => {
                    self.held[index].fetch_or(1 << dir, Ordering::Relaxed);
                }
                ("bin", RECODED_BYTES) => odd.push((id, Odd::Unreadable(path, RECODED))),
                ("bin", _) => odd.push((id, Odd::Cut(path))),
                ("npz", _) => odd.push(match npz::offsets(&path, &self.spec) {
                    Some(offsets) => (id, Odd::Npz(path, offsets)),
                    None => (id, Odd::Unreadable(path, COMPRESSED)),
                }),
                _ => {}
            }
        }
        Ok(odd)
    }

    /// The folders that have a plain copy.
    pub(super) fn holders(&self, id: (usize, usize)) -> impl Iterator<Item = usize> + use<> {
        let index = self.spec.index(id.0, id.1);
        let held = index.map_or(0, |index| self.held[index].load(Ordering::Acquire));
        (0..self.dirs.len()).filter(move |dir| held >> dir & 1 == 1)
    }

    pub(super) fn path(&self, dir: usize, (layer, expert): (usize, usize)) -> PathBuf {
        self.dirs[dir].join(format!("L{layer}-E{expert}.bin"))
    }

    pub(super) fn counts(&self) -> Vec<(PathBuf, usize)> {
        let mut counts: Vec<_> = self.dirs.iter().map(|dir| (dir.clone(), 0)).collect();
        self.spec.ids().flat_map(|id| self.holders(id)).for_each(|dir| counts[dir].1 += 1);
        counts.pop_if(|(_, count)| *count == 0);
        counts
    }

    pub(super) fn is_missing(&self, id: (usize, usize)) -> bool {
        self.holders(id).next().is_none() && matches!(self.odd.get(&id), None | Some(Odd::Cut(_)))
    }

    pub(super) fn missing(&self) -> Vec<(usize, usize)> {
        self.spec.ids().filter(|&id| self.is_missing(id)).collect()
    }

    pub(super) fn our_dir(&self) -> &Path {
        &self.dirs[self.dirs.len() - 1]
    }

    pub(super) fn log(&self) -> DownloadLog {
        DownloadLog::in_folder(self.our_dir().parent().unwrap_or(self.our_dir()))
    }

    /// Identifies the file of an expert that we have downloaded.
    pub(super) fn download_stamp(&self, id: (usize, usize)) -> Option<u32> {
        let ours = self.holders(id).find(|&dir| dir == self.dirs.len() - 1)?;
        file_stamp(&self.path(ours, id)).map(|stamp| deltafin_io::checksum(&stamp))
    }

    /// Saves a downloaded expert in our own folder.
    pub(super) fn keep(&self, id: (usize, usize), bytes: &[u8]) -> Result<()> {
        let dir = self.dirs.len() - 1;
        let file = NewFile::create(&self.path(dir, id))?;
        file.append(bytes)?;
        file.publish()?;
        self.held[self.spec.index(id.0, id.1)?].fetch_or(1 << dir, Ordering::Release);
        Ok(())
    }
}

const RECODED: &str = "has 16,785,408 bytes: it is whole, but argodrive-ds4 has recoded its \
    scales, and Deltafin cannot read that form; keep it, and name a folder with the original \
    experts in K3_EXPERT_DIR_B";
const COMPRESSED: &str = "is a compressed or damaged NumPy archive; convert it with upstream's \
    `deltafin warm-expert-cache --convert-npz`, or move it away to have it downloaded";

fn parse_name(name: &str) -> Option<((usize, usize), &str)> {
    let (stem, extension) = name.split_once('.')?;
    let (layer, expert) = stem.strip_prefix('L')?.split_once("-E")?;
    let (layer, expert) = (layer.parse().ok()?, expert.parse().ok()?);
    (stem == format!("L{layer}-E{expert}")).then_some(((layer, expert), extension))
}
