//! `deltafin warm-expert-cache`: fetches ahead the missing experts that router traces name most.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use deltafin_cache::Usage;
use deltafin_sys::size;
use serde_json::json;

use super::setup::Workers;
use crate::location::ModelArgs;
use crate::terminal::progress::Bar;
use crate::{compat, hub};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file from --router-trace. May be repeated [default: the model's router_trace*.jsonl]
    #[arg(long = "trace", value_name = "FILE")]
    traces: Vec<PathBuf>,

    /// Download the N most used of the missing experts. Without this they are only listed
    #[arg(long, value_name = "N")]
    fetch: Option<usize>,

    /// How many to list
    #[arg(long, value_name = "N", default_value_t = 20)]
    show: usize,

    /// Print one JSON object instead
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    workers: Workers,

    #[command(flatten)]
    upstream: compat::WarmFlags,

    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let dir = args.model.folder()?;
    let options = args.upstream.open_options();
    let (spec, mut missing) = deltafin_install::missing_experts(&dir, &options)?;
    let traces = if args.traces.is_empty() { usual_traces(&dir) } else { args.traces };
    if traces.is_empty() && !missing.is_empty() {
        bail!(
            "{} has no router_trace*.jsonl; record one with `deltafin run --router-trace FILE`, \
             and name it with --trace",
            dir.display()
        );
    }
    let mut usage = Usage::new(spec.layers(), spec.experts());
    traces.iter().try_for_each(|trace| deltafin_install::read_trace(trace, &mut usage))?;
    let uses = |&(layer, expert): &(usize, usize)| usage.count(layer, expert) as u64;
    let absent = missing.len();
    missing.retain(|id| uses(id) > 0);
    missing.sort_by_key(|id| std::cmp::Reverse(uses(id)));

    let mut fetched = 0;
    let chosen = &missing[..args.fetch.unwrap_or(0).min(missing.len())];
    if !chosen.is_empty() {
        crate::long_jobs::keep_awake();
        let (online, bar) = (options.hub(hub::online()?), Bar::long("Downloading"));
        let progress = |done, total| bar.set(done, total);
        fetched =
            deltafin_install::fetch_experts(&dir, &online, chosen, args.workers.into(), &progress)?;
        if fetched < chosen.len() {
            say!("The disk budget is used up; `deltafin setup --disk-budget SIZE` changes it.");
        }
    }

    let shown = missing.iter().take(args.show);
    if args.json {
        let top: Vec<_> =
            shown.map(|id| json!({ "layer": id.0, "expert": id.1, "uses": uses(id) })).collect();
        let wanted = missing.len();
        let report = json!({ "missing": absent, "wanted": wanted, "fetched": fetched, "top": top });
        return outln!("{report}");
    }
    let bytes = size::decimal((missing.len() * spec.expert_bytes()) as u64);
    outln!(
        "{absent} experts were not on disk; the traces use {} of them ({bytes}).",
        missing.len()
    )?;
    for id in shown {
        outln!("layer {:>3}  expert {:>4}  {:>8} uses", id.0, id.1, uses(id))?;
    }
    match args.fetch {
        Some(_) => outln!("Fetched {fetched}."),
        None if missing.is_empty() => Ok(()),
        None => outln!("Add `--fetch N` to download the first N."),
    }
}

/// Those that `--router-trace-mode` alone writes, and others named like them.
fn usual_traces(dir: &Path) -> Vec<PathBuf> {
    let folders = [dir.join("k3-meta"), dir.to_owned()];
    let entries = folders.iter().flat_map(|folder| folder.read_dir()).flatten().flatten();
    let is_trace = |name: &str| name.starts_with("router_trace") && name.ends_with(".jsonl");
    entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_trace))
        .map(|e| e.path())
        .collect()
}
