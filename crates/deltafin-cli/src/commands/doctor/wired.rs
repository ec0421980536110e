//! macOS's limit on the memory that its GPU keeps resident.

use deltafin_sys::size;

/// Less than this is not worth changing a system setting for.
const WORTHWHILE: u64 = 1 << 30;

/// How to add the free RAM that lies `beyond` the limit to the `budget`.
pub(super) fn note(budget: u64, beyond: u64) -> Option<String> {
    // Wired memory cannot be paged out, so the system keeps a share to grow into.
    let beyond = beyond.saturating_sub((budget + beyond) / 16);
    (beyond >= WORTHWHILE).then(|| {
        format!(
            "limit:   macOS lets the GPU keep {} resident, so {} of free RAM goes unused; \
             `sudo sysctl iogpu.wired_limit_mb={}` raises the limit until the next restart",
            size::decimal(budget),
            size::decimal(beyond),
            (budget + beyond) >> 20
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_note_names_a_new_limit_only_when_the_old_one_binds() {
        assert!(note(96 << 30, 16 << 30).unwrap().contains("iogpu.wired_limit_mb=107520`"));
        assert_eq!([0, 4 << 30].map(|beyond| note(96 << 30, beyond)), [None, None]);
    }
}
