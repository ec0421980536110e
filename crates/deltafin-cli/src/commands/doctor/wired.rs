//! The settings of macOS that decide how much memory its GPU keeps resident, or *wired*.

use deltafin_sys::machine::MacSettings;
use deltafin_sys::size;

/// Less than this is not worth changing a system setting for.
const WORTHWHILE: u64 = 1 << 30;
/// Wired memory cannot be paged out, so the system keeps this share to grow into.
const SPARE_ONE_IN: u64 = 16;
/// The first version with residency sets, which the Metal back end needs.
const OLDEST_FOR_METAL: u32 = 15;
/// The first version on which the GPU is reported to stall with much less resident than its limit.
const FIRST_TO_STALL: u32 = 27;

/// What the version and the settings of this Mac mean for Deltafin, a line each.
pub(super) fn settings(mac: &MacSettings) -> Vec<String> {
    let major = mac.version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    if major.is_some_and(|major| major < OLDEST_FOR_METAL) {
        return vec![format!(
            "the GPU needs macOS {OLDEST_FOR_METAL}, so the CPU computes; update macOS to use it"
        )];
    }
    let mut notes = Vec::from_iter(mac.wired_limit_mb.map(|limit| wired_limit(limit, mac.ram)));
    match mac.disable_wired_collector {
        Some(true) => notes.push(
            "iogpu.disable_wired_collector is 1, so macOS does not take wired memory back".into(),
        ),
        Some(false) if major.is_some_and(|major| major >= FIRST_TO_STALL) => notes.push(format!(
            "iogpu.disable_wired_collector is 0; on macOS {FIRST_TO_STALL} the GPU is then reported \
             to get 8 to 15 times slower once over 40% of RAM is resident, as it is with Kimi K3; \
             `sudo sysctl iogpu.disable_wired_collector=1` is the reported remedy, until the next \
             restart"
        )),
        _ => {}
    }
    notes
}

fn wired_limit(limit_mb: u64, ram: u64) -> String {
    let most_mb = (ram - ram / SPARE_ONE_IN) >> 20;
    if limit_mb == 0 {
        "iogpu.wired_limit_mb is 0, so macOS chooses how much the GPU may keep resident".into()
    } else if limit_mb <= most_mb {
        let limit = size::decimal(limit_mb << 20);
        format!("iogpu.wired_limit_mb is {limit_mb}, so the GPU may keep {limit} resident")
    } else {
        format!(
            "iogpu.wired_limit_mb is {limit_mb}, which may leave macOS too little of its {}; \
             `sudo sysctl iogpu.wired_limit_mb={most_mb}` is safer",
            size::decimal(ram)
        )
    }
}

/// How to add the free RAM that lies `beyond` the limit to the `budget`.
pub(super) fn note(budget: u64, beyond: u64) -> Option<String> {
    let beyond = beyond.saturating_sub((budget + beyond) / SPARE_ONE_IN);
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

    fn notes(version: &str, limit: Option<u64>, disabled: Option<bool>) -> String {
        let mac = MacSettings {
            version: version.into(),
            ram: 128 << 30,
            wired_limit_mb: limit,
            disable_wired_collector: disabled,
        };
        settings(&mac).join("\n")
    }

    #[test]
    fn the_collector_is_to_be_turned_off_only_where_it_is_on_and_known_to_stall() {
        let advises = |version, disabled| {
            notes(version, Some(0), disabled).contains("sysctl iogpu.disable_wired_collector=1")
        };
        assert!(advises("27.0", Some(false)) && advises("28", Some(false)));
        assert!(!advises("26.4.1", Some(false)) && !advises("", Some(false)));
        assert!(!advises("27.0", Some(true)) && !advises("27.0", None));
    }

    #[test]
    fn the_limit_is_explained_and_one_that_starves_the_system_is_questioned() {
        let limit = |limit_mb| notes("26.1", Some(limit_mb), Some(false));
        assert!(limit(0).contains("macOS chooses"));
        assert!(limit(122_880).ends_with("GB resident"));
        for too_high in [122_881, u64::MAX] {
            assert!(limit(too_high).contains("iogpu.wired_limit_mb=122880`"));
        }
        assert_eq!(notes("26.1", None, None), "");
    }

    #[test]
    fn a_macos_that_is_too_old_for_the_gpu_gets_no_advice_on_it() {
        let old = notes("14.7.2", Some(0), Some(false));
        assert!(old.contains("update macOS") && !old.contains("iogpu"));
        assert!(!notes("15.0", Some(0), Some(false)).contains("update"));
    }

    #[test]
    fn the_note_names_a_new_limit_only_when_the_old_one_binds() {
        assert!(note(96 << 30, 16 << 30).unwrap().contains("iogpu.wired_limit_mb=107520`"));
        assert_eq!([0, 4 << 30].map(|beyond| note(96 << 30, beyond)), [None, None]);
    }
}
