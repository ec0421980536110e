//! Just enough HTTP/1.1, and the hub's three routes.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;

use serde_json::json;

use super::{COMMIT, Fault, File, Shared};

/// Small, so that even a tiny repository's list has several pages.
const PAGE: usize = 8;

struct Request {
    path: String,
    query: String,
    headers: HashMap<String, String>,
}

/// Answers a connection's requests until it closes, or a fault ends it.
pub(super) fn serve(shared: &Shared, stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let at_cdn = stream.local_addr()? == shared.cdn;
    let mut lines = BufReader::new(&stream).lines();
    while let Some(first) = lines.next().transpose()? {
        let target = first.split(' ').nth(1).unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let headers = lines.by_ref().map_while(|line| {
            let line = line.ok()?;
            let (name, value) = line.split_once(':')?;
            Some((name.to_ascii_lowercase(), value.trim().to_owned()))
        });
        let request =
            Request { path: path.into(), query: query.into(), headers: headers.collect() };
        route(shared, &stream, &request, at_cdn)?;
    }
    Ok(())
}

fn route(shared: &Shared, stream: &TcpStream, request: &Request, at_cdn: bool) -> io::Result<()> {
    let mut state = shared.state();
    state.requests += 1;
    let sent = request.headers.get("authorization");
    state.token_reached_cdn |= at_cdn && sent.is_some();
    let wanted = state.token.as_ref().map(|token| format!("Bearer {token}"));
    let origin = state.origin.unwrap_or(shared.hub);
    if !at_cdn && (wanted.is_some() || state.refuses_tokens) && sent != wanted.as_ref() {
        return reply(stream, 401, "", "");
    }
    let path = request.path.strip_prefix("/api/models").unwrap_or(&request.path);
    let parts: Vec<_> = path.split('/').skip(1).collect();
    let [owner, name, route, revision, rest @ ..] = &parts[..] else {
        return reply(stream, 404, "", "");
    };
    let files = state.repos.get(&format!("{owner}/{name}")).cloned();
    drop(state);
    let Some(files) = files.filter(|_| *revision == "main" || revision.len() == 40) else {
        return reply(stream, 404, "", "");
    };
    let large = |name: &str| name.ends_with(".safetensors");
    match (*route, rest) {
        ("revision", []) => reply(stream, 200, "", &json!({ "sha": COMMIT }).to_string()),
        ("tree", []) => {
            let start = request.query.strip_prefix("cursor=").map_or(0, |at| at.parse().unwrap());
            let page = files.iter().skip(start).take(PAGE).map(|(name, file)| {
                let size = file.content.len();
                let lfs = large(name).then(|| json!({ "oid": file.sha256, "size": size }));
                json!({ "type": "file", "path": name, "size": size, "oid": file.git_id, "lfs": lfs })
            });
            let (path, next) = (&request.path, start + PAGE);
            let link = format!("Link: <http://{origin}{path}?cursor={next}>; rel=\"next\"\r\n");
            let link = if next < files.len() { &link } else { "" };
            reply(stream, 200, link, &page.collect::<serde_json::Value>().to_string())
        }
        ("resolve", [name]) if files.contains_key(*name) => {
            if !request.query.is_empty() {
                send_file(shared, stream, request, name, &files[*name])
            } else if large(name) {
                let to = format!("Location: http://{}{path}?signature=signed\r\n", shared.cdn);
                reply(stream, 302, &to, "")
            } else {
                reply(stream, 307, &format!("Location: {path}?cached\r\n"), "")
            }
        }
        _ => reply(stream, 404, "", ""),
    }
}

fn send_file(
    shared: &Shared,
    mut stream: &TcpStream,
    request: &Request,
    name: &str,
    file: &File,
) -> io::Result<()> {
    let size = file.content.len();
    let range = request.headers.get("range").map(|range| {
        let (first, last) = range.strip_prefix("bytes=").unwrap().split_once('-').unwrap();
        first.parse().unwrap()..last.parse::<usize>().map_or(size, |last| size.min(last + 1))
    });
    let mut state = shared.state();
    let scripted = state.scripted.iter().position(|(part, _)| name.contains(part));
    let end = range.as_ref().map_or(size, |range| range.end) as u64;
    let fault = match scripted {
        Some(index) => state.scripted.remove(index).map(|(_, fault)| fault),
        None => state.dice.as_mut().and_then(|dice| dice.roll(name, end)),
    };
    state.faults.extend(fault);
    drop(state);

    let range = match (fault, range) {
        (Some(Fault::Unauthorized), _) => return reply(stream, 401, "", ""),
        (Some(Fault::Forbidden), _) => return reply(stream, 403, "", ""),
        (Some(Fault::QuotaUsedUp(seconds)), _) => {
            let header = format!("RateLimit: \"resolvers\";r=0;t={seconds}\r\n");
            return reply(stream, 429, &header, "");
        }
        (Some(Fault::RangeNotSatisfiable), _) => return reply(stream, 416, "", ""),
        (Some(Fault::RateLimited(seconds)), _) => {
            return reply(stream, 429, &format!("Retry-After: {seconds}\r\n"), "");
        }
        (Some(Fault::ServerError), _) => {
            return reply(stream, [500, 502, 503, 504][end as usize % 4], "", "");
        }
        (Some(Fault::IgnoredRange), _) => None,
        (_, Some(range)) if range.is_empty() => return reply(stream, 416, "", ""),
        (Some(Fault::ShiftedRange), Some(range)) if range.start > 0 => {
            Some(range.start - 1..range.end - 1)
        }
        (_, range) => range,
    };
    let (status, header) = match &range {
        Some(r) => (206, format!("Content-Range: bytes {}-{}/{size}\r\n", r.start, r.end - 1)),
        None => (200, String::new()),
    };
    let range = range.unwrap_or(0..size);
    let mut body = file.content[range.clone()].to_vec();
    stream.write_all(head(status, &header, body.len()).as_bytes())?;
    match fault {
        Some(Fault::CutBody | Fault::Stall) => body.truncate(range.len() / 2),
        Some(Fault::FlippedByte) => body[range.len() / 2] ^= 0x10,
        _ => {}
    }

    let mut state = shared.state();
    let allowed = state.allowance.map_or(body.len(), |left| body.len().min(left as usize));
    let frozen = allowed < body.len();
    body.truncate(allowed);
    // A client reads no further than the head of such an answer.
    let unread = matches!(fault, Some(Fault::IgnoredRange | Fault::ShiftedRange));
    state.flips.retain(|(flipped, offset, always)| {
        let index =
            (*offset as usize).checked_sub(range.start).filter(|_| flipped == name && !unread);
        index.and_then(|index| body.get_mut(index)).map(|byte| *byte ^= 0x10).is_none() || *always
    });
    state.allowance = state.allowance.map(|left| left - allowed as u64);
    state.served += allowed as u64;
    drop(state);
    let sent = stream.write_all(&body);
    shared.changed.notify_all();
    sent?;

    if frozen || fault == Some(Fault::Stall) {
        io::copy(&mut stream, &mut io::sink())?;
    }
    if body.len() < range.len() { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
}

fn reply(mut stream: &TcpStream, status: u16, headers: &str, body: &str) -> io::Result<()> {
    stream.write_all((head(status, headers, body.len()) + body).as_bytes())
}

fn head(status: u16, headers: &str, length: usize) -> String {
    format!("HTTP/1.1 {status} Mock\r\n{headers}Content-Length: {length}\r\n\r\n")
}
