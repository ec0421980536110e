//! What all commands share: flags, errors, pipes, and finding the model.

use std::io;

use deltafin_tests::{Outcome, assert_contains, fixture};

use crate::sandbox;

#[test]
fn the_version_and_help_go_to_stdout() {
    let version = sandbox().run(&["-V"]).success().stdout;
    assert_eq!(version, format!("deltafin {}\n", env!("CARGO_PKG_VERSION")));
    assert_contains(&sandbox().run(&["--help"]).success().stdout, "tokenize");
}

#[test]
fn a_mistyped_flag_or_command_is_one_line_with_the_fix() {
    let message = sandbox().run(&["tokenize", "--jsonll"]).error();
    assert_contains(&message, "'--jsonl'");
    assert_contains(&message, "see `deltafin tokenize --help`");
    assert_contains(&sandbox().run(&["tokenise"]).error(), "'tokenize'");
    assert_contains(&sandbox().run(&["--model", "m", "run"]).error(), "the command comes first");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    for args in [&["--help"][..], &["tokenize", "--model", &fixture("tiny-k3-tokenizer"), "a"]] {
        let (_, closed) = io::pipe().unwrap();
        assert_eq!(Outcome::of(sandbox().command(args).stdout(closed), "").success().stderr, "");
    }
}

#[test]
fn the_model_is_the_flag_then_the_root_then_the_variable_then_the_install() {
    let sandbox = sandbox();
    let (k3, granite) = (fixture("tiny-k3-tokenizer"), fixture("tiny-granite-moe"));
    let ids = |flags: &[&str], root: &str| {
        let mut command = sandbox.command(&[&["tokenize", "river"], flags].concat());
        Outcome::of(command.env("DELTAFIN_ROOT", root), "")
    };
    let by_k3 = ids(&["--model", &k3], "").json();
    assert_ne!(ids(&[], &granite).json(), by_k3);
    assert_eq!(ids(&["--model-root", &k3], &granite).json(), by_k3);
    assert_eq!(ids(&["--model", "kimi-k3"], &k3).json(), by_k3);
    assert_eq!(ids(&["--model", &k3, "--model-root", &granite], &granite).json(), by_k3);

    assert_contains(&ids(&[], "").error(), "no model is installed");
    assert_contains(&ids(&["--model", "kimi-k3"], "").error(), "run `deltafin setup`");
    let data =
        if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/share" };
    sandbox.copy_fixture("tiny-k3-tokenizer", format!("{data}/deltafin/kimi-k3"));
    assert_eq!(ids(&[], "").json(), by_k3);
}
