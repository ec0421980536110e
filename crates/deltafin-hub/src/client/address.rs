//! Which addresses may be asked, and which of them get the token.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::{Host, Url};

/// Parses an HTTP or HTTPS address that carries no user name or password.
pub(super) fn parse(address: &str) -> Option<Url> {
    Url::parse(address).ok().filter(is_plain)
}

/// The address that a `Location` or `Link` header at `base` points to, unless it leaves HTTPS.
pub(super) fn follow(base: &Url, target: &str) -> Option<Url> {
    let next = base.join(target).ok().filter(is_plain)?;
    (base.scheme() == "http" || next.scheme() == "https").then_some(next)
}

fn is_plain(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
        && url.username().is_empty()
        && url.password().is_none()
}

pub(super) fn same_origin(a: &Url, b: &Url) -> bool {
    a.origin() == b.origin()
}

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

/// Percent-encodes one segment of a path.
pub(super) fn encode(segment: &str) -> String {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(segment, RESERVED).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_resolve_and_never_leave_https() {
        let base = parse("https://hub.test/a/b?x=1").unwrap();
        let to = |target| follow(&base, target).map(|url| url.to_string());
        assert_eq!(to("/c?u=https://d").unwrap(), "https://hub.test/c?u=https://d");
        assert_eq!(to("c").unwrap(), "https://hub.test/a/c");
        assert_eq!(to("?x=2").unwrap(), "https://hub.test/a/b?x=2");
        assert_eq!(to("//cdn.test/c").unwrap(), "https://cdn.test/c");
        for refused in ["http://hub.test/c", "file:///c", "https://hub.test@cdn.test/"] {
            assert_eq!(to(refused), None, "{refused}");
        }
    }

    #[test]
    fn an_origin_is_scheme_host_and_port() {
        let same = |other| same_origin(&parse("https://hub.test").unwrap(), &parse(other).unwrap());
        assert!(same("https://HUB.test:443/x"));
        assert!(!same("https://cdn.hub.test") && !same("https://hub.test:8443"));
        assert!(!same("http://hub.test:443"));
    }
}
