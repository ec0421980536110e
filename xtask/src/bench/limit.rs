//! A memory limit that counts the page cache, so that it binds mapped and direct reads alike.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

const REMEDY: &str =
    "memory limits need Linux, and the right to create a memory cgroup (run as root)";

/// A control group, which is removed when this is dropped.
pub(super) struct Limit {
    dir: PathBuf,
    peak_file: &'static str,
}

impl Limit {
    pub(super) fn new(gib: u64) -> Result<Self> {
        let groups = fs::read_to_string("/proc/self/cgroup").context(REMEDY)?;
        let version_1 = groups.lines().find_map(|line| Some(line.split_once(":memory:")?.1));
        // In version 2, a group that holds processes cannot limit its children, so ours goes at the top.
        let (parent, limit_file, peak_file) = match version_1 {
            Some(own) => (
                format!("/sys/fs/cgroup/memory{own}"),
                "memory.limit_in_bytes",
                "memory.max_usage_in_bytes",
            ),
            None => ("/sys/fs/cgroup".to_owned(), "memory.max", "memory.peak"),
        };
        let dir = Path::new(&parent).join(format!("deltafin-bench-{}", std::process::id()));
        fs::create_dir(&dir).context(REMEDY)?;
        let limit = Self { dir, peak_file };
        fs::write(limit.dir.join(limit_file), (gib << 30).to_string()).context(REMEDY)?;
        Ok(limit)
    }

    /// `command`, run inside the group.
    pub(super) fn around(&self, command: &Command) -> Command {
        let mut outer = Command::new("sh");
        outer.args(["-c", r#"echo $$ > "$0" && exec "$@""#]).arg(self.dir.join("cgroup.procs"));
        outer.arg(command.get_program()).args(command.get_args());
        outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        outer
    }

    pub(super) fn peak_bytes(&self) -> Option<u64> {
        fs::read_to_string(self.dir.join(self.peak_file)).ok()?.trim().parse().ok()
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        // Only fails while a process is still inside, and then an error is already on its way.
        let _ = fs::remove_dir(&self.dir);
    }
}

/// Drops files from the page cache. Cached pages stay charged to whoever read them, so they would
/// be free memory for the next arm.
pub(super) fn evict(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| evict(&entry?.path()));
    }
    let file = File::open(path)?;
    file.sync_all()?;
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
    Ok(())
}
