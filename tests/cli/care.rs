//! `doctor` and `upgrade`.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use deltafin_tests::{Outcome, Sandbox, assert_contains, fixture};

use crate::{
    sandbox,
    setup::{finish, mock, online},
};

#[test]
fn the_doctor_fails_without_a_model_unless_asked_only_about_the_machine() {
    let (sandbox, mock) = (sandbox(), mock("test/tiny"));
    let machine = sandbox.run(&["doctor", "--runtime-only", "--model", "nowhere"]).success().stdout;
    ["CPU:", "GPU:", "RAM:"].iter().for_each(|part| assert_contains(&machine, part));
    for args in [&["doctor"][..], &["doctor", "--model", "starter"]] {
        assert_contains(&finish(&mut online(&sandbox, &mock, &[args])).error(), "deltafin setup");
    }
    assert_eq!(mock.requests(), 0);
    let cut = sandbox.copy_fixture("tiny-k3", "cut").join("model-00005-of-000013.safetensors");
    fs::write(cut, "").unwrap();
    assert_contains(&sandbox.run(&["doctor", "--model", "cut"]).error(), "model-00005");
}

#[test]
fn the_doctor_reports_drives_a_projection_and_the_next_command_without_the_network() {
    let (sandbox, mock) = (sandbox(), mock("test/tiny"));
    for model in ["tiny-k3", "tiny-granite-moe"] {
        let report = sandbox.run(&["doctor", "--model", &fixture(model)]).success().stdout;
        for part in [
            "a checkpoint",
            "/s measured in",
            "500 tokens in",
            "20,000 tokens",
            "a projection",
            "next:",
        ] {
            assert_contains(&report, part);
        }
    }
    let setup = ["setup", "--repo", "test/tiny", "--model", "my store", "--stream", "--drive", "b"];
    finish(&mut online(&sandbox, &mock, &[&setup])).success();
    let (requests, doctor) = (mock.requests(), ["doctor", "--model", "my store"]);
    let report = finish(&mut online(&sandbox, &mock, &[&doctor])).success().stdout;
    assert_contains(&report, "setup --full --model 'my store'");
    assert_eq!(mock.requests(), requests);

    assert_contains(
        &sandbox.run(&[&doctor[..], &["--known-answer"]].concat()).error(),
        "full Kimi K3",
    );
    fs::rename(sandbox.path("b"), sandbox.path("unplugged")).unwrap();
    assert_contains(&sandbox.run(&doctor).error(), "not usable");
}

/// A repository `origin`, its clone `checkout` with weights in it, and a cargo that only takes notes.
struct Repositories(Sandbox);

impl Repositories {
    fn new() -> Self {
        let this = Self(sandbox());
        fs::create_dir_all(this.0.path("origin/crates/deltafin-cli")).unwrap();
        this.git("origin", &["init", "--initial-branch", "main"]);
        this.commit("origin", "crates/deltafin-cli/Cargo.toml", "first");
        this.commit("origin", ".gitignore", "ignored.bin");
        this.git("", &["clone", "origin", "checkout"]);
        for name in ["checkout/ignored.bin", "checkout/untracked.bin"] {
            fs::write(this.0.path(name), "weights").unwrap();
        }
        // Written by a child, since a file that we had open could not be run at once.
        let script =
            r#"printf '#!/bin/sh\necho "$PWD $*" >>"$HOME/cargo.log"\nexit $STATUS\n' >cargo"#;
        assert!(
            Command::new("sh")
                .args(["-c", script])
                .current_dir(this.0.path(""))
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(this.0.path("cargo"), fs::Permissions::from_mode(0o755)).unwrap();
        this
    }

    fn git(&self, dir: &str, args: &[&str]) -> String {
        let mut git = Command::new("git");
        git.env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .current_dir(self.0.path(dir));
        let output =
            git.args(["-c", "user.name=test", "-c", "user.email=test@test"]).args(args).output();
        Outcome::from(output.unwrap()).success().stdout
    }

    fn commit(&self, dir: &str, file: &str, content: &str) {
        fs::write(self.0.path(dir).join(file), content).unwrap();
        self.git(dir, &["add", "--force", file]);
        self.git(dir, &["commit", "--message", file]);
    }

    fn head(&self, dir: &str) -> String {
        self.git(dir, &["rev-parse", "HEAD"])
    }

    fn upgrade(&self, cargo_status: &str) -> Outcome {
        let mut command = self.0.command(&["upgrade", "--checkout", "checkout"]);
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("CARGO", self.0.path("cargo"));
        let outcome = finish(command.env("STATUS", cargo_status));
        for name in ["checkout/ignored.bin", "checkout/untracked.bin"] {
            assert_eq!(fs::read(self.0.path(name)).unwrap(), b"weights");
        }
        outcome
    }

    #[track_caller]
    fn refuses(&self, why: &str) {
        let head = self.head("checkout");
        assert_contains(&self.upgrade("0").error(), why);
        assert!(self.head("checkout") == head && !self.0.path("cargo.log").exists());
    }
}

#[test]
fn an_upgrade_fast_forwards_and_rebuilds_until_the_build_succeeds() {
    let repos = Repositories::new();
    repos.commit("origin", "news", "second");
    assert_contains(&repos.upgrade("101").error(), "build failed");
    repos.upgrade("0").success();
    assert_eq!(repos.head("checkout"), repos.head("origin"));
    let log = fs::read_to_string(repos.0.path("cargo.log")).unwrap();
    assert_eq!(log.matches("/checkout build --package deltafin-cli --locked").count(), 2, "{log}");
}

#[test]
fn an_upgrade_stops_rather_than_lose_anything() {
    let repos = Repositories::new();
    repos.commit("origin", "ignored.bin", "a new tracked file");
    repos.refuses("ignored.bin");

    fs::write(repos.0.path("checkout/.gitignore"), "changed").unwrap();
    repos.refuses("uncommitted changes");
    repos.commit("checkout", ".gitignore", "changed");
    repos.refuses("diverged");
    repos.git("checkout", &["switch", "--detach"]);
    repos.refuses("not on a branch");
    fs::write(repos.0.path("checkout/.cargo-ok"), "").unwrap();
    repos.refuses("cargo install --git");
    assert_contains(&repos.0.run(&["upgrade", "--checkout", "."]).error(), "not a Git checkout");
}
