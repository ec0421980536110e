//! The connection to one hub: who gets the token, and what each status means.

mod address;
mod cache;
mod download;
mod range;
mod repo;
mod retry;

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ureq::http::{HeaderValue, Response, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

pub use self::cache::Cache;
pub use self::range::RangeReader;
pub use self::repo::Repo;
use self::retry::{Backoff, Failure, reset_seconds};
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 8;

/// Settings for a [`Hub`].
#[derive(Clone)]
#[must_use]
pub struct HubBuilder {
    endpoint: String,
    token: Option<String>,
    token_source: String,
    mirror: Option<(String, String)>,
    stall_timeout: Duration,
    retries: u32,
    first_pause: Duration,
}

impl HubBuilder {
    /// The hub's address; `https://huggingface.co` by default.
    pub fn endpoint(mut self, endpoint: impl Into<String>) -> Self {
        self.endpoint = endpoint.into();
        self
    }

    /// An access token. It goes to the endpoint's own scheme, host and port, and nowhere else.
    pub fn token(mut self, token: Option<String>) -> Self {
        self.token = token;
        self
    }

    /// The file or variable that the token came from, which is named if the hub refuses it.
    pub fn token_source(mut self, source: impl Into<String>) -> Self {
        self.token_source = source.into();
        self
    }

    /// Takes the content of the repository `id` from the folder at `url`. The list of its files,
    /// and their hashes, still come from the hub.
    pub fn mirror(mut self, id: &str, url: &str) -> Self {
        self.mirror = Some((id.into(), url.trim_end_matches('/').into()));
        self
    }

    /// How long a connection may stay silent before it is replaced; 30 seconds by default.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = timeout.clamp(Duration::from_millis(1), Duration::from_secs(3600));
        self
    }

    /// How often a request is repeated while no byte arrives, and the first pause, which doubles up
    /// to a minute. The default sits out about a quarter of an hour without a connection.
    pub fn retries(mut self, retries: u32, first_pause: Duration) -> Self {
        (self.retries, self.first_pause) = (retries, first_pause);
        self
    }

    /// Checks the settings. Nothing is sent yet.
    pub fn build(self) -> Result<Hub> {
        let endpoint = self.endpoint.trim().trim_end_matches('/').to_owned();
        // The address is not repeated in the message, since it may hold a password.
        let origin =
            address::parse(&endpoint).filter(|url| url.query().is_none()).ok_or_else(|| {
                Error::Invalid(
                    "the hub's address is unusable; set HF_ENDPOINT to one like \
                 https://huggingface.co, with no user name, password or query"
                        .into(),
                )
            })?;
        let token = self.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        Ok(Hub(Arc::new(Shared {
            endpoint,
            origin,
            mirror: self.mirror,
            authorization: token.map(|token| bearer(token, &self.token_source)).transpose()?,
            token_source: self.token_source,
            token_refused: AtomicBool::new(false),
            stall_timeout: self.stall_timeout,
            backoff: Backoff::new(self.retries, self.first_pause),
            agent: OnceLock::new(),
            contacted: AtomicBool::new(false),
        })))
    }
}

impl fmt::Debug for HubBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubBuilder").finish_non_exhaustive()
    }
}

fn bearer(token: &str, source: &str) -> Result<HeaderValue> {
    let value = HeaderValue::try_from(format!("Bearer {token}")).ok();
    let mut value =
        value.filter(|_| token.bytes().all(|b| b.is_ascii_graphic())).ok_or_else(|| {
            Error::Invalid(format!(
                "the hub token in {source} holds a space or a character that no token has; copy \
                 it there again"
            ))
        })?;
    value.set_sensitive(true);
    Ok(value)
}

/// A Hugging Face hub, or a mirror of one. Clones share their connections.
#[derive(Clone)]
pub struct Hub(Arc<Shared>);

struct Shared {
    endpoint: String,
    origin: Url,
    mirror: Option<(String, String)>,
    authorization: Option<HeaderValue>,
    token_source: String,
    /// An expired token is refused even by a public repository, which answers without one.
    token_refused: AtomicBool,
    stall_timeout: Duration,
    backoff: Backoff,
    /// Made on first use: loading the system's certificates would slow every offline start.
    agent: OnceLock<Agent>,
    contacted: AtomicBool,
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").field("endpoint", &self.0.endpoint).finish_non_exhaustive()
    }
}

impl Hub {
    /// Starts from the public hub, without a token.
    pub fn builder() -> HubBuilder {
        HubBuilder {
            endpoint: "https://huggingface.co".into(),
            token: None,
            token_source: "HF_TOKEN".into(),
            mirror: None,
            stall_timeout: Duration::from_secs(30),
            retries: 24,
            first_pause: Duration::from_millis(100),
        }
    }

    /// The hub's address, without a final slash.
    pub fn endpoint(&self) -> &str {
        &self.0.endpoint
    }

    fn mirror_of(&self, id: &str) -> Option<&str> {
        self.0.mirror.as_ref().filter(|(mirrored, _)| mirrored == id).map(|(_, url)| &**url)
    }

    fn backoff(&self) -> Backoff {
        self.0.backoff.clone()
    }

