//! The shapes of replies, and the fields that steer them.

use deltafin_server::Options;
use deltafin_tests::{
    assert_contains,
    client::{CHAT, essence},
    fixture,
};
use serde_json::{Value, json};

use crate::{Local, chat, content, endless, plus, prompt_and_cached, sandbox, streamed, user};

fn raw() -> Value {
    json!({ "prompt": "The river runs", "max_tokens": 12 })
}

#[test]
fn answers_are_those_of_deltafin_run() {
    let server = Local::plain();
    let thinking = json!({ "messages": [user("The river runs")], "max_tokens": 12 });
    for (body, flags) in [
        (raw(), &[][..]),
        (
            plus(&raw(), json!({ "temperature": 1.5, "top_p": 0.9, "top_k": 50, "seed": 7 })),
            &["--temperature=1.5", "--top-p=0.9", "--top-k=50", "--seed=7"],
        ),
        (thinking.clone(), &["--chat"]),
        (
            plus(&thinking, json!({ "reasoning_effort": "low", "thinking_budget": 2 })),
            &["--chat", "--reasoning-effort=low", "--thinking-budget=2"],
        ),
    ] {
        let args = ["run", "--json", "--max-new=12", "--prompt=The river runs", "--model"];
        let run = sandbox().run(&[&args[..], &[&fixture("tiny-k3")], flags].concat()).json();
        let reply = server.complete(&body);
        assert_eq!(content(&reply), run["text"], "{body}");
        assert_eq!(reply["choices"][0]["message"]["reasoning_content"], run["reasoning"]);
        assert_eq!(reply["usage"]["prompt_tokens"], run["stats"]["prompt_tokens"]);
        assert_eq!(reply["usage"]["completion_tokens"], run["stats"]["generated"]);
    }
}

