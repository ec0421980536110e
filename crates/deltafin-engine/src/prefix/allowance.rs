//! The bytes that may be written in a day, which all processes that use a folder count together.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const DAY_S: u64 = 86_400;

pub(super) struct Allowance {
    path: PathBuf,
    bytes: u64,
    /// What it last counted, in case the file cannot be written.
    known: Written,
    has_warned: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Written {
    version: u32,
    /// Days since 1970 began, in UTC.
    day: u64,
    bytes: u64,
}

impl Allowance {
    pub(super) fn new(path: PathBuf, bytes: u64) -> Self {
        Self { path, bytes, known: Written::default(), has_warned: false }
    }

    /// Whether `bytes` more may be written today. A write that `saves_little` may use only the first
    /// half, so that short requests cannot crowd out long ones.
    pub(super) fn allows(&mut self, bytes: u64, saves_little: bool) -> bool {
        let total = self.written(today()).saturating_add(bytes);
        if total > self.bytes && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "snapshots have used up today's {} of writes, so new ones are kept only in memory; \
                 allow the prefix cache more writes",
                deltafin_sys::size::decimal(self.bytes)
            );
        }
        total <= if saves_little { self.bytes / 2 } else { self.bytes }
    }

    pub(super) fn spend(&mut self, bytes: u64) {
        self.spend_on(today(), bytes);
    }

    fn spend_on(&mut self, day: u64, bytes: u64) {
        self.known =
            Written { version: VERSION, day, bytes: self.written(day).saturating_add(bytes) };
        // The snapshot's own write says so if the folder cannot be used.
        _ = deltafin_sys::file::replace_with(&self.path, |file| {
            Ok(serde_json::to_writer(file, &self.known)?)
        });
    }

    fn written(&self, day: u64) -> u64 {
        let stored =
            std::fs::read(&self.path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let counts = stored.into_iter().chain([self.known]);
        let todays = counts.filter(|count: &Written| (count.version, count.day) == (VERSION, day));
        todays.map(|count| count.bytes).max().unwrap_or(0)
    }
}

fn today() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / DAY_S
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_what_is_written_and_counts_for_other_processes_until_the_day_ends() {
        let dir = tempfile::tempdir().unwrap();
        let open = || Allowance::new(dir.path().join("written.json"), 1000);
        (0..2).for_each(|_| open().spend_on(20_000, 300));
        let written = std::fs::read_to_string(dir.path().join("written.json")).unwrap();
        assert_eq!(written, include_str!("../../tests/samples/written-v1.json"));
        assert_eq!([20_000, 20_001].map(|day| open().written(day)), [600, 0]);

        open().spend(400);
        let asked = [(100, true), (101, true), (600, false), (601, false)];
        assert_eq!(
            asked.map(|(bytes, little)| open().allows(bytes, little)),
            [true, false, true, false]
        );
    }
}
