//! Choices that apply when weights are opened.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

#[cfg(feature = "download")]
use deltafin_hub::Hub;
use deltafin_io::{Readers, Topology};

use crate::{Downloader, Result};

/// Choices that apply when weights are opened.
#[derive(Clone, Default)]
pub struct OpenOptions {
    pub(crate) expert_dirs: Vec<PathBuf>,
    #[cfg(feature = "download")]
    pub(crate) hub: Option<Hub>,
    #[cfg(feature = "emulation")]
    pub(crate) emulation: Option<deltafin_io::Emulation>,
    pub(crate) fetch: Option<Arc<dyn Downloader>>,
    pub(crate) allow_zeros: bool,
}

impl OpenOptions {
    /// Adds a folder that holds more of an upstream install's expert files, or copies of them.
    #[must_use]
    pub fn expert_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.expert_dirs.push(dir.into());
        self
    }

    /// Takes a checkpoint's holes for weights, so that the real model's layout can be planned and
    /// read without its 1.5 TB.
    #[cfg(feature = "emulation")]
    #[must_use]
    pub fn allow_zeros(mut self) -> Self {
        self.allow_zeros = true;
        self
    }

    /// Lets a model that lacks experts download them from `hub` when they are first needed.
    #[cfg(feature = "download")]
    #[must_use]
    pub fn hub(mut self, hub: Hub) -> Self {
        self.fetch = Some(crate::download::from_hub(hub.clone()));
        self.hub = Some(hub);
        self
    }

    /// The hub that was given, if any.
    #[cfg(feature = "download")]
    #[doc(hidden)]
    pub fn given_hub(&self) -> Option<&Hub> {
        self.hub.as_ref()
    }

    /// Downloads nothing, whatever was said before.
    #[must_use]
    pub fn offline(self) -> Self {
        Self {
            #[cfg(feature = "download")]
            hub: None,
            fetch: None,
            ..self
        }
    }

    /// Reads everything through paced or faulty drives.
    #[cfg(feature = "emulation")]
    #[must_use]
    pub fn emulate(self, drives: deltafin_io::Emulation) -> Self {
        Self { emulation: Some(drives), ..self }
    }

    /// The readers for a layout whose files lie in these folders.
    pub(crate) fn readers(&self, volumes: &[PathBuf]) -> Result<Readers> {
        #[cfg(feature = "emulation")]
        if let Some(drives) = &self.emulation {
            let topology = Topology::emulate(volumes, drives);
            return Ok(Readers::new(&topology.map_err(|e| crate::Error::Invalid(e.to_string()))?));
        }
        Ok(Readers::new(&Topology::discover(volumes)))
    }
}

impl fmt::Debug for OpenOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenOptions")
            .field("expert_dirs", &self.expert_dirs)
            .field("downloads", &self.fetch.is_some())
            .finish_non_exhaustive()
    }
}
