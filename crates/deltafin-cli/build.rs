//! Records how this binary is built, so that `deltafin upgrade` can build its successor alike.

use std::env;
use std::path::PathBuf;

fn main() {
    // OUT_DIR is TARGET_DIR/[TRIPLE/]PROFILE/build/PACKAGE/out.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let profile_dir = out.ancestors().nth(3).expect("a folder within a target folder");
    println!("cargo::rustc-env=BUILD_PROFILE_DIR={}", profile_dir.display());
    for (ours, cargos) in [("BUILD_FEATURES", "CARGO_CFG_FEATURE"), ("BUILD_TARGET", "TARGET")] {
        println!("cargo::rustc-env={ours}={}", env::var(cargos).unwrap_or_default());
    }
    println!("cargo::rerun-if-changed=build.rs");
}
