//! Downloading what an install lacks.

use super::{OUR_RESIDENT, Upstream};
use crate::chores::{NewFile, OnBytes, Tally, check_space, in_parallel};
use crate::install::remote::Remote;
use crate::layout::Layout;
use crate::{Error, Result, ShardRange, TensorInfo};

impl Upstream {
    /// The bytes of the spine that are not on disk.
    pub fn missing_spine_bytes(&self) -> u64 {
        self.missing_tensors().iter().map(|(_, info)| info.range.len).sum()
    }

    /// The size of one expert.
    pub fn expert_bytes(&self) -> u64 {
        self.spec.expert_bytes() as u64
    }

    /// Downloads the spine's missing tensors into `deltafin-downloads/`.
    pub fn fetch_spine(&self, workers: usize, progress: OnBytes) -> Result<()> {
        let (missing, bytes) = (self.missing_tensors(), self.missing_spine_bytes());
        let (remote, dir) = (self.required_remote()?, self.root.join(OUR_RESIDENT));
        check_space(&dir, bytes)?;
        let tally = Tally::new(bytes, progress);
        in_parallel(&missing, workers, |&(name, TensorInfo { range, .. })| {
            let file = NewFile::resume(&dir.join(name))?;
            if file.len()? > range.len {
                file.clear()?;
            }
            let had = file.len()?;
            tally.add(had);
            let rest = ShardRange { offset: range.offset + had, len: range.len - had, ..*range };
            remote.stream(&rest, &mut |bytes| {
                tally.add(bytes.len() as u64);
                file.append(bytes)
            })?;
            file.publish()
        })
    }

    /// Downloads those of `experts`, each a (layer, expert), that are missing into
    /// `deltafin-downloads/`.
    pub fn fetch_experts(
        &self,
        experts: &[(usize, usize)],
        workers: usize,
        progress: OnBytes,
    ) -> Result<()> {
        let (files, remote) = (self.files()?, self.required_remote()?);
        let contents = self.contents(&self.spec)?;
        let missing: Vec<_> = experts.iter().copied().filter(|&id| files.is_missing(id)).collect();
        let bytes = missing.len() as u64 * self.expert_bytes();
        check_space(files.our_dir(), bytes)?;
        let tally = Tally::new(bytes, progress);
        in_parallel(&missing, workers, |&(layer, expert)| {
            let mut bytes = vec![0; self.spec.expert_bytes()];
            remote.read(&contents.expert_ranges(layer, expert)?, &mut bytes, &|n| tally.add(n))?;
            files.keep((layer, expert), &bytes)
        })
    }

    pub(super) fn missing_tensors(&self) -> Vec<(&String, &TensorInfo)> {
        let tensors = self.inventory.tensors().iter();
        tensors.filter(|(name, info)| self.resident(name, info).is_none()).collect()
    }

    fn required_remote(&self) -> Result<Remote> {
        self.remote()?.ok_or_else(|| {
            Error::Invalid(format!(
                "nothing can be downloaded for {}: there is no hub, or its k3-meta is not as released",
                self.root.display()
            ))
        })
    }
}
