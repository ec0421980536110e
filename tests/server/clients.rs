//! Other people's clients against the running binary. The scripts are in `tests/clients`.
//!
//! `DELTAFIN_TEST_PYTHON` names a Python that has the packages in their `requirements.txt`.

use std::{env, process::Command};

use deltafin_tests::{Outcome, Sandbox, client::Served, fixture};

use crate::{sandbox, serve};

const KEY: &str = "sesame";

/// The script gets no proxy, no other key and nobody's settings.
fn run(script: &str, sandbox: &Sandbox, served: &Served) {
    let mut python = Command::new(env::var_os("DELTAFIN_TEST_PYTHON").unwrap_or("python3".into()));
    python.env_clear().env("HOME", sandbox.path(""));
    python
        .envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "DELTAFIN_SCREENSHOTS"));
    python.arg(fixture(&format!("../clients/{script}")));
    python.args([&format!("http://{}", served.client.address), KEY]);
    Outcome::from(python.output().unwrap()).success();
}

#[test]
#[ignore = "needs Python with the openai package"]
fn python_the_openai_package_reads_every_kind_of_reply() {
    let sandbox = sandbox();
    run("check_openai.py", &sandbox, &serve(&sandbox, &["--api-key", KEY, "--queue=1"]));
}

#[test]
#[ignore = "needs Chromium, and Python with playwright"]
fn browser_the_page_chats_draws_and_keeps_markup_as_text() {
    let sandbox = sandbox();
    run("check_page.py", &sandbox, &serve(&sandbox, &["--api-key", KEY, "--max-tokens=400"]));
}

#[test]
#[ignore = "needs the starter, and Python with the llm package"]
fn agent_the_llm_tool_runs_its_whole_loop_with_the_starter() {
    let sandbox = sandbox();
    let flags = ["--port=0", "--prefix-cache-disk=0", "--draft=context", "--max-tokens=100"];
    let mut command = sandbox.command(&["serve", "--model=starter", "--api-key", KEY]);
    // The real environment, for its cache of models.
    let served = Served::start(command.args(flags).env_clear().envs(env::vars_os()));
    run("check_llm.py", &sandbox, &served);
    let client = served.client.with("authorization", &format!("Bearer {KEY}"));
    assert_eq!(client.get("/v1/models").json()["data"][0]["id"], "deltafin-starter");
    assert!(client.metric("requests_total") >= 2.0 && client.metric("cached_tokens_total") > 0.0);
}
