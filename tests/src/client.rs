//! A running server, and a blocking client for it.

use std::{
    io::{BufRead, BufReader, Read},
    net::SocketAddr,
    process::{Child, Command, Stdio},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use ureq::{Agent, Body, http};

/// The route for chats.
pub const CHAT: &str = "/v1/chat/completions";
/// The route for Anthropic's Messages.
pub const MESSAGES: &str = "/v1/messages";
/// The route for OpenAI's Responses.
pub const RESPONSES: &str = "/v1/responses";
/// The route for raw prompts.
pub const TEXT: &str = "/v1/completions";

/// Only something that hangs takes so long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `holds` is true.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "waited in vain");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A server's process, which is killed when this is dropped.
pub struct Served {
    /// A client for it, on the loopback address.
    pub client: Client,
    child: Child,
    log: Option<JoinHandle<String>>,
}

impl Served {
    /// Starts `command`, and waits until it says where it serves.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stderr, mut log) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        let mut address: SocketAddr = loop {
            assert!(stderr.read_line(&mut log).unwrap() > 0, "the server ended:\n{log}");
            if let Some((_, rest)) = log.split_once(" at http://") {
                break rest.split('/').next().unwrap().parse().unwrap();
            }
        };
        address.set_ip([127, 0, 0, 1].into());
        let log = thread::spawn(move || {
            stderr.read_to_string(&mut log).unwrap();
            log
        });
        Self { client: Client::new(address), child, log: Some(log) }
    }

    /// The process's id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends SIGTERM. Fails unless the server then ends well, and returns what it logged.
    pub fn terminate(mut self) -> String {
        let kill = format!("kill -TERM {}", self.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        eventually(|| self.child.try_wait().unwrap().is_some());
        let log = self.log.take().unwrap().join().unwrap();
        assert!(self.child.wait().unwrap().success(), "{log}");
        log
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Calls one server. Every request has a connection of its own.
#[derive(Clone)]
pub struct Client {
    /// Where the server listens.
    pub address: SocketAddr,
    agent: Agent,
    headers: Vec<(String, String)>,
}

impl Client {
    /// A client for the server at `address`.
    pub fn new(address: SocketAddr) -> Self {
        let config = Agent::config_builder().http_status_as_error(false).proxy(None);
        let config = config.max_idle_connections(0).timeout_global(Some(PATIENCE));
        Self { address, agent: config.build().into(), headers: Vec::new() }
    }

    /// A client that also sends this header.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name.into(), value.into()));
        client
    }

    /// Returns once the reply's headers have come.
    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> Reply {
        let request = http::Request::builder().uri(format!("http://{}{path}", self.address));
        let request = self.headers.iter().fold(request, |r, (name, value)| r.header(name, value));
        let reply = match request.method(method) {
            request if method == "POST" => self.agent.run(request.body(body).unwrap()),
            request => self.agent.run(request.body(()).unwrap()),
        };
        Reply(reply.unwrap())
    }

    /// A GET request.
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[])
    }

    /// A POST request with a JSON body.
    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.send("POST", path, body.to_string().as_bytes())
    }

    /// The reply to a chat or a raw prompt, which must succeed. A stream is added up.
    #[track_caller]
    pub fn complete(&self, body: &Value) -> Value {
        let reply = self.post(route(body), body);
        if body["stream"] == true { add_up(&reply.chunks()) } else { reply.json() }
    }

    /// The value of the metric `deltafin_NAME`.
    pub fn metric(&self, name: &str) -> f64 {
        let (text, start) = (self.get("/metrics").text(), format!("deltafin_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&start)).expect(name).parse().unwrap()
    }

    /// Waits until the engine holds no request.
    pub fn wait_until_idle(&self) {
        eventually(|| {
            let health: Value = serde_json::from_str(&self.get("/health").text()).unwrap();
            ["waiting", "prefilling", "decoding"].iter().all(|phase| health[phase] == 0)
        });
    }
}

/// The route that takes this body.
pub fn route(body: &Value) -> &'static str {
    if body.get("prompt").is_some() { TEXT } else { CHAT }
}

/// A reply whose body is still to be read. Dropping it closes the connection.
pub struct Reply(http::Response<Body>);

