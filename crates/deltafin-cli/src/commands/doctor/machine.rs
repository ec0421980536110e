//! The processor, GPU and memory, and the settings of macOS.

use std::env::consts;
use std::thread;

use anyhow::Result;
use deltafin_kernels::Isa;
use deltafin_sys::{machine, size};

use super::wired;

pub(super) fn report() -> Result<()> {
    outln!(
        "program: deltafin {} for {} on {}",
        env!("CARGO_PKG_VERSION"),
        consts::OS,
        consts::ARCH
    )?;
    let name = machine::cpu_name().unwrap_or("unknown".into());
    let count = thread::available_parallelism().map_or(1, usize::from);
    outln!("CPU:     {name}, {count} processors, {} kernels", Isa::best().name())?;
    match &machine::gpu_names()[..] {
        [] => outln!("GPU:     none found")?,
        found => outln!("GPU:     {}", found.join(", "))?,
    }
    match deltafin_sys::memory::available() {
        u64::MAX => outln!("RAM:     unknown")?,
        bytes => outln!("RAM:     {} available", size::decimal(bytes))?,
    }
    if let Some(mac) = machine::mac_settings() {
        outln!("macOS:   {}", mac.version)?;
        // Metal is used only on Apple Silicon.
        if cfg!(target_arch = "aarch64") {
            for note in wired::settings(&mac) {
                outln!("         {note}")?;
            }
        }
    }
    Ok(())
}
