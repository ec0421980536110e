//! Upstream's commands that have no place of their own in ours.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use deltafin_install::{DrafterFiles, Extent};
use deltafin_model::{Model, Spine};
use deltafin_storage::sidecar::{self, SCALE4_DIR};
use deltafin_storage::{Upstream, store};
use deltafin_sys::size;

use super::drafters;
use super::setup::{Installer, Workers};
use crate::location::ModelArgs;
use crate::terminal::progress::Bar;
use crate::{engine, hub, terminal};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Write a row-int8 spine beside a checkpoint or an upstream install, which then loads sooner
    ConvertSpineInt8(ConvertSpine),
    /// Write 4-bit scales beside a checkpoint or an upstream install, which shortens its reads
    ConvertExpertsScale4(ConvertExperts),
    /// As upstream's; the same as convert-spine-int8
    #[command(hide = true)]
    PackSpine(PackSpine),
    /// As upstream's; `setup` without drafters, for all of the weights or some
    #[command(hide = true)]
    FetchWeights(FetchWeights),
    /// As upstream's; `setup` without drafters
    #[command(hide = true)]
    SetupK3(SetupK3),
    /// As upstream's; downloads the DSpark drafter
    #[command(hide = true)]
    SetupDspark(SetupDspark),
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::ConvertSpineInt8(args) => args.run(),
            Self::ConvertExpertsScale4(args) => args.run(),
            Self::PackSpine(args) => args.run(),
            Self::FetchWeights(args) => args.run(),
            Self::SetupK3(args) => args.run(),
            Self::SetupDspark(args) => args.run(),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct ConvertSpine {
    #[arg(long, hide = true)]
    checkpoint_rows: Option<u64>,

    #[arg(long, hide = true)]
    no_resume: bool,

    #[command(flatten)]
    model: ModelArgs,
}

impl ConvertSpine {
    fn run(self) -> Result<()> {
        if self.no_resume {
            say!("Finished files are kept; delete k3-resident-int8 to have them all made again.");
        }
        convert_spine(&self.model.folder()?)
    }
}

fn convert_spine(dir: &Path) -> Result<()> {
    if store::is_store(dir) {
        return outln!("A store has its row-int8 spine already.");
    }
    let bar = Bar::long("Converting");
    let count = sidecar::convert_spine_int8(dir, 4, &|done, total| bar.set(done, total))?;
    drop(bar);
    outln!("Converted {count} matrices. The row-int8 spine is complete.")
}

#[derive(clap::Args)]
pub(crate) struct ConvertExperts {
    /// The model, or its k3-experts folder [default: the installed model]
    #[arg(long, value_name = "DIR")]
    source_root: Option<PathBuf>,

    /// Keep the files here, and link to them from the model [default: in the model's folder]
    #[arg(long, value_name = "DIR")]
    output_root: Option<PathBuf>,

    /// Layers to convert at once, from 1 to 16
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..=16))]
    workers: u8,

    /// Convert the layers that are done, too
    #[arg(long)]
    no_resume: bool,

    #[command(flatten)]
    model: ModelArgs,
}

impl ConvertExperts {
    fn run(self) -> Result<()> {
        let (mut dir, mut options) = (self.model.folder()?, crate::compat::open_options());
        match self.source_root {
            Some(source) if Upstream::is_at(&source) || source.join("config.json").exists() => {
                dir = source;
            }
            Some(source) if Upstream::is_at(&source.join("..")) => {
                (dir, options) = (source.join(".."), options.expert_dir(source));
            }
            Some(source) => options = options.expert_dir(source),
            None => {}
        }
        if store::is_store(&dir) {
            return outln!("A store has its scales in scale4 form already.");
        }
        let usual = dir.join(SCALE4_DIR);
        let out = std::path::absolute(self.output_root.as_ref().unwrap_or(&usual))?;
        let is_elsewhere = self.output_root.is_some() && out != std::path::absolute(&usual)?;
        let is_taken = usual.symlink_metadata().is_ok();
        if is_elsewhere && is_taken && usual.canonicalize().ok() != out.canonicalize().ok() {
            bail!("{} is there already; delete it, or leave --output-root out", usual.display());
        }
        let bar = Bar::long("Converting");
        let (workers, progress) = (self.workers.into(), |done, total| bar.set(done, total));
        let count = sidecar::convert_experts_scale4(
            &dir,
            &options,
            &out,
            !self.no_resume,
            workers,
            &progress,
        )?;
        drop(bar);
        if is_elsewhere && !is_taken {
            deltafin_sys::file::symlink(&out, &usual).with_context(|| {
                format!("cannot make the link {}; move {} there", usual.display(), out.display())
            })?;
        }
        outln!("Converted {count} layers. Runs now read their scales from {}.", out.display())
    }
}

#[derive(clap::Args)]
pub(crate) struct PackSpine {
    /// auto, int8 or bf16
    #[arg(long, value_name = "FORMAT", default_value = "int8", value_parser = engine::spine)]
    spine: Spine,

