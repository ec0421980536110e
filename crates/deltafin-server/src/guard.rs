//! Who may call: the key, and the checks that keep other sites' pages out.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{
    Options,
    refusal::{Refusal, excerpt},
    server::Shared,
};

pub(crate) async fn key(
    State(server): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Response {
    if has_key(&server.options, request.headers()) {
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong; send the header `Authorization: Bearer KEY`";
    Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response()
}

/// True too if no key is needed.
pub(crate) fn has_key(options: &Options, headers: &HeaderMap) -> bool {
    let Some(key) = &options.api_key else { return true };
    let given = headers.get(header::AUTHORIZATION).and_then(|v| v.to_str().ok()?.split_once(' '));
    // Digests have one length, so the time taken tells nothing of the key's.
    given.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer")
            && Sha256::digest(given.trim())[..].ct_eq(&Sha256::digest(key)[..]).into()
    })
}

/// A page of another site names that site in `Origin`. If the site has pointed its own name at this
/// machine, the origin looks like ours, and `Host` gives it away.
pub(crate) async fn browsers(
    State(server): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match admit(&server.options, request.headers()) {
        Err(refusal) => refusal.into_response(),
        Ok(None) => next.run(request).await,
        Ok(Some(origin)) => {
            let mut response = match *request.method() {
                Method::OPTIONS => preflight(request.headers()),
                _ => next.run(request).await,
            };
            response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            response
        }
    };
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// The origin, if it is another site that has been allowed.
fn admit(options: &Options, headers: &HeaderMap) -> Result<Option<HeaderValue>, Refusal> {
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).to_lowercase();
    let host = headers.get(header::HOST).map(text);
    if let Some(host) = host.as_ref().filter(|host| !is_ours(options, host)) {
        let message = format!(
            "this server does not answer to the name {:?}; use its address, or start it with \
             `--allow-host NAME`",
            excerpt(host)
        );
        return Err(Refusal::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
    }
    let Some(value) = headers.get(header::ORIGIN) else { return Ok(None) };
    let origin = text(value);
    if options.origins.iter().any(|allowed| allowed.eq_ignore_ascii_case(&origin)) {
        return Ok(Some(value.clone()));
    }
    let site = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
    if site.is_some() && site == host.as_deref() {
        return Ok(None);
    }
    let message = format!(
        "pages from {:?} may not call this server; if that is yours, start the server with \
         `--allow-origin ORIGIN`",
        excerpt(&origin)
    );
    Err(Refusal::new(StatusCode::FORBIDDEN, "origin_not_allowed", message))
}

/// Nobody else can point `localhost` or an address at this machine.
fn is_ours(options: &Options, host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host();
    let is_allowed = |allowed: &String| allowed == "*" || allowed.eq_ignore_ascii_case(name);
    !host.contains('@')
        && (name == "localhost"
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || options.hosts.iter().any(is_allowed))
}

fn preflight(asked: &HeaderMap) -> Response {
    let methods = [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")];
    let headers = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    let headers = headers.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    (StatusCode::NO_CONTENT, methods, headers, ()).into_response()
}