impl Reply {
    /// The status code.
    pub fn status(&self) -> u16 {
        self.0.status().as_u16()
    }

    /// A header, or nothing if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.0.headers().get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// The body as it arrives.
    pub fn reader(self) -> impl BufRead + Send {
        BufReader::new(self.0.into_body().into_reader())
    }

    /// The whole body.
    pub fn text(self) -> String {
        std::io::read_to_string(self.reader()).unwrap()
    }

    /// The JSON of a reply that must have succeeded.
    #[track_caller]
    pub fn json(self) -> Value {
        self.expect(200)
    }

    /// The `error` member of a reply that must have this status.
    #[track_caller]
    pub fn error(self, status: u16) -> Value {
        let error = self.expect(status)["error"].take();
        assert!(error["message"].as_str().unwrap().contains("; "), "no remedy in {error}");
        error
    }

    /// The chunks of a stream that must have succeeded.
    #[track_caller]
    pub fn chunks(self) -> Vec<Value> {
        let (kind, text) = (self.header("content-type").to_owned(), self.text());
        assert_eq!(kind, "text/event-stream", "{text}");
        let events = text.strip_suffix("data: [DONE]\n\n").expect(&text);
        let data = events.split("\n\n").filter_map(|event| event.strip_prefix("data: "));
        data.map(|chunk| serde_json::from_str(chunk).unwrap()).collect()
    }

    /// The data of a stream whose events have names, each of which its `type` must repeat.
    #[track_caller]
    pub fn events(self) -> Vec<Value> {
        let (kind, text) = (self.header("content-type").to_owned(), self.text());
        assert_eq!(kind, "text/event-stream", "{text}");
        let event = |event: &str| {
            let (name, data) =
                event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
            assert!(!data.contains('\n'), "{event}");
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(data["type"], name);
            data
        };
        text.split_terminator("\n\n").filter(|event| !event.starts_with(':')).map(event).collect()
    }

    #[track_caller]
    fn expect(self, status: u16) -> Value {
        let (found, text) = (self.status(), self.text());
        assert_eq!(found, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }
}

/// A stream as a whole reply: strings and arrays are joined, as clients do.
pub fn add_up(chunks: &[Value]) -> Value {
    fn join(sum: &mut Value, more: &Value) {
        match (sum, more) {
            (_, Value::Null) => {}
            (Value::String(sum), Value::String(more)) => *sum += more,
            (Value::Array(sum), Value::Array(more)) => {
                for item in more {
                    // A piece of a call has that call's index.
                    match item["index"].as_u64().and_then(|index| sum.get_mut(index as usize)) {
                        Some(call) => join(call, item),
                        None => sum.push(item.clone()),
                    }
                }
            }
            (sum @ Value::Object(_), Value::Object(more)) => {
                more.iter().for_each(|(name, value)| join(&mut sum[name], value));
            }
            (sum, more) => *sum = more.clone(),
        }
    }
    let mut choices = Vec::new();
    for choice in chunks.iter().flat_map(|chunk| chunk["choices"].as_array().unwrap()) {
        let index = choice["index"].as_u64().unwrap() as usize;
        choices.resize(choices.len().max(index + 1), json!({}));
        assert!(choices[index]["finish_reason"].is_null(), "a chunk follows the choice's end");
        join(&mut choices[index], choice);
    }
    choices.iter_mut().for_each(|choice| choice["message"] = choice["delta"].take());
    json!({ "choices": choices, "usage": chunks.last().unwrap()["usage"] })
}

/// What must be the same in every reply to a deterministic request, streamed or whole.
pub fn essence(reply: &Value) -> Value {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let choice = |choice: &Value| {
        let calls = choice["message"]["tool_calls"].as_array().into_iter().flatten();
        json!({
            "content": text(&choice["message"]["content"]) + &text(&choice["text"]),
            "reasoning": text(&choice["message"]["reasoning_content"]),
            "calls": Value::from_iter(calls.map(|call| call["function"].clone())),
            "logprobs": choice["logprobs"],
            "finish_reason": choice["finish_reason"],
        })
    };
    reply["choices"].as_array().unwrap().iter().map(choice).collect()
}
