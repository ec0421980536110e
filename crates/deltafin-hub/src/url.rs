//! The little that we need of URLs.

use std::fmt::Write;
use std::net::IpAddr;

use ureq::http::Uri;

/// Parses an HTTP or HTTPS address that carries no user name or password.
pub(crate) fn parse(url: &str) -> Option<Uri> {
    let uri: Uri = url.parse().ok()?;
    let plain = !uri.authority()?.as_str().contains('@') && !uri.host()?.is_empty();
    (plain && matches!(uri.scheme_str()?, "http" | "https")).then_some(uri)
}

/// The address that a `Location` or `Link` header at `base` points to, unless it leaves HTTPS.
pub(crate) fn follow(base: &Uri, target: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let first_segment = target.split(['/', '?', '#']).next().unwrap_or_default();
    let next = if first_segment.contains(':') {
        parse(target)
    } else if target.starts_with("//") {
        parse(&format!("{scheme}:{target}"))
    } else if target.starts_with('/') {
        parse(&format!("{scheme}://{authority}{target}"))
    } else if target.starts_with('?') {
        parse(&format!("{scheme}://{authority}{}{target}", base.path()))
    } else {
        let (folder, _) = base.path().rsplit_once('/')?;
        parse(&format!("{scheme}://{authority}{folder}/{target}"))
    }?;
    (scheme == "http" || next.scheme_str() == Some("https")).then_some(next)
}

pub(crate) fn same_origin(a: &Uri, b: &Uri) -> bool {
    let origin = |uri: &Uri| {
        let secure = uri.scheme_str() == Some("https");
        let port = uri.port_u16().unwrap_or(if secure { 443 } else { 80 });
        (secure, uri.host().map(str::to_ascii_lowercase), port)
    };
    origin(a) == origin(b)
}

pub(crate) fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Percent-encodes one segment of a path.
pub(crate) fn encode(segment: &str) -> String {
    segment.bytes().fold(String::new(), |mut out, byte| {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            out.push(byte.into());
        } else {
            let _ = write!(out, "%{byte:02X}");
        }
        out
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_resolve_and_never_leave_https() {
        let base = parse("https://hub.test/a/b?x=1").unwrap();
        let to = |target| follow(&base, target).map(|uri| uri.to_string());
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
