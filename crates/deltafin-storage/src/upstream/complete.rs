//! Downloading what an install lacks.

use deltafin_hub::{KIMI_K3, RemoteFile, check_space};
use parking_lot::Mutex;

use super::experts::Download;
use super::{OUR_RESIDENT, Upstream};
use crate::download::remote::Remote;
use crate::files::NewFile;
use crate::layout::Layout;
use crate::parallel::{Meter, in_parallel};
use crate::{Error, Progress, Result, TensorInfo};

/// Upstream installs one revision only, so that is presumably where missing files are to be had.
pub(super) struct Presumed {
    remote: Remote,
    config: Vec<u8>,
    confirmed: Mutex<bool>,
}

impl Presumed {
    pub(super) fn of(install: &Upstream) -> Result<Option<Self>> {
        let Some(hub) = &install.options.hub else { return Ok(None) };
        let remote = Remote::new(hub.repo(KIMI_K3.id, KIMI_K3.commit)?, install.inventory.shards());
        Ok(Some(Self { remote, config: install.config.clone(), confirmed: Mutex::new(false) }))
    }

    /// The shards, once the hub has shown that they are the install's.
    pub(super) fn remote(&self) -> Result<&Remote> {
        let mut confirmed = self.confirmed.lock();
        if !*confirmed {
            self.remote.identify(Some(&self.config))?;
            *confirmed = true;
        }
        Ok(&self.remote)
    }
}

impl Upstream {
    /// The bytes of the spine that are not on disk.
    pub fn missing_spine_bytes(&self) -> u64 {
        self.missing_tensors().iter().map(|(_, info)| info.range.len).sum()
    }

    /// The install's shards on the hub, with their hashes. `None` if there is no hub.
    pub fn on_hub(&self) -> Result<Option<(Remote, Vec<RemoteFile>)>> {
        let Some(Presumed { remote, config, .. }) = Presumed::of(self)? else { return Ok(None) };
        let files = remote.identify(Some(&config))?;
        Ok(Some((remote, files)))
    }

    /// How a running model gets the experts that it lacks, if there is a hub.
    pub(super) fn expert_download(&self) -> Result<Option<Download>> {
        let Some(origin) = Presumed::of(self)? else { return Ok(None) };
        Ok(Some(Box::new(move |ranges, out| origin.remote()?.read(ranges, out, &|_| {}))))
    }

    /// Downloads the spine's missing tensors into `deltafin-downloads/`.
    pub fn fetch_spine(&self, workers: usize, progress: Progress) -> Result<()> {
        let (missing, bytes) = (self.missing_tensors(), self.missing_spine_bytes());
        let (origin, dir) = (self.origin_or_error()?, self.root.join(OUR_RESIDENT));
        check_space(&dir, bytes)?;
        let meter = Meter::new(bytes, progress);
        in_parallel(&missing, workers, |&(name, TensorInfo { range, .. })| {
            let file = NewFile::resume(&dir.join(name))?;
            origin.remote()?.append(range, &file, &|bytes| meter.add(bytes))?;
            file.publish()
        })
    }

    /// Downloads those of `experts`, each a (layer, expert), that are missing into
    /// `deltafin-downloads/`, and returns how many that was.
    pub fn fetch_experts(
        &self,
        experts: &[(usize, usize)],
        workers: usize,
        progress: Progress,
    ) -> Result<usize> {
        let (files, origin) = (self.files()?, self.origin_or_error()?);
        let contents = self.contents(&self.spec)?;
        let missing: Vec<_> = experts.iter().copied().filter(|&id| files.is_missing(id)).collect();
        let bytes = missing.len() as u64 * self.expert_bytes();
        check_space(files.our_dir(), bytes)?;
        let meter = Meter::new(bytes, progress);
        in_parallel(&missing, workers, |&(layer, expert)| {
            let mut bytes = vec![0; self.spec.expert_bytes()];
            origin
                .remote()?
                .read(&contents.expert_ranges(layer, expert)?, &mut bytes, &|n| meter.add(n))?;
            files.keep((layer, expert), &bytes)
        })?;
        Ok(missing.len())
    }

    fn origin_or_error(&self) -> Result<Presumed> {
        Presumed::of(self)?.ok_or_else(|| {
            Error::Invalid(format!(
                "nothing can be downloaded for {}: there is no hub, or its k3-meta is not as released",
                self.root.display()
            ))
        })
    }
}
