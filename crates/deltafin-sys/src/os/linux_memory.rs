//! The memory that Linux has available, control groups included.

use std::fs::read_to_string;
use std::path::Path;

/// A version of control groups: its limits, its usage, and the keys of its page cache.
struct Files(&'static [&'static str], &'static str, [&'static str; 2]);

const V1: Files = Files(
    &["memory.limit_in_bytes"],
    "memory.usage_in_bytes",
    ["total_inactive_file", "total_active_file"],
);
const V2: Files =
    Files(&["memory.max", "memory.high"], "memory.current", ["inactive_file", "active_file"]);

pub(crate) fn available_memory() -> Option<u64> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<u64> {
    let read = |path: &str| read_to_string(root.join(path)).unwrap_or_default();
    let machine = field(&read("proc/meminfo"), "MemAvailable:");
    let mut rooms = Vec::from_iter(machine.map(|kib| kib.saturating_mul(1024)));
    for line in read("proc/self/cgroup").lines() {
        let mut parts = line.splitn(3, ':').skip(1);
        let (mount, files) = match parts.next() {
            Some("") => ("sys/fs/cgroup", V2),
            Some(names) if names.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", V1)
            }
            _ => continue,
        };
        // Every ancestor's limit applies. In a container only the mount's own folder may exist.
        let group = Path::new(parts.next().unwrap_or_default().trim_start_matches('/'));
        let folders = group.ancestors().map(|group| root.join(mount).join(group));
        rooms.extend(folders.filter_map(|folder| room(&folder, &files)));
    }
    rooms.into_iter().min()
}

fn room(group: &Path, Files(limits, usage, page_cache): &Files) -> Option<u64> {
    let number = |name: &str| read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
    // Version 1 spells "no limit" as a number near 2^63.
    let limit = limits.iter().filter_map(|name| number(name)).min().filter(|&n| n < 1 << 60)?;
    let stat = read_to_string(group.join("memory.stat")).unwrap_or_default();
    let droppable = page_cache.iter().filter_map(|key| field(&stat, key));
    let used = droppable.fold(number(usage).unwrap_or(0), u64::saturating_sub);
    Some(limit.saturating_sub(used))
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   100 kB\n");

    #[test]
    fn without_limits_the_machine_decides() {
        assert_eq!(available_with(&[]), None);
        let unlimited = [
            MEMINFO,
            ("proc/self/cgroup", "4:memory:/\n0::/\n"),
            ("sys/fs/cgroup/memory.max", "max\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ];
        assert_eq!(available_with(&unlimited), Some(102_400));
    }

    #[test]
    fn the_tightest_ancestor_decides_and_its_page_cache_is_available() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "0::/a/b\n"),
            ("sys/fs/cgroup/a/b/memory.max", "9000\n"),
            ("sys/fs/cgroup/a/memory.max", "8000\n"),
            ("sys/fs/cgroup/a/memory.high", "5000\n"),
            ("sys/fs/cgroup/a/memory.current", "3000\n"),
            ("sys/fs/cgroup/a/memory.stat", "anon 2300\ninactive_file 500\nactive_file 200\n"),
        ];
        assert_eq!(available_with(&files), Some(2700));
    }

    #[test]
    fn a_version_1_container_sees_its_limit_at_the_mount() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/x\n4:blkio,memory:/docker/123\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 9\ntotal_inactive_file 500\n"),
        ];
        assert_eq!(available_with(&files), Some(3000));
    }
}
