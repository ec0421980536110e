//! `/metrics`, in Prometheus's text format.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Shared;

pub(crate) async fn count(
    State(server): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Response {
    let response = next.run(request).await;
    server.counters.response(response.status().as_u16());
    response
}

pub(crate) async fn render(State(server): State<Arc<Shared>>) -> Response {
    let (status, counts) = (server.engine.status(), server.counters.get());
    let mut page = Page(String::new());
    for (name, help, value) in [
        ("requests", "Requests that the engine took.", status.requests),
        ("requests_failed", "Requests that ended in an error.", status.failures),
        ("requests_cancelled", "Requests whose client left.", status.cancelled),
        ("passes", "Passes through the model.", status.passes),
        ("prompt_tokens", "Tokens in prompts.", status.prompt_tokens),
        ("cached_tokens", "Prompt tokens from the prefix cache.", status.cached_tokens),
        ("generated_tokens", "Tokens generated.", status.generated_tokens),
        ("drafts_proposed", "Draft tokens verified.", status.drafts_proposed),
        ("drafts_accepted", "Draft tokens accepted.", status.drafts_accepted),
        ("expert_cache_hits", "Experts found in memory.", status.cache_hits),
        ("expert_cache_misses", "Experts read from a drive.", status.cache_misses),
        ("expert_read_bytes", "Bytes of experts read.", status.expert_bytes),
        ("spine_read_bytes", "Bytes of the spine read, its loading included.", status.spine_bytes),
        (
            "response_memo_hits",
            "Requests answered from the response cache.",
            counts.cached_responses,
        ),
    ] {
        page.family(&format!("{name}_total"), "counter", help, [(String::new(), value as f64)]);
    }
    for (name, help, value) in [
        ("up", "1 while the engine runs.", f64::from(status.alive)),
        ("requests_waiting", "Requests in the queue.", status.waiting as f64),
        ("requests_prefilling", "Requests whose prompt is under way.", status.prefilling as f64),
        ("requests_decoding", "Requests that are being answered.", status.decoding as f64),
        ("layer_seconds", "Time in the current layer.", status.step_s),
        ("prefix_memory_bytes", "Snapshots in memory.", status.prefix_memory_bytes as f64),
        ("prefix_disk_bytes", "Snapshots on disk.", status.prefix_disk_bytes as f64),
        ("response_memo_bytes", "Answers in the response cache.", server.responses.bytes() as f64),
    ] {
        page.family(name, "gauge", help, [(String::new(), value)]);
    }

    // Emulated drives may share a folder, so the number keeps the series apart.
    let drives = || {
        status.drives.iter().enumerate().map(|(number, drive)| {
            let path = escape(&drive.path.to_string_lossy());
            (format!("{{drive=\"{number}\",path=\"{path}\"}}"), drive)
        })
    };
    let read = drives().map(|(labels, drive)| (labels, drive.bytes as f64));
    page.family(
        "drive_read_bytes_total",
        "counter",
        "Bytes read, of experts and of the spine.",
        read,
    );
    let busy = drives().map(|(labels, drive)| (labels, drive.busy_s));
    page.family("drive_busy_seconds_total", "counter", "Time with a read in flight.", busy);
    let replies =
        counts.by_status.iter().map(|(code, &n)| (format!("{{code=\"{code}\"}}"), n as f64));
    page.family("http_responses_total", "counter", "Responses, by status.", replies);
    let waits = [
        ("_sum".to_owned(), counts.first_token_time.as_secs_f64()),
        ("_count".to_owned(), counts.first_tokens as f64),
    ];
    page.family(
        "first_token_seconds",
        "summary",
        "Time to the first token, with the queue.",
        waits,
    );
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0).into_response()
}

struct Page(String);

impl Page {
    /// A sample is what follows the family's name, and a value.
    fn family(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, f64)>,
    ) {
        self.0 += &format!("# HELP deltafin_{name} {help}\n# TYPE deltafin_{name} {kind}\n");
        for (suffix, value) in samples {
            self.0 += &format!("deltafin_{name}{suffix} {value}\n");
        }
    }
}

fn escape(label: &str) -> String {
    label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}
