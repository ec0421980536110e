//! No request takes more than ten times its size to parse or refuse. This counts the bytes that are
//! allocated, so it is a program of its own with a single test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::{body::Body, http::Request};
use deltafin_engine::Engine;
use deltafin_model::Model;
use deltafin_server::{Options, Server};
use deltafin_tests::{
    Sandbox,
    client::{CHAT, MESSAGES, RESPONSES},
};
use tower::ServiceExt;

struct Counting;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// What the system's allocator takes for a block, with its header and rounding.
fn cost(size: usize) -> usize {
    (size + 8).next_multiple_of(16).max(32)
}

fn take(size: usize) {
    PEAK.fetch_max(HELD.fetch_add(cost(size), Relaxed) + cost(size), Relaxed);
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        take(layout.size());
        // SAFETY: the caller's promises are those that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.fetch_sub(cost(layout.size()), Relaxed);
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        HELD.fetch_sub(cost(layout.size()), Relaxed);
        take(size);
        // SAFETY: as in `alloc`.
        unsafe { System.realloc(block, layout, size) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const BYTES: usize = 3 << 20;

/// A list of about [`BYTES`], in which `#` stands for an item's number.
fn many(item: &str) -> String {
    let count = BYTES / (item.replace('#', "12345").len() + 1);
    (0..count).map(|n| item.replace('#', &format!("{n:x}"))).collect::<Vec<_>>().join(",")
}

fn chat_bodies() -> Vec<(&'static str, String)> {
    // Long enough to be refused, whatever else the request has.
    let user = format!(r#"{{"role":"user","content":"{}"}}"#, "mill ".repeat(200));
    let with = |field: String| format!(r#"{{"messages":[{user}],{field}}}"#);
    let message = |message: String| format!(r#"{{"messages":[{message},{user}]}}"#);
    let call = |arguments: String| {
        let function = format!(r#"{{"name":"f","arguments":{arguments}}}"#);
        message(format!(r#"{{"role":"assistant","tool_calls":[{{"function":{function}}}]}}"#))
    };
    let text = |source: String| serde_json::to_string(&source).unwrap();
    let tool = |x: String| with(format!(r#""tools":[{{"function":{{"name":"f","x":{x}}}}}]"#));
    let schema =
        |x| format!(r#"{{"type":"json_schema","json_schema":{{"schema":{{"enum":{x}}}}}}}"#);
    let (keys, numbers) = (format!("{{{}}}", many(r##""#":0"##)), format!("[{}]", many("0")));
    vec![
        ("unknown keys", with(many(r##""#":0"##))),
        ("one key repeated", with(many(r#""":0"#))),
        ("escaped keys", with(many(r#""\n":0"#))),
        ("an unknown array", with(format!(r#""x":{numbers}"#))),
        ("arguments in a string", call(text(keys.clone()))),
        ("an array in a string", call(text(format!(r#"{{"a":{numbers}}}"#)))),
        ("arguments as an object", call(keys.clone())),
        ("a tool with many keys", tool(keys)),
        ("a tool with many numbers", tool(numbers.clone())),
        ("numbers that grow", tool(format!("[{}]", many("1e15")))),
        ("many tools", with(format!(r#""tools":[{}]"#, many(r##"{"function":{"name":"#"}}"##)))),
        ("empty tools", with(format!(r#""tools":[{}]"#, many("{}")))),
        ("a schema", with(format!(r#""response_format":{}"#, schema(numbers)))),
        ("stop strings", with(format!(r#""stop":[{}]"#, many(r#""""#)))),
        ("biases", with(format!(r#""logit_bias":{{{}}}"#, many(r#""1":0"#)))),
        (
            "calls",
            message(format!(
                r#"{{"role":"assistant","tool_calls":[{}]}}"#,
                many(r#"{"function":{"name":""}}"#)
            )),
        ),
        ("messages", message(many(r#"{"role":"user","content":"a mill by the river bank"}"#))),
        ("words", message(format!(r#"{{"role":"user","content":"{}"}}"#, many(" the mill")))),
        ("a name", message(format!(r#"{{"role":"user","name":"{}"}}"#, "&".repeat(BYTES)))),
    ]
}

/// Each route, with the name and the text of a body.
fn bodies() -> Vec<(&'static str, &'static str, String)> {
    let user = format!(r#"{{"role":"user","content":"{}"}}"#, "mill ".repeat(200));
    let blocks = |role: &str, block: &str| {
        format!(r#"{{"messages":[{{"role":"{role}","content":[{}]}},{user}]}}"#, many(block))
    };
    let items = |item: &str| format!(r#"{{"input":[{},{user}]}}"#, many(item));
    let tools =
        |prompt: &str, tools: String| format!(r#"{{"{prompt}":[{user}],"tools":[{tools}]}}"#);
    let schema = format!(r#"{{"enum":[{}]}}"#, many("0"));
    let large = format!(r#"{{"type":"function","name":"f","parameters":{schema}}}"#);
    let others = [
        (
            MESSAGES,
            "images",
            blocks("user", r#"{"type":"image","source":{"type":"base64","data":""}}"#),
        ),
        (
            RESPONSES,
            "images",
            items(
                r#"{"role":"user","content":[{"type":"input_image","image_url":"data:;base64,"}]}"#,
            ),
        ),
        (
            MESSAGES,
            "results",
            blocks("user", r#"{"type":"tool_result","tool_use_id":"","content":""}"#),
        ),
        (
            MESSAGES,
            "uses",
            blocks("assistant", r#"{"type":"tool_use","id":"","name":"","input":{}}"#),
        ),
        (MESSAGES, "many tools", tools("messages", many(r##"{"name":"#"}"##))),
        (
            MESSAGES,
            "a large tool",
            tools("messages", format!(r#"{{"name":"f","input_schema":{schema}}}"#)),
        ),
        (RESPONSES, "items", items(r#"{"role":"user"}"#)),
        (RESPONSES, "thoughts", items(r#"{"type":"reasoning"}"#)),
        (RESPONSES, "a large tool", tools("input", large)),
    ];
    chat_bodies().into_iter().map(|(name, body)| (CHAT, name, body)).chain(others).collect()
}

#[tokio::test]
async fn no_body_takes_ten_times_its_size() {
    let sandbox = Sandbox::new("");
    let mut too_large = Vec::new();
    // Tokenising with a template has a fixed cost besides, which the manual states.
    for (model, fixed) in [("tiny-k3", 0), ("tiny-granite-moe", 16 << 20)] {
        let dir = sandbox.copy_fixture(model, model);
        let config = std::fs::read_to_string(dir.join("config.json")).unwrap();
        std::fs::write(
            dir.join("config.json"),
            config.replace("1048576", "100").replace("131072", "100"),
        )
        .unwrap();
        let engine = Engine::builder(&Model::open(dir).unwrap()).start().unwrap();
        let router = Server::new(engine, Options::default()).unwrap().router();
        let renders =
            |name: &str| name.contains("string") || ["calls", "words", "a name"].contains(&name);
        for (route, name, body) in
            bodies().into_iter().filter(|(_, name, _)| fixed == 0 || renders(name))
        {
            let (size, request) =
                (body.len(), Request::post(route).body(Body::from(body)).unwrap());
            let before = HELD.load(Relaxed) - size;
            PEAK.store(0, Relaxed);
            assert_eq!(
                router.clone().oneshot(request).await.unwrap().status(),
                400,
                "{model}, {name}"
            );
            // The server drops the client's copy of the body once it has its own.
            let times = (PEAK.load(Relaxed) - before).saturating_sub(fixed) as f64 / size as f64;
            println!("{model}, {name}: {times:.1} times {size} bytes");
            too_large.extend((times > 10.0).then_some((model, name)));
        }
    }
    assert!(too_large.is_empty(), "{too_large:?}");
}
