//! Conversations that are saved as they go, the commands that change them, and single questions.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;

use deltafin_tests::{Outcome, Sandbox, assert_contains, fixture};
use serde_json::{Value, json};

use crate::{edit_json, on, sandbox};

const BRIEFLY: [&str; 3] = ["--max-new=6", "--effort=none", "--prefix-cache-disk=0"];

fn chat(sandbox: &Sandbox, input: &str) -> Outcome {
    sandbox.pipe(&on("tiny-k3", "chat", &BRIEFLY), input)
}

fn saved(sandbox: &Sandbox, number: u32) -> Value {
    let text = fs::read(sandbox.data(&format!("conversations/{number}.json"))).unwrap_or_default();
    serde_json::from_slice(&text).unwrap_or_default()
}

/// The messages that this input leaves, in a sandbox of its own.
fn messages_after(input: &str) -> Value {
    let sandbox = sandbox();
    chat(&sandbox, input).success();
    saved(&sandbox, 1)["messages"].take()
}

#[test]
fn the_latest_conversation_goes_on_with_its_model_and_effort_however_it_is_continued() {
    let (sandbox, whole) = (sandbox(), messages_after("Hi\nMore\nAgain\n"));
    chat(&sandbox, "Another\n/clear\nHi\n").success();
    let second = sandbox.pipe(&["--continue", "--max-new=6"], "More\n").success();
    assert_contains(&second.stderr, "> Hi\n");
    assert_eq!(
        second.stdout.trim_end_matches('\n'),
        whole[3]["content"].as_str().unwrap().trim_end_matches('\n')
    );
    sandbox.run(&["-c", "Again", "--max-new=6"]).success();
    assert_eq!(saved(&sandbox, 2)["messages"], whole);
    for (name, mode) in [("conversations", 0o700), ("conversations/2.json", 0o600)] {
        assert_eq!(sandbox.data(name).metadata().unwrap().permissions().mode() & 0o777, mode);
    }

    sandbox.pipe(&["--resume", "1", "--max-new=1"], "Back\n").success();
    let listed = sandbox.run(&["conversations"]).success().stdout;
    assert!(listed.contains("3  Hi\n") && listed.ends_with("2  Another\n"), "{listed}");
    sandbox.pipe(&["rm", "1"], "y\n").success();
    assert_contains(&sandbox.run(&["--resume", "1"]).error(), "no conversation 1");
    assert_eq!(saved(&sandbox, 2)["messages"], whole);
    assert_contains(&crate::sandbox().run(&["--continue"]).error(), "no conversation is saved");
}

#[test]
fn an_answer_is_on_disk_while_it_is_written_and_a_second_chat_gets_a_copy() {
    let sandbox = sandbox();
    // A trace that nobody reads holds the answer up after some tokens.
    assert!(
        std::process::Command::new("mkfifo").arg(sandbox.path("trace")).status().unwrap().success()
    );
    let flags = ["--router-trace=trace", "--router-trace-mode=sync", "--draft=off", "--threads=1"];
    let mut first = sandbox.command(&on("tiny-k3", "chat", &flags)).spawn().unwrap();
    let mut trace = BufReader::new(fs::File::open(sandbox.path("trace")).unwrap()).lines();
    writeln!(first.stdin.as_ref().unwrap(), "Hi").unwrap();
    let thought = || saved(&sandbox, 1)["messages"][1]["reasoning_content"].clone();
    while thought().is_null() {
        trace.next().unwrap().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(5));
    }

    assert_contains(&sandbox.run(&["rm", "1", "--yes"]).error(), "open in a chat");
    let copy = sandbox.pipe(&["-c", "--max-new=1"], "More\n").success();
    assert_contains(&copy.stderr, "goes on as a copy");
    assert_eq!(saved(&sandbox, 2)["messages"][2]["content"], "More");
    first.kill().unwrap();
    first.wait().unwrap();

    let before = thought();
    let resumed = sandbox.pipe(&["--resume=1", "--max-new=16"], "/answer\n").success();
    assert_contains(&resumed.stderr, "not finished");
    assert!(thought() == before && !resumed.stdout.trim().is_empty());
}

