//! The processor, graphics card and memory.

use std::{env::consts, fs, process::Command, thread};

use anyhow::Result;
use deltafin_kernels::Isa;

use crate::size;

pub(super) fn report() -> Result<()> {
    outln!(
        "program: deltafin {} for {} on {}",
        env!("CARGO_PKG_VERSION"),
        consts::OS,
        consts::ARCH
    )?;
    let name = processor().unwrap_or("unknown".into());
    let count = thread::available_parallelism().map_or(1, usize::from);
    outln!("CPU:     {name}, {count} processors, {} kernels", Isa::best().name())?;
    match &graphics()[..] {
        [] => outln!("GPU:     none found")?,
        found => outln!("GPU:     {}", found.join(", "))?,
    }
    match deltafin_storage::memory::available() {
        u64::MAX => outln!("RAM:     unknown"),
        bytes => outln!("RAM:     {} available", size::human(bytes)),
    }
}

fn processor() -> Option<String> {
    if cfg!(target_os = "macos") {
        let mut sysctl = Command::new("/usr/sbin/sysctl");
        let output = sysctl.args(["-n", "machdep.cpu.brand_string"]).output().ok()?;
        return Some(String::from_utf8(output.stdout).ok()?.trim().to_owned());
    }
    field(&fs::read_to_string("/proc/cpuinfo").ok()?, "model name")
}

fn graphics() -> Vec<String> {
    if cfg!(all(target_os = "macos", target_arch = "aarch64")) {
        return processor().into_iter().collect();
    }
    let cards = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
    let texts = cards.flat_map(|card| fs::read_to_string(card.path().join("information")));
    texts.filter_map(|text| field(&text, "Model")).collect()
}

fn field(text: &str, key: &str) -> Option<String> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
}