    /// Sleeps until the next try is due, or returns the error if there is to be none.
    fn wait(&self, backoff: &mut Backoff, failure: Failure) -> Result<()> {
        backoff.pause(failure, self.0.contacted.load(Ordering::Relaxed)).map(std::thread::sleep)
    }

    /// One GET, with its redirects. Returns only a 200 or a 206.
    fn get(
        &self,
        what: &str,
        url: &Url,
        range: Option<&Range<u64>>,
    ) -> std::result::Result<Response<Body>, Failure> {
        let answer = |reason: String| Error::Answer { what: what.into(), reason };
        let (first, mut url) = (url, url.clone());
        for _ in 0..=MAX_REDIRECTS {
            let authorization = self.authorization_for(&url);
            let response = self
                .send(&url, range, authorization)
                .map_err(|error| Failure::Passing(network(what, &url, describe(&error)), None))?;
            self.0.contacted.store(true, Ordering::Relaxed);
            // A signed address on another host can expire; asking again brings a fresh one.
            let direct = address::same_origin(&url, first);
            match response.status().as_u16() {
                200 | 206 => return Ok(response),
                301 | 302 | 303 | 307 | 308 => {
                    let next = text(&response, "location").and_then(|to| address::follow(&url, to));
                    let reason = "it redirects to an invalid or unencrypted address";
                    url = next.ok_or_else(|| Failure::Fatal(answer(reason.into())))?;
                }
                401 if authorization.is_some() => {
                    if !self.0.token_refused.swap(true, Ordering::Relaxed) {
                        let source = &self.0.token_source;
                        tracing::warn!(
                            "the hub does not accept the token in {source}, which may have \
                             expired, so it is not sent again; `hf auth login` saves a new one"
                        );
                    }
                }
                401 if direct && self.0.token_refused.load(Ordering::Relaxed) => {
                    let (what, token_source) = (what.into(), self.0.token_source.clone());
                    return Err(Failure::Fatal(Error::BadToken { what, token_source }));
                }
                status @ (401 | 403) if direct => {
                    return Err(Failure::Fatal(Error::Denied { what: what.into(), status }));
                }
                404 if direct => return Err(Failure::Fatal(Error::NotFound { what: what.into() })),
                // A CDN also refuses those whom it throttles, for minutes at a time.
                status @ (401 | 403 | 408 | 425 | 429 | 500..) => {
                    let retry_after = text(&response, "retry-after").and_then(|s| s.parse().ok());
                    let seconds =
                        retry_after.max(text(&response, "ratelimit").and_then(reset_seconds));
                    let error = network(what, &url, format!("HTTP {status}"));
                    return Err(Failure::Passing(error, seconds.map(Duration::from_secs)));
                }
                status => return Err(Failure::Wrong(answer(format!("HTTP {status}")))),
            }
        }
        Err(Failure::Wrong(answer(format!("it redirects more than {MAX_REDIRECTS} times"))))
    }

    fn authorization_for(&self, url: &Url) -> Option<&HeaderValue> {
        let is_refused = self.0.token_refused.load(Ordering::Relaxed);
        self.0
            .authorization
            .as_ref()
            .filter(|_| !is_refused && address::same_origin(url, &self.0.origin))
    }

    fn send(
        &self,
        url: &Url,
        range: Option<&Range<u64>>,
        authorization: Option<&HeaderValue>,
    ) -> std::result::Result<Response<Body>, ureq::Error> {
        let mut request = self.0.agent.get_or_init(|| self.new_agent()).get(url.as_str());
        if let Some(range) = range {
            let last = range.end - 1;
            request = request.header(header::RANGE, format!("bytes={}-{last}", range.start));
        }
        if let Some(authorization) = authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        if address::is_loopback(url) {
            request = request.config().proxy(None).build();
        }
        request.call()
    }

    fn new_agent(&self) -> Agent {
        let system = rustls_native_certs::load_native_certs().certs;
        let roots: Vec<_> =
            system.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
        // A bare container has no certificates; Mozilla's list is built in.
        let roots =
            if roots.is_empty() { RootCerts::WebPki } else { RootCerts::Specific(roots.into()) };
        let stall = Some(self.0.stall_timeout);
        Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots).build())
            .user_agent(concat!("deltafin/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(64)
            .max_idle_connections_per_host(32)
            .timeout_resolve(stall)
            .timeout_connect(stall)
            .timeout_per_read(stall)
            .timeout_per_write(stall)
            .build()
            .new_agent()
    }
}

fn text<'a>(response: &'a Response<Body>, header: &str) -> Option<&'a str> {
    response.headers().get(header)?.to_str().ok().map(str::trim)
}

fn network(what: &str, url: &Url, reason: String) -> Error {
    Error::Network { what: what.into(), host: url.host_str().unwrap_or_default().into(), reason }
}

fn describe(error: &ureq::Error) -> String {
    match error {
        ureq::Error::Timeout(_) => "the connection stalled".into(),
        ureq::Error::Io(error) => error.to_string(),
        // Its message would repeat the address, and with it a signature.
        ureq::Error::BadUri(_) => "the address is invalid".into(),
        other => other.to_string(),
    }
}
