//! The flags and variables of `deltafin serve`.

use std::net::TcpListener;

use deltafin_tests::{
    assert_contains,
    client::{CHAT, Served, TEXT, essence},
    fixture,
};
use serde_json::{Value, json};

use crate::{Local, chat, content, endless, occupy, plus, sandbox, serve, user};

#[test]
fn what_cannot_be_served_is_refused_before_a_model_is_looked_for() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = format!("--port={}", taken.local_addr().unwrap().port());
    for (flag, remedy) in [
        (&port[..], "--port"),
        ("--host=0.0.0.0", "--no-api-key"),
        ("--api-key=", "printable"),
        ("--max-request-bytes=2G", "1G"),
        ("--temperature=3", "from 0 to 2"),
        ("--top-p=-1", "from 0 to 1"),
        ("--allow-origin=*", "scheme and host"),
    ] {
        assert_contains(
            &sandbox().run(&["serve", "--model=absent", "--port=0", flag]).error(),
            remedy,
        );
    }
}

#[test]
fn another_address_works_with_a_key_under_any_name_and_the_key_is_not_logged() {
    let sandbox = sandbox();
    let mut command =
        sandbox.command(&["serve", "--host=0.0.0.0", "--port=0", "--model", &fixture("tiny-k3")]);
    let served =
        Served::start(command.env("DELTAFIN_API_KEY", "sesame").env("DELTAFIN_LOG", "debug"));
    let named = served.client.with("host", "mill.test");
    named.post(CHAT, &chat("Hi")).error(401);
    named.with("authorization", "Bearer sesame").complete(&chat("A secret"));
    let log = served.terminate();
    assert!(!log.contains("sesame") && !log.contains("secret"), "{log}");
}

#[test]
fn flags_stand_in_for_the_fields_that_a_request_leaves_out() {
    let sandbox = sandbox();
    let flags = ["--temperature=1.5", "--top-p=0.5", "--thinking-budget=3"];
    let body = json!({ "messages": [user("Hi")], "seed": 3, "max_tokens": 30 });
    let spelled = plus(&body, json!({ "temperature": 1.5, "top_p": 0.5, "thinking_budget": 3 }));
    assert_eq!(
        essence(&serve(&sandbox, &flags).client.complete(&body)),
        essence(&Local::plain().complete(&spelled))
    );
}

#[test]
fn upstreams_flags_and_variables_work() {
    let sandbox = sandbox();
    let flags = "serve --host 127.0.0.1 --port 0 --max-tokens 5 --max-request-bytes 4096 --device cpu \
                 --response-memo-entries 4 --response-memo-bytes 0 --spine-read-threads 4 \
                 --router-trace-mode buffered";
    let mut command = sandbox.command(&Vec::from_iter(flags.split(' ')));
    command.env("DELTAFIN_ROOT", fixture("tiny-k3")).env("K3_REASONING_EFFORT", "none");
    let served = Served::start(command.env("K3_TRACE_PATH", sandbox.path("trace")));
    let client = &served.client;
    assert_eq!(content(&client.complete(&plus(&endless(), json!({ "max_tokens": 99 })))), "!!!!!");
    client.send("POST", TEXT, &[b' '; 4097]).error(413);
    let unset = plus(&chat("Hi"), json!({ "reasoning_effort": null }));
    assert_eq!(essence(&client.complete(&unset)), essence(&client.complete(&chat("Hi"))));
    assert_eq!(client.metric("response_memo_bytes"), 0.0);

    let trace = std::fs::read_to_string(sandbox.path("trace")).unwrap();
    let last: Value = serde_json::from_str(trace.lines().last().unwrap()).unwrap();
    assert_eq!(last["step"].as_f64(), Some(client.metric("passes_total") - 1.0));
}

#[test]
fn upstreams_queue_of_zero_refuses_a_second_request() {
    let sandbox = sandbox();
    let mut command =
        sandbox.command(&["serve", "--port=0", "--threads=1", "--model", &fixture("tiny-k3")]);
    let served = Served::start(command.env("K3_SERVER_QUEUE", "0"));
    // The place is free by the time that a client has its answer.
    for turn in 0..10 {
        served.client.complete(&plus(&chat(&turn.to_string()), json!({ "max_tokens": 1 })));
    }
    let _busy = occupy(&served.client);
    served.client.post(CHAT, &chat("Hi")).error(429);
}

#[test]
fn a_signal_ends_a_running_stream_with_an_error_and_the_program_with_success() {
    let sandbox = sandbox();
    let served = serve(&sandbox, &[]);
    let stream = occupy(&served.client);
    let reader = std::thread::spawn(|| std::io::read_to_string(stream).unwrap());
    served.terminate();
    assert_contains(&reader.join().unwrap(), "shutting_down");
}
