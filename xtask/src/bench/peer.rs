//! Deltafin against llama.cpp, on the same weights, prompt ids, threads and memory limit.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

use super::arm::{Arm, Request, alternate};
use super::report::{Report, paired};
use super::setup::{self, Setup};

/// Bytes of all the slice's experts.
const SLICE_EXPERTS: f64 = 3.0 * 256.0 * super::setup::EXPERT_BYTES;

struct Duel {
    title: &'static str,
    gib: u64,
    prompt_tokens: usize,
    max_new: usize,
    /// llama.cpp's settings: whether it copies the weights into a faster layout.
    repack: &'static [bool],
    phases: &'static [Phase],
    /// Times a second request, since our first one reads the experts that llama.cpp loads at start.
    warm: bool,
}

#[derive(Clone, Copy)]
enum Phase {
    Decode,
    Prefill,
}

pub(super) fn slice_decode(setup: &Setup) -> Result<Report> {
    let title = "K3 slice streamed from disk under an 8 GiB limit: decode";
    let duel = Duel {
        title,
        gib: 8,
        prompt_tokens: 8,
        max_new: 25,
        repack: &[false],
        phases: &[Phase::Decode],
        warm: false,
    };
    Ok(duel.on_slice(setup)?.0)
}

pub(super) fn slice_prefill(setup: &Setup) -> Result<Report> {
    let title = "K3 slice streamed from disk under an 8 GiB limit: a 512-token prompt";
    let duel = Duel {
        title,
        gib: 8,
        prompt_tokens: 512,
        max_new: 2,
        repack: &[false],
        phases: &[Phase::Prefill],
        warm: false,
    };
    let (mut report, ours) = duel.on_slice(setup)?;
    let shares: Vec<_> =
        ours.stat("prefill_expert_bytes")?.iter().map(|read| read / SLICE_EXPERTS).collect();
    ensure!(shares.iter().all(|&share| share <= 1.0), "the prefill read an expert twice");
    report.add("Reads of each expert", &ours.name, &shares);
    Ok(report)
}

/// The prompt is long enough to bring nearly every expert into memory.
pub(super) fn slice_in_memory(setup: &Setup) -> Result<Report> {
    let title = "K3 slice in memory: decode";
    let duel = Duel {
        title,
        gib: 22,
        prompt_tokens: 96,
        max_new: 33,
        repack: &[true, false],
        phases: &[Phase::Decode],
        warm: false,
    };
    Ok(duel.on_slice(setup)?.0)
}

pub(super) fn starter_in_memory(setup: &Setup) -> Result<Report> {
    let (title, phases) =
        ("Starter model in memory, BF16: a 512-token prompt", &[Phase::Decode, Phase::Prefill]);
    let duel = Duel {
        title,
        gib: 8,
        prompt_tokens: 512,
        max_new: 65,
        repack: &[true],
        phases,
        warm: true,
    };
    let request = Request::random(setup.starter()?, "bf16", duel.prompt_tokens, duel.max_new);
    Ok(duel.run(setup, &request, &setup.starter_gguf()?)?.0)
}

impl Duel {
    fn on_slice(&self, setup: &Setup) -> Result<(Report, Arm)> {
        let request = Request::random(setup.slice()?, "int8", self.prompt_tokens, self.max_new);
        self.run(setup, &request, &setup.slice_gguf()?)
    }

    /// The report, and our arm.
    fn run(&self, setup: &Setup, request: &Request, gguf: &Path) -> Result<(Report, Arm)> {
        let mut probe = request.on(setup.program("probe"), "run");
        probe.arg("--warm");
        let command = if self.warm { probe } else { request.deltafin(setup) };
        let ours = Arm::new("Deltafin", command).limited(self.gib, &request.model);
        let mut arms = vec![ours.expecting(&request.plain_ids(setup)?)];
        for &repack in self.repack {
            let mut peer = setup.script("peer_bench.py")?;
            peer.arg(gguf).args(&request.prompt).args(repack.then_some("--repack"));
            peer.args([
                "--max-new",
                &self.max_new.to_string(),
                "--threads",
                &setup::threads().to_string(),
            ]);
            let name = if repack { "llama.cpp, repacked" } else { "llama.cpp, mapped" };
            arms.push(Arm::new(name, peer).limited(self.gib, gguf));
        }
        alternate(setup, &mut arms)?;

        let settings = json!({
            "limit_gib": self.gib, "prompt_tokens": self.prompt_tokens, "max_new": self.max_new,
            "spine": request.spine, "peer": "llama-cpp-python 0.3.38",
        });
        let mut report = Report::new(self.title, settings);
        for phase in self.phases {
            let rates = |arm: &Arm| match phase {
                Phase::Decode => arm.stat("decode_tok_s"),
                Phase::Prefill => Ok(arm
                    .stat("first_token_s")?
                    .iter()
                    .map(|s| self.prompt_tokens as f64 / s)
                    .collect()),
            };
            let name = if matches!(phase, Phase::Decode) { "Decode" } else { "Prefill" };
            for arm in &arms {
                report.add(&format!("{name}, tokens/s"), &arm.name, &rates(arm)?);
            }
            for peer in &arms[1..] {
                let ratios = paired(&rates(&arms[0])?, &rates(peer)?, |ours, theirs| ours / theirs);
                report.add(&format!("{name}, Deltafin ÷ this"), &peer.name, &ratios);
            }
        }
        Ok((report, arms.swap_remove(0)))
    }
}
