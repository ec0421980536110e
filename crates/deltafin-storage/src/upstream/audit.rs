//! Whether an install's files are what their names say.
//!
//! Upstream checks downloads by length alone, and a successor engine can overwrite a folder with
//! another model's experts of the same names and sizes. So copies are compared with each other, and
//! with the hashes that upstream's converters have recorded: a sample on opening, all on request.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use deltafin_hub::{Digest, KIMI_K3};
use deltafin_sys::file::PositionedIo;
use parking_lot::Mutex;
use serde::Deserialize;

use super::files::{ExpertFiles, Odd};
use super::{Upstream, is_pinned};
use crate::files::{file_len, read_bounded};
use crate::layout::InPlace;
use crate::parallel::{Meter, in_parallel};
use crate::sidecar::{SCALE4_DIR, Scale4Sums, int8};
use crate::{Error, Progress, Result};

const SCALE4_MANIFEST: &str = "k3-experts-scale4/scale4-manifest.json";
/// For each two folders, the experts of which a block is compared on opening.
const COMPARED: usize = 32;
/// For each folder, the experts that are hashed on opening.
const HASHED: usize = 3;
/// How the first expert of the pinned revision is reported to begin.
const FIRST_BYTES: [u8; 4] = [0x16, 0xb9, 0xce, 0x23];

type Id = (usize, usize);

impl Upstream {
    /// Reads every file that can be checked against another copy or a recorded hash, and returns a
    /// line for each problem.
    pub fn compare_copies(&self, progress: Progress) -> Result<Vec<String>> {
        let (files, known) = (self.files()?, self.known_hashes());
        let sums = Scale4Sums::load(&self.root, &self.spec);
        let is_recorded = |id: Id| known.contains_key(&id) || sums.has(id);
        let ids: Vec<_> = (self.spec.ids())
            .filter(|&id| !files.is_missing(id))
            .filter(|&id| files.holders(id).count() + usize::from(is_recorded(id)) > 1)
            .collect();
        let copies = ids.iter().flat_map(|&id| files.holders(id)).count() as u64;
        let receipts = int8::receipts(&self.root, self.inventory.tensors());
        let receipted: u64 = receipts.iter().filter_map(|(path, _)| file_len(path)).sum();
        let meter = Meter::new(copies * self.expert_bytes() + receipted, progress);

        let problems = Mutex::new([self.surface_problems(files), sums.problems()].concat());
        in_parallel(&ids, 4, |&id| {
            let mut expected = known.get(&id).map(|&digest| (digest, SCALE4_MANIFEST.to_owned()));
            for path in files.holders(id).map(|dir| files.path(dir, id)) {
                if sums.has(id)
                    && read_bounded(&path, self.expert_bytes())
                        .is_ok_and(|bytes| !sums.matches(id, &bytes))
                {
                    let path = path.display();
                    problems.lock().push(format!("{path} fails its checksum in {SCALE4_DIR}"));
                    meter.add(self.expert_bytes());
                    continue;
                }
                match (sha256(self, &path), &expected) {
                    (Err(error), _) => problems.lock().push(error.to_string()),
                    (Ok(found), None) => expected = Some((found, path.display().to_string())),
                    (Ok(found), Some((digest, witness))) if found != *digest => {
                        problems.lock().push(format!("{} differs from {witness}", path.display()));
                    }
                    _ => {}
                }
                meter.add(self.expert_bytes());
            }
            Ok(())
        })?;
        in_parallel(&receipts, 4, |(path, digest)| {
            if sha256(self, path).ok() != Some(*digest) {
                problems.lock().push(format!("{} differs from its receipt", path.display()));
            }
            meter.add(file_len(path).unwrap_or(0));
            Ok(())
        })?;
        let mut problems = problems.into_inner();
        problems.sort();
        Ok(problems)
    }

    /// The size of one expert.
    pub(super) fn expert_bytes(&self) -> u64 {
        self.spec.expert_bytes() as u64
    }

