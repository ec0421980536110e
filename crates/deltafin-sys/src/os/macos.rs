//! macOS.

use std::ffi::{CStr, c_char, c_int};
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::{io, ptr};

pub(crate) use keepawake::KeepAwake as AwakeHold;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::macos_reports;
use crate::machine::MacSettings;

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

/// The length counts from the end of the space that the file has. rustix's `fallocate` asks for the
/// whole new length, which is too much for a file that is not empty.
pub(crate) fn allocate(file: &File, Range { start, end }: Range<u64>) -> io::Result<()> {
    let mut request = libc::fstore_t {
        fst_flags: libc::F_ALLOCATEALL,
        fst_posmode: libc::F_PEOFPOSMODE,
        fst_offset: 0,
        fst_length: (end - start) as libc::off_t,
        fst_bytesalloc: 0,
    };
    // SAFETY: the descriptor is open, and this command reads and writes one `fstore_t` during the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PREALLOCATE, &raw mut request) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// The device number of the APFS container that holds `path`, which no volume has.
pub(crate) fn container(path: &Path) -> Option<u64> {
    let stats = rustix::fs::statfs(path).ok()?;
    let (kind, volume) = (text(&stats.f_fstypename), text(&stats.f_mntfromname));
    Some(fs::metadata(macos_reports::container(&kind, &volume)?).ok()?.rdev())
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

/// The system drops the assertion when this process ends.
pub(crate) fn keep_awake(reason: &str) -> Option<AwakeHold> {
    keepawake::Builder::default().idle(true).reason(reason).create().ok()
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

/// A thread's reads get the lowest of the priorities that its policy, its class and its process have.
pub(crate) fn wake_promptly() {
    // From `sys/resource.h`, which the libc crate covers only in part.
    const IOPOL_TYPE_DISK: c_int = 0;
    const IOPOL_SCOPE_THREAD: c_int = 1;
    const IOPOL_IMPORTANT: c_int = 1;
    unsafe extern "C" {
        fn setiopolicy_np(kind: c_int, scope: c_int, policy: c_int) -> c_int;
    }
    // SAFETY: both calls take only numbers, and concern the calling thread alone.
    unsafe {
        libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_USER_INITIATED, 0);
        setiopolicy_np(IOPOL_TYPE_DISK, IOPOL_SCOPE_THREAD, IOPOL_IMPORTANT);
    }
}

pub(crate) fn cpu_name() -> Option<String> {
    sysctl_text(c"machdep.cpu.brand_string")
}

/// Apple's GPU is part of the processor, and has its name.
pub(crate) fn gpu_names() -> Vec<String> {
    if cfg!(target_arch = "aarch64") { Vec::from_iter(cpu_name()) } else { Vec::new() }
}

pub(crate) fn mac_settings() -> Option<MacSettings> {
    Some(MacSettings {
        version: sysctl_text(c"kern.osproductversion")?,
        ram: sysctl_number(c"hw.memsize")?,
        wired_limit_mb: sysctl_number(c"iogpu.wired_limit_mb"),
        disable_wired_collector: sysctl_number(c"iogpu.disable_wired_collector").map(|n| n != 0),
    })
}

pub(crate) fn available_memory() -> Option<u64> {
    macos_reports::available_memory(sysctl_number)
}

/// Reads an integer of four or eight bytes.
fn sysctl_number(name: &CStr) -> Option<u64> {
    sysctl(name).map(u64::from_le_bytes)
}

fn sysctl_text(name: &CStr) -> Option<String> {
    Some(text(&sysctl::<256>(name)?.map(|byte| byte as c_char)))
}

/// A value of up to `N` bytes, and zeros after it.
fn sysctl<const N: usize>(name: &CStr) -> Option<[u8; N]> {
    let (mut value, mut len) = ([0; N], N);
    // SAFETY: `name` ends in a zero, `value` has room for `len` bytes, and nothing is set.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, ptr::null_mut(), 0)
    };
    (status == 0).then_some(value)
}

/// The characters before the first zero.
fn text(characters: &[c_char]) -> String {
    let bytes: Vec<_> = characters.iter().map(|&c| c as u8).take_while(|&c| c != 0).collect();
    String::from_utf8_lossy(&bytes).trim().to_owned()
}

#[cfg(test)]
#[test]
fn this_mac_reports_its_version_and_its_container() {
    let settings = mac_settings().unwrap();
    assert!(settings.version.starts_with(|c: char| c.is_ascii_digit()) && settings.ram > 1 << 30);
    let system = container(Path::new("/"));
    assert!(system.is_some() && system == container(Path::new("/System/Volumes/Data")));
}
