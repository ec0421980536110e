//! The router inside another application, and the `deltafin-server` binary.

use axum::{Router, body::Body, http::Request};
use deltafin_engine::Engine;
use deltafin_model::Model;
use deltafin_server::{Options, Server};
use deltafin_tests::{
    Sandbox, assert_contains,
    client::{Served, essence},
    fixture, tiny_k31,
};
use http_body_util::BodyExt;
use serde_json::json;
use tower::ServiceExt;

#[tokio::test]
async fn a_mounted_router_and_the_binary_give_the_same_answer() {
    let body = json!({ "prompt": "The river", "max_tokens": 4 });
    let engine = Engine::builder(&Model::open(fixture("tiny-k3")).unwrap()).start().unwrap();
    let router = Server::new(engine, Options::default()).unwrap().router();
    let request = Request::post("/llm/v1/completions").body(Body::from(body.to_string())).unwrap();
    let reply = Router::new().nest("/llm", router).oneshot(request).await.unwrap();
    let reply = reply.into_body().collect().await.unwrap().to_bytes();

    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_deltafin-server"));
    let served = Served::start(&mut sandbox.command(&["--port=0", "--model", &fixture("tiny-k3")]));
    let mounted = serde_json::from_slice(&reply).unwrap();
    assert_eq!(essence(&served.client.complete(&body)), essence(&mounted));
    assert_contains(&served.terminate(), "deltafin-kimi-k3");
}

#[test]
fn kimi_k31_has_its_own_model_id() {
    let (sandbox, model) = (Sandbox::new(env!("CARGO_BIN_EXE_deltafin-server")), tiny_k31());
    let args = ["--port=0", "--model", model.path().to_str().unwrap()];
    let served = Served::start(&mut sandbox.command(&args));
    assert_eq!(served.client.get("/v1/models").json()["data"][0]["id"], "deltafin-kimi-k3.1");
}
