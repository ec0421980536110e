//! The key, and pages of other sites.

use deltafin_server::Options;
use deltafin_tests::{assert_contains, client::CHAT};
use serde_json::json;

use crate::{Local, chat};

#[test]
fn only_our_own_names_are_answered() {
    let server = Local::with(Options::default().allow_host("Mill.test"));
    for host in ["localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000", "mill.test:1"] {
        server.with("host", host).get("/v1/models").json();
    }
    for host in ["other.test", "localhost.other.test", "127.0.0.1.other.test:80", "a@localhost"] {
        for path in ["/", "/health", "/v1/models"] {
            assert_eq!(server.with("host", host).get(path).error(403)["code"], "host_not_allowed");
        }
    }
}

#[test]
fn another_sites_page_cannot_call_unless_it_is_allowed() {
    let server = Local::with(Options::default().allow_origin("http://localhost:3000/"));
    for origin in ["https://other.test", "null", "http://127.0.0.1:1", "http://localhost:30000"] {
        let reply = server.with("origin", origin).post(CHAT, &chat("Hi"));
        assert_eq!(reply.header("access-control-allow-origin"), "");
        assert_eq!(reply.error(403)["code"], "origin_not_allowed");
    }
    assert_eq!(server.metric("requests_total"), 0.0);
    server.with("origin", &format!("http://{}", server.address)).complete(&chat("Hi"));

    let friend = server.with("origin", "http://localhost:3000");
    let asked =
        friend.with("access-control-request-headers", "authorization").send("OPTIONS", CHAT, &[]);
    assert_eq!(
        (asked.status(), asked.header("access-control-allow-headers")),
        (200, "authorization")
    );
    let reply = friend.post(CHAT, &chat("Hi"));
    assert_eq!(
        (reply.status(), reply.header("access-control-allow-origin")),
        (200, "http://localhost:3000")
    );
}

#[test]
fn a_key_guards_everything_but_the_page_and_one_word_of_health() {
    let server = Local::with(Options::default().api_key("sesame"));
    let strangers = ["", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame"];
    for stranger in strangers.map(|value| server.with("authorization", value)) {
        assert_eq!(stranger.post(CHAT, &chat("Hi")).error(401)["code"], "invalid_api_key");
    }
    for path in ["/v1/models", "/models", "/metrics"] {
        server.get(path).error(401);
    }
    assert_eq!(server.get("/health").json(), json!({ "status": "ok" }));
    assert_contains(server.get("/").header("content-security-policy"), "default-src 'none'");

    let friend = server.with("authorization", "bearer sesame");
    friend.complete(&chat("Hi"));
    assert_eq!(friend.get("/health").json()["model"], "deltafin-kimi-k3");
}