#[test]
fn a_stream_adds_up_to_the_whole_reply() {
    let server = Local::plain();
    let sampled = json!({ "temperature": 1, "seed": -3, "n": 3, "max_tokens": 24 });
    for body in [
        chat("Hello"),
        plus(
            &chat("Hello"),
            json!({ "reasoning_effort": "max", "thinking_budget": 5, "max_tokens": 30 }),
        ),
        plus(
            &plus(&chat("Hello"), sampled.clone()),
            json!({ "logprobs": true, "top_logprobs": 2 }),
        ),
        plus(&plus(&raw(), sampled), json!({ "logprobs": 2, "stop": ["e", "zq"] })),
    ] {
        let (whole, stream) = (server.complete(&body), server.complete(&streamed(&body)));
        assert_eq!(essence(&stream), essence(&whole), "{body}");
        assert_eq!(stream["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
    }
}

#[test]
fn chunks_share_an_id_and_carry_usage_only_if_asked() {
    let server = Local::plain();
    let chunks = server.post(CHAT, &plus(&chat("Hi"), json!({ "stream": true }))).chunks();
    assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "length");
    for chunk in &chunks {
        assert_eq!((&chunk["id"], chunk.get("usage")), (&chunks[0]["id"], None));
        assert_eq!(chunk["object"], "chat.completion.chunk");
    }
    let last = server.post(CHAT, &streamed(&chat("Hi"))).chunks().pop().unwrap();
    assert_eq!((&last["choices"], &last["usage"]["completion_tokens"]), (&json!([]), &json!(8)));
}

#[test]
fn routes_work_without_the_prefix_and_replies_name_the_real_model() {
    let server = Local::plain();
    for prefix in ["", "/v1"] {
        let model = &server.get(&format!("{prefix}/models")).json()["data"][0];
        assert_eq!(model["id"], "deltafin-kimi-k3");
        assert_eq!(&server.get(&format!("{prefix}/models/deltafin-kimi-k3")).json(), model);
        for (route, body) in [("completions", raw()), ("chat/completions", chat("Hi"))] {
            let body = plus(
                &body,
                json!({ "model": "gpt-4", "store": false, "novel": [{}], "min_p": 0.0 }),
            );
            assert_eq!(
                server.post(&format!("{prefix}/{route}"), &body).json()["model"],
                model["id"]
            );
        }
    }
    assert_eq!(server.get("/v1/models/a/b").error(404)["code"], "model_not_found");
    server.get("/v1/models/%ff").error(404);
    assert_contains(crate::message(&server.get("/v1/embeddings").error(404)), "/v1/completions");
    server.get(CHAT).error(405);
}

#[test]
fn a_prompt_may_be_ids_or_a_batch_of_one_and_a_body_may_start_with_a_bom() {
    let server = Local::plain();
    let ids = server.engine.model().tokenizer().unwrap().encode("The river runs").unwrap();
    let expected = essence(&server.complete(&raw()));
    for prompt in [json!(ids), json!([ids]), json!(["The river runs"])] {
        assert_eq!(essence(&server.complete(&plus(&raw(), json!({ "prompt": prompt })))), expected);
    }
    let marked = format!("\u{feff}{:#}\r\n", chat("Hi"));
    let reply = server.send("POST", CHAT, marked.as_bytes()).json();
    assert_eq!(essence(&reply), essence(&server.complete(&chat("Hi"))));
}

#[test]
fn choices_and_unseeded_samples_differ() {
    let server = Local::with(Options::default());
    let warm = plus(&raw(), json!({ "temperature": 2 }));
    assert_ne!(essence(&server.complete(&warm)), essence(&server.complete(&warm)));
    let two = essence(&server.complete(&plus(&warm, json!({ "seed": 1, "n": 2 }))));
    assert_ne!(two[0], two[1]);
    assert_eq!(two[1], essence(&server.complete(&plus(&warm, json!({ "seed": 2 }))))[0]);
}

#[test]
fn a_stop_string_ends_the_text_before_itself() {
    let server = Local::plain();
    let full = server.complete(&raw());
    let stop: String = content(&full).chars().skip(6).take(3).collect();
    let cut = server.complete(&plus(&raw(), json!({ "stop": stop })));
    assert_eq!(content(&cut), content(&full).split(&stop).next().unwrap());
    assert_eq!(cut["choices"][0]["finish_reason"], "stop");
}

#[test]
fn bias_and_penalties_change_the_choice() {
    let server = Local::plain();
    let both = plus(&raw(), json!({ "logit_bias": { "0": 100, "1": 100 }, "max_tokens": 40 }));
    let plain = server.complete(&both);
    assert_eq!(content(&plain).replace('"', "!"), "!".repeat(40));
    let fair = server.complete(&plus(&both, json!({ "frequency_penalty": 2 })));
    assert!((17..=23).contains(&content(&fair).matches('!').count()), "{fair}");
    let repeating =
        server.complete(&plus(&raw(), json!({ "presence_penalty": -2, "max_tokens": 40 })));
    assert_ne!(
        essence(&repeating),
        essence(&server.complete(&plus(&raw(), json!({ "max_tokens": 40 }))))
    );
}

#[test]
fn logprobs_spell_the_content_and_rank_the_greedy_token_first() {
    let server = Local::plain();
    let reply = server.complete(&plus(&chat("Hi"), json!({ "logprobs": true, "top_logprobs": 3 })));
    let mut bytes = Vec::new();
    for token in reply["choices"][0]["logprobs"]["content"].as_array().unwrap() {
        bytes.extend(serde_json::from_value::<Vec<u8>>(token["bytes"].clone()).unwrap());
        let top = token["top_logprobs"].as_array().unwrap();
        assert_eq!((top.len(), &top[0]["logprob"]), (3, &token["logprob"]));
        assert!(top[1]["logprob"].as_f64() <= top[0]["logprob"].as_f64());
    }
    assert_eq!(String::from_utf8_lossy(&bytes), content(&reply));

    let reply = server.complete(&plus(&endless(), json!({ "logprobs": 0, "max_tokens": 3 })));
    let logprobs = &reply["choices"][0]["logprobs"];
    assert_eq!(
        (&logprobs["tokens"], &logprobs["text_offset"]),
        (&json!(["!", "!", "!"]), &json!([0, 1, 2]))
    );
}

#[test]
fn a_prediction_is_drafted_from_and_changes_nothing() {
    let sandbox = sandbox();
    let served = crate::serve(&sandbox, &["--draft=context"]);
    let body = plus(&chat("Hi"), json!({ "max_tokens": 60 }));
    let plain = served.client.complete(&body);
    let parts = json!([{ "type": "text", "text": content(&plain) }]);
    let prediction = json!({ "prediction": { "type": "content", "content": parts } });
    let predicted = served.client.complete(&plus(&body, prediction));
    assert_eq!(essence(&predicted), essence(&plain));
    let details = &predicted["usage"]["completion_tokens_details"];
    assert!(details["accepted_prediction_tokens"].as_u64().unwrap() > 0, "{details}");
}

#[test]
fn the_memo_answers_a_deterministic_repeat_without_a_pass() {
    let server = Local::with(Options::default().response_cache(2, 1 << 20));
    let first = server.complete(&chat("One"));
    let passes = server.metric("passes_total");
    let again = server.complete(&streamed(&chat("One")));
    assert_eq!((essence(&again), server.metric("passes_total")), (essence(&first), passes));
    assert_eq!(prompt_and_cached(&again).1, prompt_and_cached(&first).0);

    // Any other setting is another request, and two of them push the first one out.
    server.complete(&plus(&chat("One"), json!({ "max_tokens": 7 })));
    server.complete(&plus(&chat("One"), json!({ "stop": "x" })));
    server.complete(&chat("One"));
    assert_eq!(server.metric("response_memo_hits_total"), 1.0);

    let small = Local::with(Options::default().response_cache(32, 100));
    small.complete(&chat("One"));
    assert_eq!(small.metric("response_memo_bytes"), 0.0);
}

#[test]
fn every_metric_is_declared_and_the_manual_names_it() {
    let server = Local::plain();
    server.complete(&chat("Hi"));
    assert_eq!(server.metric("generated_tokens_total"), 8.0);
    assert_eq!(server.metric("first_token_seconds_count"), 1.0);
    let (text, mut family) = (server.get("/metrics").text(), "none");
    assert_contains(&text, "deltafin_drive_read_bytes_total{drive=\"0\",path=\"");
    for line in text.lines().filter(|line| !line.starts_with("# HELP ")) {
        if let Some(declared) = line.strip_prefix("# TYPE ") {
            family = declared.split(' ').next().unwrap();
            let name = family.strip_prefix("deltafin_").unwrap();
            assert_contains(include_str!("../../docs/reference/server.md"), &format!("`{name}`"));
        } else {
            assert!(line.starts_with(family), "{line}");
            line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        }
    }
}
