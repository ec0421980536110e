//! Clients that send too much, too slowly, or not at all.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

use deltafin_server::Options;
use deltafin_tests::{
    assert_contains,
    client::{CHAT, Client, PATIENCE, Served, TEXT, eventually},
    fixture, limit_descriptors,
};
use serde_json::json;

use crate::{Local, chat, endless, plus, sandbox, streamed};

fn open(server: &Client, start: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(start.as_bytes()).unwrap();
    socket
}

fn announce(server: &Client, bytes: usize) -> TcpStream {
    open(server, &format!("POST {TEXT} HTTP/1.1\r\ncontent-length: {bytes}\r\n\r\n"))
}

/// What comes until the server closes the connection.
fn rest(socket: TcpStream) -> String {
    std::io::read_to_string(socket).unwrap()
}

fn impatient() -> Local {
    Local::with(Options::default().client_timeout(Duration::from_secs(1)))
}

#[test]
fn a_body_beyond_the_limit_is_refused_whether_announced_sent_or_chunked() {
    let default = Local::plain();
    assert_contains(&rest(announce(&default, (128 << 20) + 1)), "larger than 134217728 bytes");

    let server = Local::with(Options::default().max_request_bytes(1000));
    assert_eq!(
        server.send("POST", TEXT, &vec![b' '; 8 << 20]).error(413)["code"],
        "request_too_large"
    );
    let head = format!("POST {TEXT} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n");
    let chunks = format!("200\r\n{}\r\n", " ".repeat(0x200)).repeat(2);
    assert_contains(&rest(open(&server, &(head + &chunks))), "HTTP/1.1 413");
    server.send("POST", CHAT, format!("{:1000}", chat("Hi").to_string()).as_bytes()).json();
}

#[test]
fn large_bodies_share_a_budget_that_small_ones_do_not_need() {
    const LIMIT: usize = 4 << 20;
    let options = Options::default().max_request_bytes(LIMIT).client_timeout(PATIENCE);
    let server = Local::with(options);
    let unfinished = [(); 2].map(|()| {
        let mut socket = announce(&server, LIMIT);
        socket.write_all(&vec![b' '; LIMIT - 1]).unwrap();
        socket
    });
    // Announcing takes no room, so this cannot push the other two out while they arrive.
    let is_refused = || {
        let head = format!(
            "POST {TEXT} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {LIMIT}\r\n\r\n"
        );
        let mut status = [0; 12];
        open(&server, &head).read_exact(&mut status).unwrap();
        &status == b"HTTP/1.1 429"
    };
    eventually(is_refused);
    server.complete(&chat("Hi"));
    drop(unfinished);
    eventually(|| !is_refused());
}

#[test]
fn stalled_headers_and_bodies_are_cut_off_and_so_are_huge_headers() {
    let server = impatient();
    let (silent, half, body) = (open(&server, ""), open(&server, "GET / HT"), announce(&server, 9));
    assert_eq!((rest(silent), rest(half)), (String::new(), String::new()));
    assert_contains(&rest(body), "HTTP/1.1 408");
    let huge = format!("GET / HTTP/1.1\r\nx: {}\r\n\r\n", "a".repeat(200_000));
    assert_contains(&rest(open(&Local::plain(), &huge)), "HTTP/1.1 431");
}

#[test]
fn a_body_that_only_trickles_is_cut_off() {
    let server = impatient();
    let socket = announce(&server, 100_000);
    let mut writer = socket.try_clone().unwrap();
    thread::spawn(move || {
        while writer.write_all(b" ").is_ok() {
            thread::sleep(Duration::from_millis(50));
        }
    });
    assert_contains(&rest(socket), "too slowly");
}

#[test]
fn a_client_that_stops_reading_is_dropped() {
    // The name is in every chunk, and a long one fills the socket's buffers in a few tokens.
    let options = Options::default().model_id("m".repeat(1 << 20));
    let server = Local::with(options.client_timeout(Duration::from_secs(1)));
    let body = streamed(&plus(&endless(), json!({ "logprobs": 1 }))).to_string();
    let _deaf = open(
        &server,
        &format!("POST {TEXT} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len()),
    );
    eventually(|| server.engine.status().cancelled == 1);
}

#[test]
fn connections_beyond_the_limit_are_turned_away_until_one_closes() {
    let server = Local::with(Options::default().max_connections(2).client_timeout(PATIENCE));
    let held = [open(&server, ""), open(&server, "")];
    assert_contains(&rest(open(&server, "")), "too_many_connections");
    drop(held);
    eventually(|| {
        let mut status = [0; 12];
        let _ = open(&server, "GET /health HTTP/1.1\r\n\r\n").read_exact(&mut status);
        &status == b"HTTP/1.1 200"
    });
}

#[test]
fn connections_go_beyond_the_soft_limit_on_files_and_stop_short_of_the_hard_one() {
    let (sandbox, model) = (sandbox(), fixture("tiny-k3"));
    let mut command = sandbox.command(&["serve", "--port=0", "--threads=1", "--model", &model]);
    limit_descriptors(&mut command, 48, 128 + 50);
    let served = Served::start(&mut command);
    let mut held: Vec<_> = (0..49).map(|_| open(&served.client, "")).collect();
    held.push(open(&served.client, "GET /health HTTP/1.1\r\n\r\n"));
    let mut status = [0; 12];
    held[49].read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    assert_contains(&rest(open(&served.client, "")), "too_many_connections");
}
