//! Settings of this process and its threads.

use std::io;

use crate::os;

/// Raises the limit on open files to `wanted`, as far as the system allows, and returns the limit.
pub fn raise_open_file_limit(wanted: u64) -> u64 {
    os::raise_open_file_limit(wanted)
}

/// Asks that the calling thread run as soon as it wakes, for a thread that only starts reads.
///
/// Otherwise a drive idles until a compute thread's time slice is over. It takes no privilege and
/// gives no larger share of the processor. A refusal only costs speed.
pub fn wake_promptly() {
    os::wake_promptly();
}

/// Keeps a Mac from sleeping until this process ends, however it ends. Other systems are left alone.
pub fn keep_awake(reason: &str) -> io::Result<()> {
    os::keep_awake(reason)
}
