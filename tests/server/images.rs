//! Image parts on the three routes.

use std::io::ErrorKind;
use std::net::TcpListener;

use deltafin_tests::client::{CHAT, MESSAGES, RESPONSES};
use deltafin_tests::{assert_contains, vision};

use crate::*;

const ROUTES: [&str; 3] = [CHAT, MESSAGES, RESPONSES];

/// A part of a chat request, as `route` spells it.
fn part(route: &str, part: &Value) -> Value {
    let Some(url) = part["image_url"]["url"].as_str() else { return part.clone() };
    match (route, url.split_once(";base64,")) {
        (CHAT, _) => part.clone(),
        (RESPONSES, _) => json!({ "type": "input_image", "image_url": url, "detail": "auto" }),
        (_, Some((_, data))) => {
            json!({ "type": "image", "source": { "type": "base64", "data": data } })
        }
        (_, None) => json!({ "type": "image", "source": { "type": "url", "url": url } }),
    }
}

/// The messages of a chat request, as a body for `route`.
fn body(route: &str, messages: &Value) -> Value {
    let mut items = Vec::new();
    for message in messages.as_array().unwrap() {
        let (mut message, id) = (message.clone(), &message["tool_call_id"]);
        if let Some(parts) = message["content"].as_array_mut() {
            parts.iter_mut().for_each(|one| *one = part(route, one));
        }
        let (role, content) = (&message["role"], &message["content"]);
        let calls = message["tool_calls"].as_array().into_iter().flatten();
        match (route, role.as_str().unwrap()) {
            (MESSAGES, "tool") => items.push(json!({ "role": "user", "content": [
                { "type": "tool_result", "tool_use_id": id, "content": content },
            ]})),
            (RESPONSES, "tool") => {
                items.push(
                    json!({ "type": "function_call_output", "call_id": id, "output": content }),
                );
            }
            (MESSAGES, "assistant") => {
                let mut blocks = vec![json!({ "type": "text", "text": content })];
                blocks.extend(calls.map(|call| json!({ "type": "tool_use", "id": call["id"], "name": "look", "input": {} })));
                items.push(json!({ "role": role, "content": blocks }));
            }
            (RESPONSES, "assistant") => {
                items.push(json!({ "role": role, "content": content }));
                items.extend(calls.map(|call| json!({ "type": "function_call", "call_id": call["id"], "name": "look", "arguments": "{}" })));
            }
            _ => items.push(message.clone()),
        }
    }
    let (list, limit) = if route == RESPONSES {
        ("input", "max_output_tokens")
    } else {
        ("messages", "max_tokens")
    };
    json!({ list: items, limit: 16, "temperature": 0, "reasoning_effort": "none" })
}

fn text_of(route: &str, reply: &Value) -> Value {
    match route {
        CHAT => content(reply).into(),
        MESSAGES => reply["content"][0]["text"].clone(),
        _ => reply["output"][0]["content"][0]["text"].clone(),
    }
}

fn showing(url: &str) -> Value {
    json!([{ "role": "user", "content": [
        { "type": "text", "text": "Look:" }, { "type": "image_url", "image_url": { "url": url } },
    ]}])
}

fn data_url(bytes: &[u8]) -> String {
    deltafin_model::text::Image::new("", bytes.to_vec()).to_data_url()
}

#[test]
fn every_route_gives_the_golden_answers_with_all_caches_on() {
    let dir = vision::checkpoint();
    let model = Model::builder(&dir).threads(1).open().unwrap();
    let server = Local::on(&model, Options::default());
    for case in vision::cases().iter().filter(|case| case["pixels"] != "jpeg") {
        let messages = &case["request"]["messages"];
        for route in ROUTES {
            let reply = server.post(route, &body(route, messages)).json();
            assert_eq!(text_of(route, &reply), case["content"], "{} on {route}", case["name"]);
        }
        let count = server.post("/v1/messages/count_tokens", &body(MESSAGES, messages)).json();
        assert_eq!(count["input_tokens"], case["prompt_ids"].as_array().unwrap().len());
    }
    assert_eq!(model.images_computed(), 11, "each image once");
}

