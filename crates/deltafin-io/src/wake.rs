//! Lets a reader thread run as soon as its read is done, even though the kernels use every core.

/// Asks Linux for the shortest time slice, which since 6.12 lets this thread interrupt one with a
/// longer slice when it wakes. Otherwise the drive idles until a compute thread's slice is over.
/// It takes no privilege and gives no larger share of the processor. A refusal only costs speed.
#[cfg(target_os = "linux")]
pub(crate) fn promptly() {
    if let Some(mut attributes) = linux::attributes()
        && attributes.sched_policy == libc::SCHED_OTHER as u32
    {
        attributes.sched_runtime = linux::SHORTEST_SLICE_NS;
        // SAFETY: the call reads `attributes.size` bytes, which the kernel set to at most ours.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn promptly() {}

#[cfg(target_os = "linux")]
mod linux {
    pub(super) const SHORTEST_SLICE_NS: u64 = 100_000;

    /// How the calling thread is scheduled.
    pub(super) fn attributes() -> Option<libc::sched_attr> {
        // SAFETY: the struct is all integers, and the call writes no more than the size it is given.
        unsafe {
            let mut attributes: libc::sched_attr = std::mem::zeroed();
            let size = size_of::<libc::sched_attr>();
            let status = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0);
            (status == 0).then_some(attributes)
        }
    }

    #[test]
    fn a_prompt_thread_keeps_the_niceness_that_it_was_given() {
        let thread = std::thread::spawn(|| {
            // SAFETY: this takes no pointer, and on Linux it concerns the calling thread alone.
            assert_eq!(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 19) }, 0);
            let before = attributes().unwrap();
            super::promptly();
            let after = attributes().unwrap();
            assert_eq!((after.sched_nice, after.sched_policy), (19, before.sched_policy));
            // Kernels without slices of a thread's choosing report none.
            if before.sched_runtime > 0 && before.sched_policy == libc::SCHED_OTHER as u32 {
                assert_eq!(after.sched_runtime, SHORTEST_SLICE_NS);
            }
        });
        thread.join().unwrap();
    }
}
