//! `cargo xtask fetch` and `pack`, with scripts in the place of cargo and of the program.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

#[test]
fn the_program_gets_the_arguments_and_the_folder_and_cargo_none_of_our_own_variables() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path().canonicalize().unwrap();
    let cargo = r#"test -z "$CARGO_PKG_NAME$CARGO_MANIFEST_DIR" &&
        printf '{"target": {"name": "%s"}, "executable": "%s"}\n' deltafin "$PROGRAM" deltafin-server false"#;
    for (name, script) in [("cargo", cargo), ("program", r#"pwd -P; printf '%s|' "$@"; exit 3"#)] {
        fs::write(dir.join(name), format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(dir.join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    for (task, command) in [("fetch", "setup"), ("pack", "pack")] {
        let mut xtask = Command::new(env!("CARGO_BIN_EXE_xtask"));
        xtask.args([task, "--help", "a b"]).current_dir(&dir).env("CARGO_PKG_NAME", "xtask");
        xtask.env("CARGO", dir.join("cargo")).env("PROGRAM", dir.join("program"));
        let output = xtask.output().unwrap();
        let expected = format!("{}\n{command}|--help|a b|", dir.display());
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{output:?}");
        assert_eq!(output.status.code(), Some(3));
    }
}