#[test]
fn each_command_leaves_the_conversation_that_typing_it_right_would_have() {
    let (one, two) = (messages_after("Hi\n"), messages_after("Hi\nMore\n"));
    assert_eq!(messages_after("Hi\nWrong\n/undo\nMore\n"), two);
    assert_eq!(messages_after("Hi\nWrong\n/edit More\n"), two);
    assert_eq!(messages_after("Hi\nMore\n/undo\n/redo\n"), two);
    assert_eq!(messages_after("Hi\nMore\n/undo\n/undo\n/redo\n/redo\n"), two);
    assert_eq!(messages_after("Hi\n/retry\n/edit Ho\n/redo\n/redo\n"), one);

    // After a change, a retry is greedy like the first try.
    let instructed = messages_after("/system Be brief.\n/effort low\nHi\n");
    assert_eq!(instructed[0], json!({"role": "system", "content": "Be brief."}));
    assert!(instructed[2]["reasoning_content"].is_string());
    assert_eq!(messages_after("Hi\n/effort low\n/system Be brief.\n/retry\n"), instructed);
    assert_eq!(messages_after("/system Be brief.\n/system off\nHi\n"), one);

    let longer = messages_after("Hi\n/continue\n");
    let [start, all] = [&one, &longer].map(|messages| messages[1]["content"].as_str().unwrap());
    assert!(all.starts_with(start) && all.len() > start.len());
}

#[test]
fn what_was_taken_back_outlasts_the_process_and_an_edit_that_fails_replaces_nothing() {
    let sandbox = sandbox();
    let config = sandbox.copy_fixture("tiny-granite-moe", "m").join("config.json");
    edit_json(config, |config| config["max_position_embeddings"] = json!(120));
    sandbox.pipe(&["--model=m", "--max-new=10"], "Hello\n").success();
    let before = saved(&sandbox, 1);
    sandbox.pipe(&["-c"], "/undo\n").success();
    assert_eq!(saved(&sandbox, 1)["messages"], json!([]));
    let refused = sandbox.pipe(&["-c"], format!("/redo\n/edit {}\n", "word ".repeat(200)));
    assert_contains(&refused.stderr, "the earlier answer stays");
    assert_eq!(saved(&sandbox, 1), before);

    sandbox.run(&["rm", "-y", "1"]).success();
    sandbox.run(&["Hi", "--model=m", "--max-new=1"]).success();
    assert!(saved(&sandbox, 1).is_null() && saved(&sandbox, 2).is_object());
}

#[test]
fn an_edit_whose_process_ended_before_any_answer_replaces_nothing() {
    let sandbox = sandbox();
    chat(&sandbox, "Hi\n/edit Ho\n").success();
    edit_json(sandbox.data("conversations/1.json"), |file| {
        file["messages"][1] = json!({"role": "assistant", "content": "", "unfinished": true});
    });
    sandbox.run(&["-c", "More", "--max-new=6"]).success();
    assert_eq!(saved(&sandbox, 1)["messages"], messages_after("Hi\nMore\n"));
}

#[test]
fn a_conversation_keeps_even_the_default_effort_unless_a_flag_names_another() {
    let sandbox = sandbox();
    let input = "Hi\n/clear\n/effort none\n/resume 1\n/effort\n";
    let kept = sandbox.pipe(&on("tiny-k3", "chat", &["--max-new=1"]), input).success();
    assert_contains(&kept.stderr, "The effort is max");
    assert_contains(&chat(&sandbox, "/resume 1\n/effort\n").success().stderr, "The effort is none");
}

#[test]
fn a_retry_of_a_greedy_answer_samples_and_can_be_repeated() {
    let run = |flags: &[&str], input| {
        sandbox().pipe(&on("tiny-k3", "chat", &[&BRIEFLY, flags].concat()), input).success()
    };
    let (greedy, sampled) =
        (run(&[], "Hi\n"), run(&["--temperature=1", "--top-p=0.95", "--seed=8"], "Hi\n"));
    let retried = run(&["--seed=7"], "Hi\n/retry\n");
    assert_contains(&retried.stderr, "--temperature 1 --top-p 0.95 --seed 8");
    assert_ne!(greedy.stdout, sampled.stdout);
    assert_eq!(retried.stdout, greedy.stdout + &sampled.stdout);

    // Whether it samples depends on the answer that is last now.
    for (is_stopped, samples) in [(false, true), (true, false)] {
        let sandbox = sandbox();
        chat(&sandbox, "Hi\nMore\n").success();
        edit_json(sandbox.data("conversations/1.json"), |file| {
            file["messages"][1]["unfinished"] = json!(is_stopped);
            file["messages"][3]["unfinished"] = json!(!is_stopped);
        });
        let retried = sandbox.pipe(&["-c", "--max-new=1"], "/undo\n/retry\n").success();
        assert_eq!(retried.stderr.contains("--seed"), samples);
    }
}

