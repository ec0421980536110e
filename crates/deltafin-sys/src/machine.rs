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

/// Asks the system to let this process use Intel's matrix unit, and returns whether it may.
#[cfg(target_arch = "x86_64")]
pub fn enable_amx() -> bool {
    os::enable_amx()
}
