//! `--router-trace`: the experts that each layer chose, in upstream's format.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use deltafin_model::LayerRoutes;
use deltafin_sys::file::OpenOptionsExt;
use serde_json::json;

use crate::location::ModelArgs;

const MAX_FILE_BYTES: u64 = 8 << 30;
const POSITIONS_PER_RECORD: usize = 56;

#[derive(clap::Args)]
pub(crate) struct TraceArgs {
    /// Append each layer's chosen experts to this file, which is relative to the model root
    #[arg(long, value_name = "FILE")]
    pub(crate) router_trace: Option<PathBuf>,

    /// When the trace is written [default: buffered if there is a file, else off]
    #[arg(long, value_name = "MODE", value_enum)]
    pub(crate) router_trace_mode: Option<TraceMode>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum TraceMode {
    Off,
    Buffered,
    Sync,
}

pub(crate) struct RouterTrace {
    path: PathBuf,
    /// Absent once the file has reached its limit.
    file: Option<File>,
    mode: TraceMode,
    /// Records of the pass under way.
    pending: String,
    /// Steps count passes over the whole process. This generation's start at `first_step`.
    first_step: u64,
    next_step: u64,
}

impl RouterTrace {
    pub(crate) fn open(args: &TraceArgs, model: &ModelArgs) -> Result<Option<Self>> {
        let root = model.chosen_root().unwrap_or_default();
        let (path, mode) = match (&args.router_trace, args.router_trace_mode) {
            (None, None | Some(TraceMode::Off)) => return Ok(None),
            (Some(_), Some(TraceMode::Off)) => {
                bail!(
                    "--router-trace names a file but --router-trace-mode is off; drop one of them"
                )
            }
            (Some(path), mode) => (root.join(path), mode.unwrap_or(TraceMode::Buffered)),
            (None, Some(mode)) => {
                let meta = Some(root.join("k3-meta")).filter(|meta| meta.is_dir());
                (meta.unwrap_or(root).join("router_trace.jsonl"), mode)
            }
        };
        // The routes tell much about the text, so the file is private and is never reached by a link.
        let mut options = OpenOptions::new();
        options.append(true).create(true).private().no_follow();
        let file = options.open(&path).map_err(|error| failure(&path, &error))?;
        Ok(Some(Self {
            path,
            file: Some(file),
            mode,
            pending: String::new(),
            first_step: 0,
            next_step: 0,
        }))
    }

    pub(super) fn start_generation(&mut self) {
        self.pending.clear();
        self.first_step = self.next_step;
    }

    /// Takes the routes of the layer that has just run.
    pub(crate) fn record(&mut self, routes: Vec<LayerRoutes>, ends_pass: bool) -> Result<()> {
        for routes in routes {
            let step = self.first_step + routes.pass;
            self.next_step = step + 1;
            let entries = POSITIONS_PER_RECORD * routes.top_k;
            for (ids, weights) in routes.ids.chunks(entries).zip(routes.weights.chunks(entries)) {
                let w: Vec<_> =
                    weights.iter().map(|&w| (f64::from(w) * 1e5).round() / 1e5).collect();
                let record = json!({"step": step, "layer": routes.layer, "ids": ids, "w": w});
                self.pending += &format!("{record}\n");
            }
        }
        if self.mode == TraceMode::Sync || ends_pass {
            self.write().map_err(|error| failure(&self.path, &error))?;
        }
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        let records = mem::take(&mut self.pending);
        let Some(file) = self.file.as_mut().filter(|_| !records.is_empty()) else { return Ok(()) };
        if file.metadata()?.len() + records.len() as u64 <= MAX_FILE_BYTES {
            return file.write_all(records.as_bytes());
        }
        tracing::warn!(
            "{} is at its limit of 8 GiB, so the router trace stops here",
            self.path.display()
        );
        self.file = None;
        Ok(())
    }
}

fn failure(path: &Path, error: &io::Error) -> anyhow::Error {
    let cause = if path.is_symlink() { "it is a symbolic link".into() } else { error.to_string() };
    anyhow!("cannot write the router trace {}: {cause}; name another file", path.display())
}