#[test]
fn a_stored_response_keeps_its_image() {
    let server = Local::with(Options::default());
    let follow_up = |name| {
        let first = body(RESPONSES, &showing(&data_url(&vision::image_bytes(name))));
        let first = server
            .post(
                RESPONSES,
                &plus(&first, json!({ "max_output_tokens": 1, "logit_bias": { "0": 100 } })),
            )
            .json();
        let next = plus(
            &body(RESPONSES, &json!([user("And?")])),
            json!({ "previous_response_id": first["id"] }),
        );
        text_of(RESPONSES, &server.post(RESPONSES, &next).json())
    };
    assert_eq!(follow_up("rgb.png"), follow_up("rgb.png"));
    assert_ne!(follow_up("rgb.png"), follow_up("rgb_twin.png"));
}

#[test]
fn a_bad_image_is_named_and_no_url_is_fetched_or_file_opened() {
    let (server, listener) = (Local::plain(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (jpeg, path) = (vision::image_bytes("photo.jpg"), vision::image_path("rgb.png"));
    for (url, problem) in [
        (format!("http://{}/a.png", listener.local_addr().unwrap()), "no URL is fetched"),
        (format!("file://{path}"), "no URL is fetched"),
        (path, "no URL is fetched"),
        (data_url(&jpeg[..jpeg.len() - 100]), "cut short"),
        (data_url(b"\0\0\0\x18ftypmp42"), "if it is a video"),
        ("data:image/png;base64,?".into(), "not base64"),
    ] {
        for route in ROUTES {
            let error = server.post(route, &body(route, &showing(&url))).error(400);
            assert_contains(message(&error), "[0].content[1] is ");
            assert_contains(message(&error), problem);
        }
    }
    let video = json!([{ "role": "user", "content": [{ "type": "video_url" }] }]);
    for route in ROUTES {
        let error = server.post(route, &body(route, &video)).error(400);
        assert_contains(message(&error), "[0].content[0] is a video");
    }
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_model_without_a_tower_says_so_except_in_a_tools_result() {
    let model = Model::builder(fixture("tiny-granite-moe")).threads(1).open().unwrap();
    let server = Local::on(&model, Options::default());
    let [own, result] =
        ["one_image", "tool_result"].map(|name| vision::case(name)["request"]["messages"].take());
    for route in ROUTES {
        assert_contains(
            message(&server.post(route, &body(route, &own)).error(400)),
            "no vision tower",
        );
        assert_eq!(server.post(route, &body(route, &result)).status(), 200);
    }
}

#[test]
fn images_beyond_the_context_are_refused_with_both_counts_and_can_be_bounded() {
    let sandbox = sandbox();
    let config = sandbox.copy_fixture("tiny-k3", "short").join("config.json");
    std::fs::write(&config, std::fs::read_to_string(&config).unwrap().replace("1048576", "100"))
        .unwrap();
    let start = |flags: &[&str]| {
        Served::start(sandbox.command(&["serve", "--port=0", "--model=short"]).args(flags))
    };
    let request = body(MESSAGES, &showing(&data_url(&vision::image_bytes("large.png"))));
    let server = start(&[]);
    let count = server.client.post("/v1/messages/count_tokens", &request).json();
    let counts = format!("prompt is too long: {} tokens > 100 maximum", count["input_tokens"]);
    assert_contains(message(&server.client.post(MESSAGES, &request).error(400)), &counts);

    let server = start(&["--image-tokens=8"]);
    assert_eq!(server.client.post(MESSAGES, &request).json()["type"], "message");
    assert_contains(&server.terminate(), "prompt tokens, 8 of them for images");
}
