//! What the names and numbers that macOS reports mean. It makes no call, so it is tested anywhere.

use std::ffi::CStr;

/// The level of memory pressure that Activity Monitor shows in red. Green is 1, and yellow is 2.
const CRITICAL_PRESSURE: u64 = 4;

/// Free pages and those that can be had without compressing or swapping any: speculative,
/// purgeable and file-backed ones. Under critical pressure, only the free ones count.
///
/// A small Mac is under a warning for much of its day, and macOS keeps hardly any page free.
pub(super) fn available_memory(sysctl: impl Fn(&CStr) -> Option<u64>) -> Option<u64> {
    let mut pages = sysctl(c"vm.page_free_count")?;
    if sysctl(c"kern.memorystatus_vm_pressure_level").is_none_or(|l| l < CRITICAL_PRESSURE) {
        // Speculative pages are among the external ones.
        let droppable = [c"vm.page_pageable_external_count", c"vm.page_purgeable_count"];
        pages += droppable.into_iter().filter_map(&sysctl).sum::<u64>();
    }
    // The kernel's pages, which are larger than a translated process's own.
    pages.checked_mul(sysctl(c"vm.pagesize").or_else(|| sysctl(c"hw.pagesize"))?)
}

/// The APFS container of a file system of this `kind` that is mounted from `volume`. That of
/// `/dev/disk3s5` is `/dev/disk3`. Partitions have the same names, and share no space.
pub(super) fn container<'a>(kind: &str, volume: &'a str) -> Option<&'a str> {
    const DISK: &str = "/dev/disk";
    let digits = volume.strip_prefix(DISK)?.bytes().take_while(u8::is_ascii_digit).count();
    (kind == "apfs" && digits > 0).then(|| &volume[..DISK.len() + digits])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_that_can_be_dropped_count_until_the_pressure_is_critical() {
        let mib = |level: u64| {
            let bytes = available_memory(|name| match name.to_str().unwrap() {
                "vm.page_free_count" => Some(4096),
                "vm.page_pageable_external_count" => Some(90_112),
                "vm.page_purgeable_count" => Some(2048),
                "kern.memorystatus_vm_pressure_level" => Some(level),
                "vm.pagesize" => Some(16_384),
                _ => None,
            });
            bytes.unwrap() >> 20
        };
        assert_eq!([1, 2, 4].map(mib), [1504, 1504, 64]);
    }

    #[test]
    fn only_volumes_of_one_apfs_container_share_their_space() {
        for volume in ["/dev/disk3s5", "/dev/disk3s1s1"] {
            assert_eq!(container("apfs", volume), Some("/dev/disk3"));
        }
        assert_eq!(container("apfs", "/dev/disk31s1"), Some("/dev/disk31"));
        assert_eq!(container("exfat", "/dev/disk4s1"), None);
        assert_eq!(container("smbfs", "//guest@nas/models"), None);
    }
}
