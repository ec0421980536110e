//! Flags of upstream's that our own commands accept, and leave out of their help.

use std::path::PathBuf;

use deltafin_model::Device;
use deltafin_storage::OpenOptions;

use crate::engine;

#[derive(clap::Args, Clone)]
pub(crate) struct EngineFlags {
    #[arg(long, hide = true, value_parser = engine::device)]
    expert_backend: Option<Device>,

    #[arg(long, hide = true)]
    spine_read_threads: Option<u16>,
}

impl EngineFlags {
    /// One device computes everything here, so the experts' choice counts only if none is named.
    pub(crate) fn device(&self, named: Option<Device>) -> Option<Device> {
        named.filter(|&device| device != Device::Auto).or(self.expert_backend).or(named)
    }
}

#[derive(clap::Args)]
pub(crate) struct WarmFlags {
    #[arg(long, hide = true)]
    cache: Option<PathBuf>,

    #[arg(long, hide = true)]
    convert_npz: bool,

    #[arg(long, hide = true)]
    keep_npz: bool,

    #[arg(long, hide = true)]
    convert_workers: Option<u64>,

    #[arg(long, hide = true)]
    convert_limit: Option<u64>,

    #[arg(long, hide = true)]
    convert_throttle_ms: Option<u64>,
}

impl WarmFlags {
    pub(crate) fn open_options(&self) -> OpenOptions {
        if self.convert_npz {
            say!("Nothing is converted: .npz experts are read as they are.");
        }
        self.cache.iter().fold(super::open_options(), OpenOptions::expert_dir)
    }
}
