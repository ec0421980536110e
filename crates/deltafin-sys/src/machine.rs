//! The hardware: its names for people, and what a process must ask for.

use crate::os;

/// The processor's name.
pub fn cpu_name() -> Option<String> {
    os::cpu_name()
}

/// The GPUs that the system reports, whether or not this build can use them.
pub fn gpu_names() -> Vec<String> {
    os::gpu_names()
}

/// The version of macOS, and its settings for the GPU's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MacSettings {
    /// Such as `26.1`.
    pub version: String,
    /// The bytes of RAM that are installed.
    pub ram: u64,
    /// `iogpu.wired_limit_mb`, in MiB, where 0 is the default. `None` if there is no such setting.
    pub wired_limit_mb: Option<u64>,
    /// `iogpu.disable_wired_collector`. `None` if there is no such setting.
    pub disable_wired_collector: Option<bool>,
}

/// What this Mac reports, or `None` on another system.
pub fn mac_settings() -> Option<MacSettings> {
    os::mac_settings()
}

/// Asks the system to let this process use Intel's matrix unit, and returns whether it may.
#[cfg(target_arch = "x86_64")]
pub fn enable_amx() -> bool {
    os::enable_amx()
}
