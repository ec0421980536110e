//! `deltafin doctor`: what this machine has, what is installed, and what to do next. It never uses
//! the network, except that `--known-answer` runs the model as `run` would.

mod known_answer;
mod machine;
mod rehearsal;
mod speed;
mod wired;

use std::path::Path;

use anyhow::{Context, Result, bail};
use deltafin_install::DrafterFiles;
use deltafin_model::Plan;
use deltafin_storage::{Upstream, Weights, store};
use deltafin_sys::{memory, size};

use crate::engine::EngineArgs;
use crate::location::Located;
use crate::{compat, terminal};

const TRY_K3: &str =
    "         `deltafin doctor --rehearse` shows in five minutes how Kimi K3 would run here";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Report on the machine, and leave the model's files alone
    #[arg(long)]
    runtime_only: bool,

    /// Also run Kimi K3 on two prompts whose results are known, which takes minutes
    #[arg(long, conflicts_with = "runtime_only")]
    known_answer: bool,

    /// Run Kimi K3 with synthetic weights for five minutes, on the drives where it would go, and
    /// report its speed and whether the results are right. Nothing need be installed
    #[arg(long, conflicts_with_all = ["runtime_only", "known_answer"])]
    rehearse: bool,

    #[command(flatten)]
    rehearsal: rehearsal::Args,

    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    if args.rehearse {
        return rehearsal::run(args.rehearsal, &args.engine);
    }
    machine::report()?;
    if args.runtime_only {
        return Ok(());
    }
    let Some(Located { dir, is_starter }) = args.engine.model.installed()? else {
        let root = args.engine.model.k3_root()?;
        outln!("model:   none")?;
        crate::location::mention_k31();
        if let Ok(rate) = store::measure_drive(&root) {
            outln!(
                "drive:   {}/s where Kimi K3 would go, {}",
                size::decimal(rate),
                root.display()
            )?;
        }
        outln!(
            "next:    `deltafin` chats with the starter; `deltafin setup --dry-run` plans Kimi K3"
        )?;
        outln!("{TRY_K3}")?;
        bail!("no model is installed; run `deltafin setup`, or `deltafin` to fetch the starter");
    };

    let (spec, missing) = describe(&dir, is_starter).context("the model is not usable")?;
    let builder = args.engine.builder(&dir).storage(compat::open_options());
    let plan: Plan = builder.plan_for(memory::available()).context("the model is not usable")?;
    outln!("{plan}")?;
    if plan.spine_streamed > 0 || plan.expert_cache < plan.expert_bytes {
        wired::note(plan.budget, plan.beyond_gpu_limit)
            .iter()
            .try_for_each(|note| outln!("{note}"))?;
    }
    let weights = Weights::open(&dir, &compat::open_options())?;
    if let Some(spec) = &spec {
        let copies = store::status(&dir).map_or(1, |status| status.copies);
        speed::report(&weights, spec, &plan, copies, missing > 0)?;
    }

    let model = terminal::quoted(&dir);
    let unplugged = store::status(&dir).is_ok_and(|s| s.drives.iter().any(|d| !d.connected));
    if unplugged {
        // The spine is spread over the drives too, so this fails unless there is another copy.
        if store::status(&dir)?.copies < 2 {
            bail!(
                "the model is not usable: a drive is missing; run `deltafin drives --model {model}`"
            );
        }
        outln!("next:    a drive is missing; `deltafin drives --model {model}` says what to do")?;
    } else if is_starter {
        outln!("next:    `deltafin` chats with it; `deltafin setup --dry-run` plans Kimi K3")?;
        outln!("{TRY_K3}")?;
    } else if missing > 0 {
        outln!(
            "next:    `deltafin --model {model}` runs it; `deltafin setup --full --model {model}` completes it"
        )?;
    } else {
        outln!("next:    `deltafin --model {model}`")?;
    }
    if args.known_answer {
        known_answer::run(&args.engine.open(&dir)?)?;
    }
    Ok(())
}

/// Says what is in `dir`, and returns its experts, if it has any, and how many are not on disk.
fn describe(dir: &Path, is_starter: bool) -> Result<(Option<deltafin_storage::ExpertSpec>, usize)> {
    let options = compat::open_options();
    if is_starter {
        outln!("model:   the starter, a small model and not Kimi K3, in {}", dir.display())?;
    } else if store::is_store(dir) {
        let status = store::status(dir)?;
        let origin = status.origin.as_ref().map(|o| format!(" of {} at {}", o.repo, o.revision));
        outln!("model:   a store{}\n{status}", origin.unwrap_or_default())?;
    } else if Upstream::is_at(dir) {
        outln!("model:   an upstream install in {}", dir.display())?;
        for (folder, count) in Upstream::open(dir, &options)?.expert_dirs()? {
            outln!("         {count} experts in {}", folder.display())?;
        }
    } else {
        deltafin_storage::meta_dir(dir)?;
        outln!("model:   a checkpoint in {}", dir.display())?;
    }
    for drafter in DrafterFiles::installed(dir) {
        outln!("drafter: {}", drafter.name())?;
    }
    if speed::experts_per_token(&deltafin_storage::meta_dir(dir)?).is_none() {
        return Ok((None, 0));
    }
    let (spec, missing) = deltafin_install::missing_experts(dir, &options)?;
    if !missing.is_empty() {
        outln!("         {} experts are not on disk, and are fetched on first use", missing.len())?;
    }
    Ok((Some(spec), missing.len()))
}
