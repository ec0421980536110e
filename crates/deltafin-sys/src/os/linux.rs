//! Linux.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::fs::{FallocateFlags, OFlags, major, makedev, minor};
use rustix::mm::{Advice, madvise};

use crate::machine::MacSettings;

pub(crate) const MEMORY_MARGIN_ONE_IN: u64 = 16;
const SHORTEST_SLICE_NS: u64 = 100_000;

#[cfg(target_arch = "x86_64")]
pub(crate) fn enable_amx() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes two numbers, and only lets the process use more registers.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

pub(crate) fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    Ok(rustix::fs::fcntl_setfl(file, if direct { OFlags::DIRECT } else { OFlags::empty() })?)
}

pub(crate) fn punch_hole(file: &File, Range { start, end }: Range<u64>) -> io::Result<()> {
    let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::io::retry_on_intr(|| rustix::fs::fallocate(file, mode, start, end - start))?)
}

pub(crate) fn allocate(file: &File, Range { start, end }: Range<u64>) -> io::Result<()> {
    let mode = FallocateFlags::empty();
    Ok(rustix::io::retry_on_intr(|| rustix::fs::fallocate(file, mode, start, end - start))?)
}

pub(crate) fn container(_path: &Path) -> Option<u64> {
    None
}

pub(crate) fn free_space(dir: &Path) -> io::Result<Option<u64>> {
    let stats = rustix::fs::statvfs(dir)?;
    Ok((stats.f_blocks > 0).then_some(stats.f_bavail.saturating_mul(stats.f_frsize)))
}

pub(crate) fn whole_disk(device: u64) -> Option<u64> {
    let node = format!("/sys/dev/block/{}:{}", major(device), minor(device));
    if !Path::new(&node).join("partition").exists() {
        return None;
    }
    let whole = fs::read_to_string(format!("{node}/../dev")).ok()?;
    let (major, minor) = whole.trim().split_once(':')?;
    Some(makedev(major.parse().ok()?, minor.parse().ok()?))
}

pub(crate) fn exclude_from_backups(_folder: &Path) -> io::Result<()> {
    Ok(())
}

/// A `systemd-inhibit`, which holds logind's lock for as long as its `cat` runs. That reads a pipe
/// from this process, so it ends when this process does.
pub(crate) struct AwakeHold(Child);

impl Drop for AwakeHold {
    fn drop(&mut self) {
        // It may still be waiting for logind, and would not notice that the pipe has closed.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The lock is on `sleep`, since one on `idle` keeps some desktops from locking the screen. A child
/// process takes it, so that nothing here needs a D-Bus library or waits for the bus.
pub(crate) fn keep_awake(reason: &str) -> Option<AwakeHold> {
    let mut inhibit = Command::new("systemd-inhibit");
    inhibit.args(["--what=sleep", "--who=Deltafin", &format!("--why={reason}"), "cat"]);
    inhibit.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    inhibit.spawn().ok().map(AwakeHold)
}

/// # Safety
/// See [`crate::memory::prefer_huge_pages`].
pub(crate) unsafe fn prefer_huge_pages(start: *mut u8, len: usize) {
    // SAFETY: the range is the caller's, and this advice changes no byte.
    let _ = unsafe { madvise(start.cast(), len, Advice::LinuxHugepage) };
}

/// # Safety
/// See [`crate::memory::release`].
pub(crate) unsafe fn release_pages(start: *mut u8, len: usize) -> io::Result<()> {
    // SAFETY: the caller has these pages alone.
    Ok(unsafe { madvise(start.cast(), len, Advice::LinuxDontNeed) }?)
}

/// musl gives freed pages back by itself.
pub(crate) fn release_freed() {
    // SAFETY: the call takes no pointer, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}

/// Since Linux 6.12, a thread that asks for short time slices is run sooner.
pub(crate) fn wake_promptly() {
    if let Some(mut attributes) = scheduling()
        && attributes.sched_policy == libc::SCHED_OTHER as u32
    {
        attributes.sched_runtime = SHORTEST_SLICE_NS;
        // SAFETY: the call reads `attributes.size` bytes, which the kernel set to at most ours.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    }
}

/// How the calling thread is scheduled.
fn scheduling() -> Option<libc::sched_attr> {
    // SAFETY: the struct is all integers, and the call writes no more than the size it is given.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        let status = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0);
        (status == 0).then_some(attributes)
    }
}

pub(crate) fn cpu_name() -> Option<String> {
    field(Path::new("/proc/cpuinfo"), "model name")
}

pub(crate) fn gpu_names() -> Vec<String> {
    let gpus = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
    gpus.filter_map(|gpu| field(&gpu.path().join("information"), "Model")).collect()
}

pub(crate) fn mac_settings() -> Option<MacSettings> {
    None
}

/// The value in the first line of the form `key: value`.
fn field(path: &Path, key: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
}

#[cfg(test)]
#[test]
fn a_prompt_thread_keeps_the_niceness_that_it_was_given() {
    let thread = std::thread::spawn(|| {
        // SAFETY: this takes no pointer, and on Linux it concerns the calling thread alone.
        assert_eq!(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 19) }, 0);
        let before = scheduling().unwrap();
        wake_promptly();
        let after = scheduling().unwrap();
        assert_eq!((after.sched_nice, after.sched_policy), (19, before.sched_policy));
        // Kernels without slices of a thread's choosing report none.
        if before.sched_runtime > 0 && before.sched_policy == libc::SCHED_OTHER as u32 {
            assert_eq!(after.sched_runtime, SHORTEST_SLICE_NS);
        }
    });
    thread.join().unwrap();
}
