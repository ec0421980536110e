//! The names of the hardware, for people.

use crate::os;

/// The processor's name.
pub fn cpu_name() -> Option<String> {
    os::cpu_name()
}

/// The GPUs that the system reports, whether or not this build can use them.
pub fn gpu_names() -> Vec<String> {
    os::gpu_names()
}