    /// Check that the spine can be loaded, and write nothing
    #[arg(long)]
    verify_only: bool,

    #[arg(long, hide = true)]
    output: Option<PathBuf>,

    #[arg(long, hide = true)]
    layer: Option<u32>,

    #[command(flatten)]
    model: ModelArgs,
}

impl PackSpine {
    fn run(self) -> Result<()> {
        let dir = self.model.folder()?;
        say!("The spine is read as it lies, so there are no packs. `deltafin pack` makes a store.");
        if !self.verify_only && self.spine != Spine::Bf16 {
            return convert_spine(&dir);
        }
        Model::builder(&dir)
            .spine(self.spine)
            .storage(crate::compat::open_options())
            .plan_for(u64::MAX)?;
        outln!("Every tensor of the spine is there, with the right shape.")
    }
}

#[derive(clap::Args)]
pub(crate) struct FetchWeights {
    /// Show the plan, and write nothing
    #[arg(long)]
    dry_run: bool,

    /// Download no experts
    #[arg(long, conflicts_with_all = ["experts_only", "layers"])]
    spine_only: bool,

    /// The default, since experts are of no use without the spine
    #[arg(long)]
    experts_only: bool,

    /// Download only these layers' experts, as in 1-40,45,92
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = layer_range)]
    layers: Vec<RangeInclusive<usize>>,

    #[command(flatten)]
    workers: Workers,

    #[command(flatten)]
    model: ModelArgs,
}

fn layer_range(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("write layers as in 1-40,45,92"),
    }
}

impl FetchWeights {
    fn run(self) -> Result<()> {
        let dir = self.model.folder()?;
        let mut installer = Installer::new(&dir, self.workers.into());
        let is_whole = !self.spine_only && self.layers.is_empty();
        installer.request.extent = Some(if is_whole { Extent::Full } else { Extent::Stream });
        installer.dry_run = self.dry_run;
        installer.run()?;
        if self.layers.is_empty() {
            return Ok(());
        }
        let (spec, mut missing) =
            match deltafin_install::missing_experts(&dir, &crate::compat::open_options()) {
                Err(_) if self.dry_run => return outln!("Those layers' experts would follow."),
                found => found?,
            };
        let (has, asked) = (spec.layers(), &self.layers);
        if asked.iter().any(|range| !has.contains(range.start()) || !has.contains(range.end())) {
            let dir = terminal::quoted(&dir);
            bail!("{dir} has experts in layers {} to {}; name only those", has.start, has.end - 1);
        }
        missing.retain(|(layer, _)| asked.iter().any(|range| range.contains(layer)));
        let bytes = size::decimal((missing.len() * spec.expert_bytes()) as u64);
        if self.dry_run {
            return outln!("To download: {bytes}, for {} experts of those layers.", missing.len());
        }
        let (online, bar) =
            (crate::compat::open_options().hub(hub::online()?), Bar::long("Downloading"));
        let progress = |done, total| bar.set(done, total);
        let count = deltafin_install::fetch_experts(
            &dir,
            &online,
            &missing,
            self.workers.into(),
            &progress,
        )?;
        drop(bar);
        outln!("Fetched {count} of the {} experts that those layers lacked.", missing.len())
    }
}

#[derive(clap::Args)]
pub(crate) struct SetupK3 {
    /// Download only the configuration and the tokenizer
    #[arg(long, conflicts_with = "check")]
    meta_only: bool,

    /// Show what is missing, and write nothing
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    workers: Workers,

    #[command(flatten)]
    model: ModelArgs,
}

impl SetupK3 {
    fn run(self) -> Result<()> {
        let mut installer = Installer::new(&self.model.folder()?, self.workers.into());
        (installer.meta_only, installer.dry_run) = (self.meta_only, self.check);
        installer.run()
    }
}

#[derive(clap::Args)]
pub(crate) struct SetupDspark {
    /// Hash the files that are there, and download nothing
    #[arg(long, alias = "audit-only")]
    check: bool,

    /// The drafter's folder [default: k3-draft-dspark in the model's]
    #[arg(long, value_name = "DIR")]
    destination: Option<PathBuf>,

    #[command(flatten)]
    model: ModelArgs,
}

impl SetupDspark {
    fn run(self) -> Result<()> {
        let dir = match self.destination {
            Some(dir) => dir,
            None => {
                let root = self.model.folder()?;
                if deltafin_storage::is_kimi_k31(&root) == Some(true) {
                    bail!(
                        "DSpark drafts for Kimi K3 alone; Kimi K3.1 can use `deltafin setup-qwen`"
                    );
                }
                DrafterFiles::DSPARK.dir(&root)
            }
        };
        let action = if self.check { drafters::check } else { drafters::install };
        action(DrafterFiles::DSPARK, &dir)
    }
}