    /// The problems that show without reading any weights.
    fn surface_problems(&self, files: &ExpertFiles) -> Vec<String> {
        let tensors = self.missing_tensors().into_iter();
        let mut problems: Vec<_> = tensors
            .map(|(name, _)| format!("the tensor {name} is missing, cut or has a hole"))
            .collect();
        problems.extend(files.odd.values().filter_map(|odd| match odd {
            Odd::Npz(..) => None,
            Odd::Unreadable(path, why) => Some(format!("{} {why}", path.display())),
            Odd::Cut(path) => Some(format!("{} has the wrong length or a hole", path.display())),
        }));
        if is_pinned(&self.config) {
            let pins = KIMI_K3.files().into_iter().map(|file| (self.meta.join(&file.name), file));
            let changed = pins.filter(|(path, file)| !file.is_intact_at(path));
            problems
                .extend(changed.map(|(path, _)| format!("{} is not as released", path.display())));
        }
        problems
    }

    pub(super) fn check_samples(&self) -> Result<()> {
        let (files, known) = (self.files()?, self.known_hashes());
        let refuse = |path: &Path, witness: &Path| {
            Err(Error::Invalid(format!(
                "{} differs from {}, so one of them is damaged or another model's; run \
                 `deltafin verify` to list all such files, and move the wrong ones away",
                path.display(),
                witness.display()
            )))
        };
        let held_by = |id: Id, dir| files.holders(id).any(|holder| holder == dir);
        for dir in 0..files.dirs.len() {
            let held: Vec<_> = self.spec.ids().filter(|&id| held_by(id, dir)).collect();
            let vouched: Vec<_> =
                held.iter().copied().filter(|id| known.contains_key(id)).collect();
            for id in sample(&vouched, HASHED) {
                let path = files.path(dir, id);
                if sha256(self, &path).is_ok_and(|found| found != known[&id]) {
                    return refuse(&path, &self.root.join(SCALE4_MANIFEST));
                }
            }
            for other in 0..dir {
                let shared: Vec<_> =
                    held.iter().copied().filter(|&id| held_by(id, other)).collect();
                for id in sample(&shared, COMPARED) {
                    let paths = [dir, other].map(|dir| files.path(dir, id));
                    // A copy that cannot be read is passed over when its turn comes.
                    if let [Some(a), Some(b)] = paths.each_ref().map(|path| self.first_block(path))
                        && a != b
                    {
                        return refuse(&paths[0], &paths[1]);
                    }
                }
            }
        }
        if is_pinned(&self.config) {
            for path in files.holders((1, 0)).map(|dir| files.path(dir, (1, 0))) {
                if self.first_block(&path).is_some_and(|block| !block.starts_with(&FIRST_BYTES)) {
                    warn_once!(
                        "{} does not begin as Kimi K3's does, so its folder may hold another \
                         model; `deltafin doctor --known-answer` will tell",
                        path.display()
                    );
                }
            }
        }
        Ok(())
    }

    fn first_block(&self, path: &Path) -> Option<Vec<u8>> {
        let mut block = vec![0; self.spec.expert_bytes().min(16 << 10)];
        File::open(path).ok()?.read_exact_at(&mut block, 0).ok()?;
        Some(block)
    }

    /// The experts' hashes at the time of upstream's `convert-experts-scale4`, if it was ever run.
    fn known_hashes(&self) -> HashMap<Id, Digest> {
        #[derive(Deserialize)]
        struct Manifest {
            entries: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            layer: usize,
            expert: usize,
            source_sha256: String,
        }

        let bytes = read_bounded(&self.root.join(SCALE4_MANIFEST), 256 << 20).unwrap_or_default();
        let entries = serde_json::from_slice(&bytes).map_or(Vec::new(), |m: Manifest| m.entries);
        let known = |e: Entry| Some(((e.layer, e.expert), Digest::parse(&e.source_sha256)?));
        entries.into_iter().filter_map(known).collect()
    }
}

/// Up to `count` of `ids`, evenly spread, since an overwrite may have stopped half way.
fn sample(ids: &[Id], count: usize) -> impl Iterator<Item = Id> {
    let count = count.min(ids.len());
    (0..count).map(move |index| ids[index * (ids.len() - 1) / (count - 1).max(1)])
}

fn sha256(install: &Upstream, path: &Path) -> Result<Digest> {
    let len = path.metadata().map_err(Error::io("read", path))?.len();
    let mut hasher = Digest::Sha256([0; 32]).hasher(len);
    install.file(path, len).stream(1, |bytes| {
        hasher.update(bytes);
        Ok(())
    })?;
    Ok(hasher.finish())
}
