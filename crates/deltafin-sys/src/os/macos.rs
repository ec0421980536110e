//! macOS.

use std::ffi::CStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;
use std::{io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// macOS starts compressing well before memory runs out.
pub(crate) const MEMORY_MARGIN_ONE_IN: u64 = 6;

#[cfg(target_arch = "x86_64")]
pub(crate) fn enable_amx() -> bool {
    false
}

pub(crate) fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    Ok(rustix::fs::fcntl_nocache(file, direct)?)
}

pub(crate) fn punch_hole(file: &File, Range { start, end }: Range<u64>) -> io::Result<()> {
    let (fp_offset, fp_length) = (start as libc::off_t, (end - start) as libc::off_t);
    let hole = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset, fp_length };
    // SAFETY: the descriptor is open, and this command reads one `fpunchhole_t` during the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &raw const hole) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// `statvfs` counts blocks in 32 bits here, which is too few beyond 16 TiB.
pub(crate) fn free_space(dir: &Path) -> io::Result<Option<u64>> {
    let stats = rustix::fs::statfs(dir)?;
    Ok((stats.f_blocks > 0).then_some(stats.f_bavail.saturating_mul(stats.f_bsize.into())))
}

pub(crate) fn whole_disk(_device: u64) -> Option<u64> {
    None
}

pub(crate) fn exclude_from_backups(folder: &Path) -> io::Result<()> {
    fs::write(folder.join(".metadata_never_index"), "")?;
    // An absolute path cannot be mistaken for a flag.
    let folder = std::path::absolute(folder)?;
    let output = Command::new("/usr/bin/tmutil").arg("addexclusion").arg(folder).output()?;
    if output.status.success() { Ok(()) } else { Err(io::Error::other("tmutil refuses")) }
}

pub(crate) fn keep_awake(reason: &str) -> io::Result<()> {
    let awake = keepawake::Builder::default().idle(true).reason(reason).create();
    // The system drops the assertion when this process ends.
    std::mem::forget(awake.map_err(|error| io::Error::other(error.to_string()))?);
    Ok(())
}

/// # Safety
/// See [`crate::memory::prefer_huge_pages`].
pub(crate) unsafe fn prefer_huge_pages(_start: *mut u8, _len: usize) {}

/// macOS frees nothing on advice, so fresh pages replace these.
///
/// # Safety
/// See [`crate::memory::release`].
pub(crate) unsafe fn release_pages(start: *mut u8, len: usize) -> io::Result<()> {
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
    // SAFETY: the caller has these pages alone.
    unsafe { mmap_anonymous(start.cast(), len, access, flags) }?;
    Ok(())
}

pub(crate) fn release_freed() {
    unsafe extern "C" {
        fn malloc_zone_pressure_relief(zone: *mut libc::c_void, goal: usize) -> usize;
    }
    // SAFETY: a null zone means all zones, and a goal of zero all that is free.
    unsafe { malloc_zone_pressure_relief(ptr::null_mut(), 0) };
}

pub(crate) fn wake_promptly() {}

pub(crate) fn cpu_name() -> Option<String> {
    let mut sysctl = Command::new("/usr/sbin/sysctl");
    let output = sysctl.args(["-n", "machdep.cpu.brand_string"]).output().ok()?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

/// Apple's GPU is part of the processor, and has its name.
pub(crate) fn gpu_names() -> Vec<String> {
    if cfg!(target_arch = "aarch64") { Vec::from_iter(cpu_name()) } else { Vec::new() }
}

/// Free pages and those that can be had without compressing or swapping any: speculative,
/// purgeable and file-backed ones. Under a warning of pressure, only the free ones count.
pub(crate) fn available_memory() -> Option<u64> {
    const NORMAL_PRESSURE: u64 = 1;
    let mut pages = sysctl(c"vm.page_free_count")?;
    if sysctl(c"kern.memorystatus_vm_pressure_level").is_none_or(|l| l <= NORMAL_PRESSURE) {
        // Speculative pages are among the external ones.
        let droppable = [c"vm.page_pageable_external_count", c"vm.page_purgeable_count"];
        pages += droppable.into_iter().filter_map(sysctl).sum::<u64>();
    }
    // The kernel's pages, which are larger than a translated process's own.
    pages.checked_mul(sysctl(c"vm.pagesize").or_else(|| sysctl(c"hw.pagesize"))?)
}

/// Reads an integer of four or eight bytes.
fn sysctl(name: &CStr) -> Option<u64> {
    let mut value = [0u8; 8];
    let mut len = value.len();
    // SAFETY: `name` ends in a zero, `value` has room for `len` bytes, and nothing is set.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, ptr::null_mut(), 0)
    };
    (status == 0).then(|| u64::from_le_bytes(value))
}
