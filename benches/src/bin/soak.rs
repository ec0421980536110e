//! Sends a server on tiny K3 a mix of good, bad and abandoned requests, and prints JSON about it.
//!
//! A reply that differs from the one that its request gets alone, or that hangs, is a panic.

use std::{
    io::{BufRead, Write},
    net::TcpStream,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use clap::Parser;
use deltafin_tests::{
    Sandbox,
    client::{CHAT, Client, Served, TEXT, add_up, essence, route},
    fixture,
};
use serde_json::{Value, json};

const CLIENTS: usize = 8;
const PHASES: usize = 5;
/// Small enough for requests to be refused, and for the caches to fill early and then evict.
const FLAGS: [&str; 3] = ["--queue=5", "--prefix-cache=16M", "--prefix-cache-disk=32M"];
const ALONE: [&str; 4] =
    ["--prefix-cache=0", "--prefix-cache-disk=0", "--response-memo-entries=0", "--draft=off"];

#[derive(Parser)]
struct Args {
    /// The `deltafin` program
    program: PathBuf,
    #[arg(long, default_value_t = 1000)]
    requests: usize,
}

enum Job {
    /// A body, and the essence of the reply that it got alone.
    Good(Value, Value),
    /// Leaves after so many lines of the stream.
    Abandoned(Value, usize),
    /// Leaves in the middle of the body.
    Unfinished,
    Bad(Vec<u8>),
}

fn main() {
    let args = Args::parse();
    let sandbox = Sandbox::new(std::path::absolute(args.program).unwrap());
    let serve = |flags: &[&str]| {
        let args = ["serve", "--port=0", "--threads=1", "--model", &fixture("tiny-k3")];
        Served::start(sandbox.command(&args).args(flags))
    };
    let jobs = plan(&serve(&ALONE).client, args.requests);
    let served = serve(&FLAGS);
    let phases = jobs.chunks(jobs.len().div_ceil(PHASES)).map(|jobs| phase(&served, jobs));
    println!(
        "{}",
        json!({ "clients": CLIENTS, "flags": FLAGS, "phases": Value::from_iter(phases) })
    );
    assert_eq!(served.client.metric("requests_failed_total"), 0.0);
    served.terminate();
}

/// A number below `bound` that depends only on the arguments: SplitMix64's mixer.
fn draw(job: usize, purpose: u64, bound: usize) -> usize {
    let z = (job as u64 * 16 + purpose + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((z ^ z >> 31) % bound as u64) as usize
}

fn plan(alone: &Client, count: usize) -> Vec<Job> {
    // Requests with the messages that would continue their conversations.
    let mut earlier: Vec<(Value, Vec<Value>)> = Vec::new();
    let job = |job| {
        let recent = earlier.iter().rev().nth(draw(job, 0, 20));
        let mut body = match (draw(job, 1, 10), recent) {
            (0, Some((body, _))) => body.clone(),
            (1..=3, Some((_, history))) if history.len() < 6 => request(job, history.clone()),
            _ => request(job, Vec::new()),
        };
        match draw(job, 2, 20) {
            0..=1 => Job::Bad(bad_body(job, &body)),
            2 => Job::Unfinished,
            3..=5 => Job::Abandoned(body, draw(job, 3, 40)),
            _ => {
                let reply = alone.complete(&body);
                let mut history = body["messages"].as_array().cloned().unwrap_or_default();
                history.extend(reply["choices"][0].get("message").cloned());
                earlier.push((body.clone(), history));
                body["stream"] = (draw(job, 4, 2) == 0).into();
                Job::Good(body, essence(&reply))
            }
        }
    };
    (0..count).map(job).collect()
}

fn request(job: usize, mut messages: Vec<Value>) -> Value {
    let text = format!("Question {job}: {}", "why the mill? ".repeat(draw(job, 5, 3)));
    if messages.is_empty() {
        let system = format!("You are guide {} of the river. ", draw(job, 6, 4)).repeat(2);
        messages.push(json!({ "role": "system", "content": system }));
    }
    messages.push(json!({ "role": "user", "content": text }));
    let schema = json!({
        "type": "object", "properties": { "windy": { "type": "boolean" } },
        "required": ["windy"], "additionalProperties": false,
    });
    let tool =
        json!({ "type": "function", "function": { "name": "report", "parameters": schema } });
    let more = match draw(job, 7, 12) {
        0 | 5 | 6 => {
            return json!({ "prompt": text, "max_tokens": 16, "logprobs": 2, "stop": "ing" });
        }
        1 => json!({ "reasoning_effort": "low", "thinking_budget": 4, "max_tokens": 24 }),
        2 => json!({ "temperature": 1, "seed": job, "n": 2, "frequency_penalty": 0.5 }),
        3 => json!({ "tools": [tool], "tool_choice": "required", "max_tokens": 80 }),
        4 => {
            json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } })
        }
        _ => json!({ "logprobs": true }),
    };
    let mut body = json!({ "messages": messages, "reasoning_effort": "none", "max_tokens": 12 });
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn bad_body(job: usize, good: &Value) -> Vec<u8> {
    let good = good.to_string().into_bytes();
    match draw(job, 8, 5) {
        0 => good[..draw(job, 9, good.len())].to_vec(),
        1 => [b"\xff", &good[..]].concat(),
        2 => [&br#"{"top_p":2,"#[..], &good[1..]].concat(),
        3 => "[".repeat(1 << 20).into_bytes(),
        _ => format!(r#"{{"messages":[{}0]}}"#, "0,".repeat(3 << 20)).into_bytes(),
    }
}

fn phase(served: &Served, jobs: &[Job]) -> Value {
    let (next, refusals, began) = (AtomicUsize::new(0), AtomicUsize::new(0), Instant::now());
    thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(|| {
                while let Some(job) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
                    while !attempt(&served.client, job) {
                        refusals.fetch_add(1, Ordering::Relaxed);
                        thread::sleep(Duration::from_millis(200));
                    }
                }
            });
        }
    });
    served.client.wait_until_idle();
    let ps = Command::new("ps").args(["-o", "rss=", "-p", &served.id().to_string()]).output();
    let kib: f64 = String::from_utf8(ps.unwrap().stdout).unwrap().trim().parse().unwrap();
    let count = |is: fn(&Job) -> bool| jobs.iter().filter(|job| is(job)).count();
    json!({
        "requests": jobs.len(),
        "compared": count(|job| matches!(job, Job::Good(..))),
        "abandoned": count(|job| matches!(job, Job::Abandoned(..) | Job::Unfinished)),
        "bad": count(|job| matches!(job, Job::Bad(_))),
        "refusals": refusals.into_inner(),
        "seconds": began.elapsed().as_secs_f64(),
        "resident_mib": kib / 1024.0,
    })
}

/// False if the queue was full.
fn attempt(client: &Client, job: &Job) -> bool {
    match job {
        Job::Good(body, alone) => {
            let reply = match client.post(route(body), body) {
                reply if reply.status() == 429 => return false,
                reply if body["stream"] == true => add_up(&reply.chunks()),
                reply => reply.json(),
            };
            assert_eq!(&essence(&reply), alone, "{body}");
        }
        Job::Abandoned(body, lines) => {
            let mut body = body.clone();
            body["stream"] = true.into();
            let reply = client.post(route(&body), &body);
            if reply.status() == 429 {
                return false;
            }
            assert_eq!(reply.status(), 200);
            reply.reader().lines().take(*lines).for_each(|line| drop(line.unwrap()));
        }
        Job::Unfinished => {
            let mut socket = TcpStream::connect(client.address).unwrap();
            write!(socket, "POST {TEXT} HTTP/1.1\r\ncontent-length: 99\r\n\r\n{{").unwrap();
        }
        Job::Bad(body) => drop(client.send("POST", CHAT, body).error(400)),
    }
    true
}
