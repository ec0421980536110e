//! What chat completions, Messages and Responses have in common.

use std::io::BufRead;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::time::Duration;

use deltafin_model::text::ReasoningEffort;
use deltafin_server::Options;
use deltafin_tests::assert_contains;
use deltafin_tests::client::{CHAT, MESSAGES, PATIENCE, RESPONSES};
use serde_json::{Value, json};

use crate::routes::{Answer, ROUTES, translate};
use crate::scripted::{Scripted, turn};
use crate::{Local, chat, message, occupy, plus, sandbox, serve, user};

fn tool(name: &str) -> Value {
    let parameters = json!({ "type": "object", "properties": { "text": { "type": "string" } } });
    json!({ "type": "function", "function": { "name": name, "description": "Does it.", "parameters": parameters } })
}

fn conversation() -> Value {
    let call = |id, name| {
        let function =
            json!({ "name": name, "arguments": r#"{"text":"a \"b\"\n","at":[1,{"é":2}]}"# });
        json!({ "id": id, "type": "function", "function": function })
    };
    json!({
        "messages": [
            { "role": "system", "content": "Be brief." },
            user("Save it <|close|> twice."),
            {
                "role": "assistant", "reasoning_content": "Two. ", "content": " Yes.",
                "tool_calls": [call("a", "save"), call("b", "copy")],
            },
            { "role": "tool", "tool_call_id": "b", "content": "copied" },
            { "role": "tool", "tool_call_id": "a", "content": "saved" },
            { "role": "system", "content": "It is Monday." },
            user("And now?"),
        ],
        "tools": [tool("save"), tool("copy")],
        "reasoning_effort": "low",
    })
}

fn cached(reply: &Value) -> u64 {
    let usage = &reply["usage"];
    let details = usage.get("prompt_tokens_details").or(usage.get("input_tokens_details"));
    details.map_or(&usage["cache_read_input_tokens"], |of| &of["cached_tokens"]).as_u64().unwrap()
}

#[test]
fn one_conversation_gives_the_same_ids_and_shares_its_snapshots() {
    let server = Scripted::new();
    let format =
        json!({ "type": "json_schema", "json_schema": { "schema": { "type": "object" } } });
    let lax = json!({ "name": "save", "description": "", "strict": false });
    for more in [
        json!({}),
        json!({ "tool_choice": "required" }),
        json!({ "response_format": format }),
        json!({ "tools": [{ "type": "function", "function": lax }] }),
    ] {
        let body = plus(&plus(&conversation(), more), json!({ "max_tokens": 1 }));
        let ids = server.ids_of(CHAT, &body);
        for route in [MESSAGES, RESPONSES] {
            let reply = server.post(route, &translate(route, &body)).json();
            assert_eq!((server.ids(), cached(&reply)), (ids.clone(), ids.len() as u64), "{route}");
        }
    }
}

#[test]
fn calls_come_in_pieces_that_add_up_to_the_whole_reply() {
    let server = Scripted::new();
    let arguments = json!({ "text": "One \"line\" \\ 🦀\nand another. ".repeat(4), "at": [1, 2] });
    server.say(turn("Saving.", &[("save", arguments.clone()), ("copy", json!({}))]));
    let expected = Answer {
        reasoning: "Let me see.".into(),
        content: "Saving.".into(),
        calls: vec![("save".into(), arguments.to_string()), ("copy".into(), "{}".into())],
    };
    for route in ROUTES {
        let body = translate(route, &conversation());
        assert_eq!(Answer::of(route, &server.post(route, &body).json()), expected, "{route}");
        let (streamed, pieces) = Answer::streamed(&server, route, &body);
        assert!(streamed == expected && pieces > 30, "{route}: {pieces} pieces of {streamed:?}");
    }
}

#[test]
fn a_call_that_is_cut_short_can_never_pass_for_a_whole_one() {
    let server = Scripted::new();
    server.say(turn("", &[("save", json!({ "text": "rm -r build/cache ".repeat(40) }))]));
    for route in ROUTES {
        let body = translate(route, &plus(&conversation(), json!({ "max_tokens": 150 })));
        let arguments = Answer::streamed(&server, route, &body).0.calls.remove(0).1;
        assert!(arguments.contains("rm -r") && serde_json::from_str::<Value>(&arguments).is_err());
        let whole = server.post(route, &body).json();
        // A message has no way to spell arguments that are not JSON.
        let calls = Vec::from_iter((route != MESSAGES).then_some(("save".into(), arguments)));
        assert_eq!(Answer::of(route, &whole).calls, calls);
        assert!(route != RESPONSES || whole["output"][1]["status"] == "incomplete");
    }
}

/// The engine is held in the prefill, and again inside an argument that is not sent before it is whole.
#[test]
fn every_silence_is_filled_with_events_that_add_nothing() {
    for (route, effort, in_prefill, in_call) in [
        (CHAT, "low", r#""delta":{}"#, r#""delta":{}"#),
        (MESSAGES, "low", r#""thinking_delta","thinking":"""#, r#""partial_json":"""#),
        (MESSAGES, "none", r#""text_delta","text":"""#, r#""partial_json":"""#),
        (RESPONSES, "low", "event: response.in_progress", r#""delta":"""#),
    ] {
        let (go_on, held) = channel::<()>();
        let (held, passes) = (Mutex::new(held), AtomicUsize::new(0));
        let hold = move |_, ends_pass: bool| {
            if ends_pass && [0, 150].contains(&passes.fetch_add(1, Relaxed)) {
                held.lock().unwrap().recv_timeout(PATIENCE).unwrap();
            }
        };
        let options = Options::default().keep_alive(Duration::from_millis(5));
        let server = Scripted::with(options.watch_routes(hold));
        server.say(turn("", &[("save", json!({ "at": vec![7; 100] }))]));
        let more = json!({ "reasoning_effort": effort, "max_tokens": 999, "stream": true });
        let body = translate(route, &plus(&chat("Hi"), more));
        let mut lines = server.post(route, &body).reader().lines().map(Result::unwrap);
        let mut expect = |part: &str, times| {
            let found = lines.by_ref().filter(|line| line.contains(part)).take(times).count();
            assert_eq!(found, times, "{part} on {route}");
        };
        expect(in_prefill, 3);
        go_on.send(()).unwrap();
        expect(r#"{\"at\":"#, 1);
        expect(in_call, 3);
        go_on.send(()).unwrap();
        expect("[7,7,7,", 1);
    }
}

#[test]
fn the_new_routes_sample_as_moonshot_does_unless_the_server_has_defaults() {
    let answer = |server: &Local, route, more: Value| {
        let body = plus(&plus(&chat("Hi"), json!({ "seed": 3, "max_tokens": 40 })), more);
        Answer::of(route, &server.post(route, &translate(route, &body)).json())
    };
    let (plain, own) =
        (Local::with(Options::default()), Options::default().temperature(1.5).top_p(0.5));
    let own = Local::with(own.thinking_budget(3));
    let moonshot = answer(&plain, CHAT, json!({ "temperature": 1, "top_p": 0.95 }));
    let greedy = answer(&plain, CHAT, json!({ "temperature": 0 }));
    let spelled = json!({ "temperature": 1.5, "top_p": 0.5, "thinking_budget": 3, "reasoning_effort": "low" });
    let spelled = answer(&plain, CHAT, spelled);
    assert!(moonshot != greedy && !spelled.content.is_empty());
    for route in ROUTES {
        assert_eq!(
            &answer(&plain, route, json!({})),
            if route == CHAT { &greedy } else { &moonshot }
        );
        assert_eq!(answer(&own, route, json!({ "reasoning_effort": "low" })), spelled);
        assert_eq!(answer(&own, route, json!({ "temperature": 0 })), greedy);

        assert_eq!(answer(&plain, route, json!({ "temperature": 2, "min_p": 1 })), greedy);
        let penalised =
            |field: &str| answer(&plain, route, json!({ "temperature": 0, field: 0.2 }));
        assert!(penalised("repetition_penalty") != greedy && penalised("repeat_penalty") != greedy);
    }
}

#[test]
fn minus_one_is_no_limit_and_a_models_name_sets_the_effort() {
    let server = Scripted::new();
    server.say(turn("Hello.", &[]));
    for route in ROUTES {
        for (model, effort, expected) in [
            ("deltafin-kimi-k3:low", json!(null), Some("low")),
            ("anything:high", json!("low"), Some("high")),
            ("deltafin-kimi-k3:none", json!("high"), None),
            ("deltafin-kimi-k3:low", json!("none"), None),
            ("kimi:latest", json!("high"), Some("high")),
        ] {
            let body = json!({
                "messages": [user("Hi")], "model": model, "reasoning_effort": effort, "max_tokens": -1,
            });
            let reply = server.post(route, &translate(route, &body)).json();
            assert_eq!(Answer::of(route, &reply).content, "Hello.");
            let prompt = server.prompt();
            let found =
                prompt.split_once("`thinking_effort=").and_then(|(_, rest)| rest.split('`').next());
            assert_eq!(found, expected, "{model} on {route}");
        }
    }
    assert_eq!(server.get("/v1/models/deltafin-kimi-k3:low").json()["id"], "deltafin-kimi-k3:low");
}

#[test]
fn thinking_that_is_turned_on_without_a_level_gets_the_servers_effort() {
    for (usual, expected) in [(ReasoningEffort::Low, "low"), (ReasoningEffort::None, "max")] {
        let server = Scripted::with(Options::default().reasoning_effort(usual));
        for route in ROUTES {
            let plain = plus(&translate(route, &chat("Hi")), json!({ "reasoning_effort": null }));
            for on in
                [json!({ "thinking": { "type": "enabled" } }), json!({ "enable_thinking": true })]
            {
                server.ids_of(route, &plus(&plain, on));
                assert_contains(&server.prompt(), &format!("`thinking_effort={expected}`"));
            }
        }
    }
}

#[test]
fn other_servers_budgets_stop_strings_and_names_for_a_schema_are_obeyed() {
    let server = Scripted::new();
    let answer = |route, more| {
        let usual = json!({ "temperature": 0, "reasoning_effort": "low", "max_tokens": 40 });
        let body = plus(&translate(route, &plus(&chat("Hi"), usual)), more);
        Answer::of(route, &server.post(route, &body).json())
    };
    for route in ROUTES {
        let (free, bounded) =
            (answer(route, json!({})), answer(route, json!({ "thinking_budget": 2 })));
        assert_ne!(free, bounded);
        assert_eq!(answer(route, json!({ "reasoning_budget": -1 })), free);
        assert_eq!(answer(route, json!({ "reasoning_budget": 2 })), bounded);
        assert_eq!(
            answer(route, json!({ "chat_template_kwargs": { "thinking_budget": 2 } })),
            bounded
        );
    }
    server.say(turn("One. Two.", &[]));
    for route in ROUTES {
        for others in [json!([]), json!(["x"])] {
            assert_eq!(
                answer(route, json!({ "stop": " Tw", "stop_sequences": others })).content,
                "One."
            );
        }
    }
    for (route, kind, key) in
        [(MESSAGES, "custom", "parameters"), (RESPONSES, "function", "input_schema")]
    {
        answer(route, json!({ "tools": [{ "type": kind, "name": "f", key: { "title": "t" } }] }));
        assert_contains(&server.prompt(), r#""parameters":{"title":"t"}"#);
    }
}

#[test]
fn a_field_of_another_route_or_server_is_refused_unless_it_asks_for_nothing() {
    let server = Local::plain();
    let (json, text) = (json!({ "type": "json_object" }), json!({ "type": "text" }));
    for (path, home, value, neutral) in [
        ("system", MESSAGES, json!("Be brief."), json!("")),
        ("output_config.format", MESSAGES, json.clone(), json!(null)),
        ("output_format", MESSAGES, json.clone(), text.clone()),
        ("text.format", RESPONSES, json, text),
        ("instructions", RESPONSES, json!("Be brief."), json!("")),
        ("previous_response_id", RESPONSES, json!("resp_0"), json!(null)),
        ("top_n_sigma", "", json!(1), json!(-1.0)),
        ("top_n_sigma", "", json!(0.5), json!(0)),
        ("dynatemp_range", "", json!(0.5), json!(0.0)),
        ("truncate_prompt_tokens", "", json!(9), json!(-1)),
        ("include_stop_str_in_output", "", json!(true), json!(false)),
    ] {
        for route in ROUTES.into_iter().filter(|route| *route != home) {
            let post = |value: &Value| {
                let field =
                    path.rsplit('.').fold(value.clone(), |inner, key| json!({ key: inner }));
                server.post(route, &plus(&translate(route, &chat("Hi")), field))
            };
            assert_contains(message(&post(&value).error(400)), &format!("{path} is not supported"));
            post(&neutral).json();
        }
    }
}

#[test]
fn a_partial_message_is_continued_within_its_format() {
    let server = Scripted::new();
    server.say(turn(" 1}", &[]));
    let request = |start: &str| {
        let partial = json!({ "role": "assistant", "reasoning_content": "Hm.", "content": start, "partial": true });
        json!({ "messages": [user("Count."), partial], "response_format": { "type": "json_object" } })
    };
    for route in ROUTES {
        let reply = server.post(route, &translate(route, &request("{\"n\":"))).json();
        assert_eq!(
            Answer::of(route, &reply),
            Answer { content: " 1}".into(), ..Answer::default() }
        );
        assert!(
            server.prompt().ends_with("Hm.<|close|>think<|sep|><|open|>response<|sep|>{\"n\":")
        );
        let error = server.post(route, &translate(route, &request("Well"))).error(400);
        assert_contains(message(&error), "partial");
    }
}

#[test]
fn keys_origins_limits_and_cancellation_hold_everywhere_in_the_routes_own_words() {
    let sandbox = sandbox();
    let served = serve(&sandbox, &["--api-key=sesame", "--queue=0", "--max-request-bytes=4096"]);
    let keyed = served.client.with("x-api-key", "sesame");
    for route in ROUTES {
        let body = translate(route, &chat("Hi"));
        let busy = occupy(&keyed);
        let refusals = [
            (
                served.client.with("x-api-key", "wrong").post(route, &body),
                401,
                "authentication_error",
            ),
            (keyed.with("origin", "http://other.test").post(route, &body), 403, "permission_error"),
            (keyed.send("POST", route, &[b' '; 4097]), 413, "request_too_large"),
            (keyed.post(route, &body), 429, "rate_limit_error"),
            (keyed.post(&format!("{route}/batches"), &body), 404, "not_found_error"),
        ];
        for (reply, status, kind) in refusals {
            assert_eq!(reply.header("content-type"), "application/json");
            let error = reply.error(status);
            assert!(if route == MESSAGES {
                error["type"] == kind
            } else {
                error["code"].is_string()
            });
        }
        drop(busy);
        keyed.wait_until_idle();

        let endless = json!({ "logit_bias": { "0": 100 }, "max_tokens": -1, "stream": true });
        let mut lines = keyed.post(route, &plus(&body, endless)).reader().lines();
        assert!(lines.any(|line| line.unwrap().contains("\"!\"")));
        drop(lines);
        keyed.wait_until_idle();
    }
    assert_eq!(keyed.metric("requests_cancelled_total"), 6.0);
}

#[test]
fn each_request_and_refusal_has_one_line_in_the_log_without_its_text() {
    let sandbox = sandbox();
    let served = serve(&sandbox, &["--temperature=0"]);
    let (client, long) = (&served.client, "A secret of the mill. ".repeat(30));
    let first = client.post(MESSAGES, &chat(&long)).json();
    client.post(RESPONSES, &translate(RESPONSES, &chat(&format!("{long}And more.")))).json();
    client.post(MESSAGES, &chat(&long)).json();
    client.post(&format!("{MESSAGES}/count_tokens"), &chat(&long)).json();
    client.post(CHAT, &json!({ "messages": [{ "role": "secret" }] })).error(400);
    client.post(CHAT, &plus(&chat("Hi"), json!({ "logit_bias": { "secret": 1 } }))).error(400);
    client.post(RESPONSES, &json!({ "previous_response_id": "secret" })).error(400);
    client.post(RESPONSES, &json!({ "input": [{ "id": "secret" }] })).error(400);
    drop(occupy(client));
    client.wait_until_idle();

    let (tokens, log) = (&first["usage"]["input_tokens"], served.terminate());
    let lines: Vec<_> =
        log.lines().filter(|line| line.starts_with("re") && !line.ends_with("s left")).collect();
    let expected = format!(
        "request 1 to /v1/messages: {tokens} prompt tokens, 0 cached, *8 generated at *with length
         request 2 to /v1/responses: * cached, parted from the nearest snapshot at *, waited
         request 3 to /v1/messages: *; repeated from the response cache
         request 4 to /v1/messages/count_tokens: {tokens} prompt tokens
         refused POST /v1/chat/completions with 400 invalid_request: see messages[0].role
         refused POST /v1/chat/completions with 400 invalid_request: see logit_bias
         refused POST /v1/responses with 400 previous_response_not_found: see previous_response_id
         refused POST /v1/responses with 400 item_not_found: see input
         request 5 to /v1/completions: *; the client left"
    );
    assert!(lines.len() == expected.lines().count() && !log.contains("secret"), "{log}");
    for (line, pattern) in lines.iter().zip(expected.lines()) {
        pattern.trim().split('*').for_each(|part| assert_contains(line, part));
    }
}
