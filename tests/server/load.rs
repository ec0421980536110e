//! Slow answers, many requests, clients that leave, and an engine that fails.

use std::io::{BufRead, Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use std::{fs, thread};

use deltafin_io::EmulatedDrive;
use deltafin_server::Options;
use deltafin_tests::client::{CHAT, Served, TEXT, essence, eventually};
use deltafin_tests::{assert_contains, fixture, upstream};
use serde_json::{Value, json};

use crate::{Local, chat, endless, occupy, plus, sandbox, serve, streamed};

/// Every layer with experts takes a tenth of a second or more.
fn slow() -> Local {
    let drive = EmulatedDrive::new().stalling(1.0, Duration::from_millis(200));
    let options = Options::default().keep_alive(Duration::from_millis(10)).response_cache(0, 0);
    Local::on_drive(drive, options)
}

fn one_token() -> Value {
    json!({ "prompt": [5, 6], "max_tokens": 1 })
}

#[test]
fn a_slow_stream_reports_its_prefill_and_is_kept_alive() {
    let text = slow().post(TEXT, &streamed(&one_token())).text();
    assert!(text.starts_with(": queued\n\n"), "{text}");
    assert_contains(&text, ": keep-alive\n\ndata: ");
    let progress = text.lines().filter_map(|line| line.strip_prefix(": prefill "));
    let progress: Vec<f32> = progress.map(|done| done.parse().unwrap()).collect();
    assert!(progress.len() > 5 && progress.is_sorted(), "{progress:?}");
}

#[test]
fn a_slow_whole_reply_gets_its_headers_and_line_breaks_first() {
    let text = slow().post(TEXT, &plus(&one_token(), json!({ "max_tokens": 2 }))).text();
    assert!(text.starts_with('\n'), "{text}");
    assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["usage"]["completion_tokens"], 2);
}

#[test]
fn a_retry_resumes_the_prefill_of_a_client_that_left() {
    let (server, body) = (slow(), streamed(&one_token()));
    let progress = || {
        let lines = server.post(TEXT, &body).reader().lines();
        lines.filter_map(|line| line.unwrap().strip_prefix(": prefill ")?.parse::<f32>().ok())
    };
    assert!(progress().any(|done| done >= 0.3));
    server.wait_until_idle();
    let resumed: Vec<_> = progress().collect();
    assert!(resumed.iter().all(|&done| done == 0.0 || done >= 0.3), "{resumed:?}");
    assert_eq!(essence(&server.complete(&body)), essence(&Local::plain().complete(&body)));
}

#[test]
fn a_client_that_leaves_frees_the_engine_whatever_it_was_waiting_for() {
    let server = Local::plain();
    drop(occupy(&server));
    drop(server.post(TEXT, &endless()));
    let (mut socket, body) = (TcpStream::connect(server.address).unwrap(), endless().to_string());
    write!(socket, "POST {TEXT} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
    eventually(|| server.metric("requests_total") == 3.0);
    drop(socket);
    eventually(|| server.metric("requests_cancelled_total") == 3.0);
    server.wait_until_idle();
}

#[test]
fn requests_that_run_together_get_what_they_would_get_alone() {
    let body = |seed: usize| {
        let more = json!({ "temperature": 1, "seed": seed, "logprobs": true, "stream": seed < 4 });
        plus(&chat(&"The mill. ".repeat(seed * 5)), more)
    };
    let (quiet, busy) = (Local::plain(), Local::plain());
    let _endless = occupy(&busy);
    thread::scope(|scope| {
        let client = &busy.client;
        let replies =
            [0, 1, 2, 3, 4, 5, 6, 7].map(|seed| scope.spawn(move || client.complete(&body(seed))));
        for (seed, reply) in replies.into_iter().enumerate() {
            assert_eq!(essence(&reply.join().unwrap()), essence(&quiet.complete(&body(seed))));
        }
    });
}

#[test]
fn a_full_queue_is_a_429_until_there_is_room() {
    let sandbox = sandbox();
    let served = serve(&sandbox, &["--queue=1"]);
    let (_first, second) = (occupy(&served.client), occupy(&served.client));
    let refused = served.client.post(CHAT, &streamed(&chat("Hi")));
    assert!(refused.header("retry-after").parse::<u32>().is_ok());
    assert_eq!(refused.error(429)["type"], "rate_limit_error");
    // A token is sent a moment before the status that counts it.
    eventually(|| served.client.get("/health").json()["decoding"] == 2);
    drop(second);
    eventually(|| served.client.post(CHAT, &chat("Hi")).status() == 200);
}

#[test]
fn a_failure_is_never_a_normal_stop_and_the_next_request_works() {
    let sandbox = sandbox();
    sandbox.run(&["pack", &fixture("tiny-k3"), "--out", "store"]).success();
    let args = ["serve", "--port=0", "--threads=1", "--model=store", "--expert-cache=0"];
    let served = Served::start(&mut sandbox.command(&args));
    let client = &served.client;
    let (mut stream, mut whole) = (occupy(client), client.post(TEXT, &endless()).reader());

    let files = upstream::files(&sandbox.path("store"));
    let weights = files.iter().find(|file| file.ends_with("weights.bin")).unwrap();
    let sound = fs::read(weights).unwrap();
    let overwrite = |bytes: &[u8]| {
        fs::OpenOptions::new().write(true).open(weights).unwrap().write_all(bytes).unwrap();
    };
    overwrite(&vec![0; sound.len()]);

    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let last = text.lines().rfind(|line| !line.is_empty()).unwrap();
    assert!(last.starts_with(r#"data: {"error""#) && last.contains("server_error"), "{last}");
    assert!(!text.contains("[DONE]") && !text.contains(r#""finish_reason":""#));

    let mut bytes = Vec::new();
    assert!(whole.read_to_end(&mut bytes).is_err(), "a late failure breaks the reply off");
    assert_eq!(serde_json::from_slice::<Value>(&bytes).unwrap()["error"]["code"], "engine_failure");
    let health = client.get("/health");
    assert_eq!(health.status(), 503);
    assert_contains(&health.text(), r#""status":"failing""#);

    overwrite(&sound);
    let expected = Local::plain().complete(&chat("Hi"));
    assert_eq!(essence(&client.complete(&chat("Hi"))), essence(&expected));
    assert_eq!(client.get("/health").json()["status"], "ok");
}

#[test]
fn a_stopped_engine_is_a_503() {
    let server = Local::plain();
    server.engine.shutdown();
    assert_eq!(server.post(CHAT, &chat("Hi")).error(503)["code"], "shutting_down");
    assert_eq!((server.get("/health").status(), server.metric("up")), (503, 0.0));
}

#[test]
fn a_shutdown_lets_requests_finish_within_the_grace_and_fails_the_rest() {
    let patient = Local::with(Options::default().shutdown_grace(Duration::from_secs(600)));
    let _idle = TcpStream::connect(patient.address).unwrap();
    let reply = patient.post(TEXT, &streamed(&plus(&endless(), json!({ "max_tokens": 100 }))));
    drop(patient);
    assert_eq!(reply.chunks().pop().unwrap()["usage"]["completion_tokens"], 100);

    let hasty = Local::with(Options::default().shutdown_grace(Duration::ZERO));
    let stream = occupy(&hasty);
    drop(hasty);
    let text = std::io::read_to_string(stream).unwrap();
    assert!(text.contains("shutting_down") && !text.contains("[DONE]"), "{text}");
}
