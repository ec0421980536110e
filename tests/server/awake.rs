//! Keeping the machine awake, with a script in the place of `systemd-inhibit`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use deltafin_tests::client::{Served, eventually};
use deltafin_tests::{Sandbox, fixture};

use crate::{chat, occupy, sandbox};

/// Notes its process and its arguments, and then runs the last of them, as the real one does.
const GRANTS: &str = r#"echo $$ "$@" >> holds; shift $(($# - 1)); exec "$1""#;
const REFUSES: &str = "echo Failed to connect to bus >&2; exit 1";
const HANGS: &str = "echo $$ >> holds; exec sleep 600";

fn serve_with(sandbox: &Sandbox, script: &str) -> Command {
    let mock = sandbox.path("systemd-inhibit");
    fs::write(&mock, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(mock, fs::Permissions::from_mode(0o700)).unwrap();
    let mut command = serve_alone(sandbox);
    command.env("PATH", format!("{}:/usr/bin:/bin", sandbox.path("").display()));
    command
}

/// With no other program to be found.
fn serve_alone(sandbox: &Sandbox) -> Command {
    let mut command =
        sandbox.command(&["serve", "--port=0", "--threads=1", "--model", &fixture("tiny-k3")]);
    command.env("PATH", sandbox.path("nothing"));
    command
}

/// The state of each process that has asked for a hold, or `None` once it is gone.
fn holds(sandbox: &Sandbox) -> Vec<Option<char>> {
    let state = |line: &str| {
        let stat = fs::read_to_string(format!("/proc/{}/stat", line.split(' ').next()?)).ok()?;
        stat.rsplit_once(") ")?.1.chars().next()
    };
    fs::read_to_string(sandbox.path("holds")).unwrap_or_default().lines().map(state).collect()
}

#[test]
fn requests_share_one_hold_which_ends_with_the_last_of_them_or_with_the_program() {
    let sandbox = sandbox();
    let served = Served::start(&mut serve_with(&sandbox, GRANTS));
    served.client.wait_until_idle();
    assert_eq!(holds(&sandbox), []);

    let stream = occupy(&served.client);
    eventually(|| holds(&sandbox).len() == 1);
    served.client.complete(&chat("Hi"));
    assert!(matches!(holds(&sandbox)[..], [Some(state)] if state != 'Z'));
    drop(stream);
    eventually(|| holds(&sandbox) == [None]);
    assert!(fs::read_to_string(sandbox.path("holds")).unwrap().contains(" --what=sleep "));

    let _stream = occupy(&served.client);
    eventually(|| matches!(holds(&sandbox)[..], [None, Some(_)]));
    // This kills it.
    drop(served);
    eventually(|| matches!(holds(&sandbox)[1], None | Some('Z')));
}

#[test]
fn a_logind_that_refuses_hangs_or_is_absent_delays_no_request_and_is_not_mentioned() {
    for script in [Some(REFUSES), Some(HANGS), None] {
        let sandbox = sandbox();
        let served = Served::start(&mut match script {
            Some(script) => serve_with(&sandbox, script),
            None => serve_alone(&sandbox),
        });
        let stream = occupy(&served.client);
        eventually(|| script != Some(HANGS) || holds(&sandbox).len() == 1);
        drop(stream);
        eventually(|| holds(&sandbox).iter().all(Option::is_none));
        served.client.complete(&chat("Hi"));
        let log = served.terminate();
        assert!(!["bus", "awake", "inhibit"].iter().any(|word| log.contains(word)), "{log}");
    }
}