#[test]
fn a_file_goes_with_the_next_message_and_a_mistyped_command_goes_nowhere() {
    let sandbox = sandbox();
    fs::write(sandbox.path("my notes.md"), "\u{FEFF}a\r\n```\r\n/exit\r\n").unwrap();
    chat(&sandbox, "/read 'my notes.md'\nWhat?\n").success();
    sandbox.pipe(&["-c", "--max-new=1"], "/edit Why?\n").success();
    let asked = &saved(&sandbox, 1)["messages"][0]["content"];
    assert_eq!(asked, "my notes.md:\n````\na\n```\n/exit\n````\n\nWhy?");

    for (line, remedy) in
        [("/sav t.json", "try /save"), ("/read absent", "cannot read"), ("/undo", "send one")]
    {
        let refused = chat(&sandbox, line);
        assert_eq!(refused.stdout, "");
        assert_contains(&refused.error(), remedy);
    }
    let cannot_think = sandbox.pipe(&on("tiny-granite-moe", "chat", &[]), "/effort low");
    assert_contains(&cannot_think.error(), "does not think");
    assert!(saved(&sandbox, 2).is_null());
}

#[test]
fn a_question_is_asked_as_an_argument_through_a_pipe_or_both() {
    let (sandbox, model) = (sandbox(), fixture("tiny-granite-moe"));
    let ids = |args: &[&str], input: &str| {
        let all = [args, &["--model", &model, "--json", "--max-new=0"]].concat();
        sandbox.pipe(&all, input).json()["prompt_ids"].take()
    };
    let asked = |text| ids(&["run", "--chat", "--prompt", text], "unread");
    assert_eq!(ids(&["hello"], ""), asked("hello"));
    assert_eq!(ids(&["run", "What is 2+2"], ""), asked("What is 2+2"));
    assert_eq!(ids(&["run", "--chat"], "What is 2+2\r\n"), asked("What is 2+2"));
    assert_eq!(ids(&["Sum it up"], "one\ntwo\n"), asked("one\ntwo\n\nSum it up"));
    assert_eq!(ids(&["run"], "Once\n"), ids(&["run", "--prompt", "Once\n"], ""));
    assert_eq!(ids(&["run"], ""), ids(&["run", "--prompt", "The capital of France is"], ""));
}

#[test]
fn version_3_of_a_conversation_opens_and_a_folder_that_cannot_be_written_costs_no_answer() {
    let (sandbox, sample) = (sandbox(), fixture("conversation-v3.json"));
    fs::create_dir_all(sandbox.data("conversations")).unwrap();
    fs::copy(&sample, sandbox.data("conversations/7.json")).unwrap();
    assert_contains(&sandbox.run(&["--continue"]).error(), "/ssd/kimi-k3, which is not there");
    sandbox.pipe(&on("tiny-k3", "chat", &["-c"]), "/effort low\n").success();
    let model = fs::canonicalize(fixture("tiny-k3")).unwrap();
    assert_eq!(
        fs::read_to_string(sandbox.data("conversations/7.json")).unwrap(),
        fs::read_to_string(sample).unwrap().replace("/ssd/kimi-k3", model.to_str().unwrap())
    );

    fs::remove_dir_all(sandbox.data("conversations")).unwrap();
    fs::write(sandbox.data("conversations"), "").unwrap();
    let unsaved = chat(&sandbox, "Hi\nMore\n/save talk.json\n").success();
    assert_eq!(unsaved.stderr.matches("is not being saved").count(), 1);
    assert_contains(&fs::read_to_string(sandbox.path("talk.json")).unwrap(), "More");
}
