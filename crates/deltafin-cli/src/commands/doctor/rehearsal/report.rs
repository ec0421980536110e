//! The rehearsal's report, which is meant to be pasted into a bug report and so names no path.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use deltafin_model::{Device, Plan};
use deltafin_storage::synthetic::{Scratch, ScratchDrive, Shape};
use deltafin_sys::size::decimal;

use super::checks::Verdict;
use super::timing::{Basis, PHASES, Timed};
use crate::commands::doctor::speed::{Projection, pace, wait};
use crate::commands::doctor::{machine, wired};
use crate::terminal;

/// Rises when a line changes its meaning.
const FORMAT: u32 = 1;
/// No one SSD reads more bytes a second.
const FASTEST_DRIVE: u64 = 16_000_000_000;
/// A token that takes this many times as long as projected points to a fault.
const FAR_BEHIND: f64 = 3.0;

pub(super) struct Report {
    lines: Vec<String>,
    /// What would help. It follows the lines.
    advice: Vec<String>,
    /// The paths that an error may name, each with what stands for it.
    private: Vec<(PathBuf, String)>,
    store_bytes: u64,
    is_wrong: bool,
    has_stopped: bool,
}

impl Report {
    pub(super) fn new(shape: &Shape, scratch: &Scratch, drives: usize) -> Self {
        let mut private = Vec::new();
        for (index, file) in (0..drives).map(|index| scratch.path(index)).enumerate() {
            private.push((file.to_owned(), format!("the scratch file on drive {}", index + 1)));
            private.extend(file.parent().map(|dir| (dir.into(), format!("drive {}", index + 1))));
        }
        private.push((scratch.weights().meta_dir().into(), "the temporary folder".into()));
        private.extend(std::env::home_dir().map(|home| (home, "~".into())));
        let Shape { layers, hidden, experts, .. } = shape;
        let model = format!(
            "model:   {layers} layers of width {hidden} with {experts} experts each, as synthetic \
             weights in {} of scratch files",
            decimal(scratch.bytes())
        );
        Self {
            lines: vec![model],
            advice: Vec::new(),
            private,
            store_bytes: Scratch::store_bytes(shape),
            is_wrong: false,
            has_stopped: false,
        }
    }

    /// `rates` has the bytes a second of each folder that holds experts.
    pub(super) fn drives(
        &mut self,
        drives: &[ScratchDrive],
        rates: &[(PathBuf, u64)],
        scratch: &Scratch,
    ) {
        for (index, ScratchDrive { folder, room, share }) in drives.iter().enumerate() {
            let (number, share) = (index + 1, percent(*share));
            let rate = rates.iter().find(|(at, _)| at == folder).map(|(_, rate)| *rate);
            let reads = rate.map_or("not measured".into(), |rate| format!("{}/s", decimal(rate)));
            let room = if *room == u64::MAX { "an unknown amount".into() } else { decimal(*room) };
            self.lines
                .push(format!("drive {number}: {reads}, {room} of room, {share} of the weights"));
            let doubt = if !scratch.is_direct(index) {
                "its file system refuses direct reads, so the page cache serves the scratch file"
            } else if rate > Some(FASTEST_DRIVE) {
                "that is faster than any one SSD, so a cache may be serving the scratch file"
            } else {
                continue;
            };
            self.more(format!(
                "NOT TO BE TRUSTED: {doubt}; Kimi K3 would then be slower than below"
            ));
        }
        let room = drives.iter().map(|drive| drive.room).fold(0, u64::saturating_add);
        if room < self.store_bytes {
            self.advice.push(format!(
                "a full install needs {}, and there is room for {}; add a --drive, or use \
                 `deltafin setup --stream`",
                decimal(self.store_bytes),
                decimal(room)
            ));
        }
    }

    pub(super) fn plan(&mut self, plan: &Plan) {
        self.lines.push(plan.to_string());
        self.lines.extend(wired::note(plan.budget, plan.beyond_gpu_limit));
    }

    pub(super) fn loaded(&mut self, bytes: u64, took: Duration) {
        self.lines.push(format!("load:    {} in {}", decimal(bytes), wait(took.as_secs_f64())));
    }

    pub(super) fn decode(&mut self, timed: &Timed, projection: &Projection<'_>) -> Result<()> {
        let basis = match timed.basis {
            Basis::Whole => "measured on the first token alone".into(),
            _ => basis(&timed.basis),
        };
        self.lines.push(format!("decode:  {}, {basis}", pace(1.0 / timed.seconds)));
        self.phases(timed);
        let (alike, real) = (projection.decode_hitting(timed.hit_rate)?, projection.decode()?);
        self.more(format!(
            "{} of the experts were cached, and {} of the prefetches were used",
            percent(timed.hit_rate),
            percent(timed.prefetches_used)
        ));
        self.more(format!("projected with that hit rate: {}", pace(alike)));
        self.more(format!(
            "projected with Kimi K3's routes, of which {} would be cached: {}",
            percent(real.hit_rate),
            pace(real.decode_tokens_per_second)
        ));
        if timed.seconds * alike > FAR_BEHIND {
            self.advice.push(
                "tokens are far slower than projected; close other programs and rehearse again, and \
                 if that does not help, send this report"
                    .into(),
            );
        }
        Ok(())
    }

    /// `projected` is in seconds and passes, and absent if the prompt does not fit.
    pub(super) fn prompt(
        &mut self,
        tokens: &str,
        timed: Option<&Timed>,
        projected: Option<(f64, usize)>,
    ) {
        match (timed, projected) {
            (Some(timed), _) => {
                let (wait, basis) = (wait(timed.seconds), basis(&timed.basis));
                self.lines.push(format!("prompt:  {tokens} tokens in {wait}, {basis}"));
                self.phases(timed);
                self.more(format!("a layer used {:.0} experts", timed.experts_per_layer));
            }
            (None, Some(_)) => {
                self.lines.push(format!("prompt:  {tokens} tokens were not run, for lack of time"));
            }
            (None, None) => self.lines.push(format!("prompt:  {tokens} tokens do not fit")),
        }
        if let Some((seconds, _)) = projected {
            self.more(format!("projected: {}", wait(seconds)));
        }
    }

    pub(super) fn gpu_shortages(&mut self, count: u64) {
        if count > 0 {
            self.advice.push(format!(
                "the GPU was fuller than planned {count} times; close what else uses it, or lower \
                 --vram, or --ram on a Mac"
            ));
        }
    }

    pub(super) fn advise(
        &mut self,
        decode: &Timed,
        prompt: &Timed,
        projection: &Projection<'_>,
    ) -> Result<()> {
        let plan = projection.plan;
        if plan.spine_streamed > 0 {
            self.advice.push(format!(
                "each further gigabyte of memory, up to {}, saves every token a gigabyte of reads",
                decimal(plan.spine_streamed)
            ));
        }
        if decode.waiting() >= 0.5 {
            let faster = projection.with_another_drive().decode()?.decode_tokens_per_second;
            self.advice.push(format!(
                "tokens mostly wait for the drives; with one more like the fastest, Kimi K3 is \
                 projected at {}",
                pace(faster)
            ));
        }
        let computing = match (decode.waiting() < 0.5, prompt.waiting() < 0.5) {
            (true, true) => "tokens and prompts",
            (true, false) => "tokens",
            (false, true) => "prompts",
            (false, false) => return Ok(()),
        };
        let remedy = match plan.device {
            Device::Cpu if deltafin_sys::machine::gpu_names().is_empty() => "a GPU would help",
            Device::Cpu => "the GPU was not used; see --device, and for NVIDIA `--features cuda`",
            _ if plan.vram.is_some() && plan.spine_resident > 0 => "more VRAM would help",
            _ => "only a faster GPU would help",
        };
        self.advice.push(format!("{computing} spend most of their time computing; {remedy}"));
        Ok(())
    }

    pub(super) fn check(&mut self, name: &str, verdict: Verdict) {
        self.is_wrong |= matches!(verdict, Verdict::Failed(_));
        self.lines.push(match verdict {
            Verdict::Passed(note) => format!("check:   {name}: passed, {note}"),
            Verdict::Failed(note) => format!("check:   {name}: FAILED, {note}"),
            Verdict::NotMade(note) => format!("check:   {name}: not made, since {note}"),
        });
    }

    pub(super) fn stopped_by(&mut self, error: &anyhow::Error) {
        self.has_stopped = true;
        let message = match error.downcast_ref() {
            // Its own message blames a download.
            Some(deltafin_model::Error::NotFinite) => "a logit is not a number".into(),
            _ => terminal::describe(error),
        };
        self.lines.push(format!("error:   {}", without_paths(message, &self.private)));
    }

    /// Fails, after printing, unless the rehearsal has passed.
    pub(super) fn print(&self, took: Duration) -> Result<()> {
        outln!("Deltafin rehearsal report, format {FORMAT}")?;
        machine::report()?;
        self.lines.iter().try_for_each(|line| outln!("{line}"))?;
        self.advice.iter().try_for_each(|advice| outln!("help:    {advice}"))?;
        let result = if self.is_wrong || self.has_stopped { "FAILED" } else { "passed" };
        outln!("result:  {result}, in {:.0} seconds", took.as_secs_f64())?;
        if self.is_wrong {
            bail!(
                "this machine computed wrong results; hold off the download, and send the report above"
            );
        } else if self.has_stopped {
            bail!(
                "the rehearsal stopped early; see the error in the report above, or send that report"
            );
        }
        Ok(())
    }

    fn phases(&mut self, timed: &Timed) {
        let shares = PHASES.iter().zip(timed.phases);
        let shares: Vec<_> =
            shares.map(|(name, share)| format!("{name}={}", percent(share))).collect();
        self.more(format!("{}, reading {}/s", shares.join(" "), decimal(timed.read_rate as u64)));
    }

    /// Continues the line before.
    fn more(&mut self, text: String) {
        self.lines.push(format!("         {text}"));
    }
}

fn basis(basis: &Basis) -> String {
    match basis {
        Basis::Tokens { count: 1, .. } => "measured on the second token".into(),
        Basis::Tokens { count, least, most } => {
            format!("measured on {count} tokens of {least:.2} to {most:.2} seconds")
        }
        Basis::Whole => "measured whole".into(),
        Basis::Scaled { layers, share } => {
            format!("scaled from its first {layers} layers, {} of the work", percent(*share))
        }
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// The longest paths go first, since they may lie within the others.
fn without_paths(mut text: String, private: &[(PathBuf, String)]) -> String {
    let mut private: Vec<_> = private.iter().filter(|(path, _)| path != Path::new("/")).collect();
    private.sort_by_key(|(path, _)| std::cmp::Reverse(path.as_os_str().len()));
    for (path, name) in private {
        text = text.replace(&*path.to_string_lossy(), name);
    }
    text
}

#[cfg(test)]
mod tests {
    use deltafin_storage::store::DriveOptions;
    use deltafin_storage::synthetic::survey;

    use super::*;

    #[test]
    fn a_wrong_result_or_an_error_fails_the_rehearsal_and_names_no_path() {
        let dir = tempfile::tempdir().unwrap();
        let drives = survey(&[DriveOptions::new(dir.path())], 1).unwrap();
        let scratch = Scratch::for_planning(&Shape::SMALL, &dir.path().join("c"), &drives).unwrap();
        let mut report = Report::new(&Shape::SMALL, &scratch, 1);
        let failure = |report: &Report| report.print(Duration::ZERO).unwrap_err().to_string();

        let (file, folder) = (scratch.path(0).display(), dir.path().display());
        report.stopped_by(&anyhow::anyhow!("{file} is cut; see {folder} and {folder}/c"));
        assert_eq!(
            report.lines[1],
            "error:   the scratch file on drive 1 is cut; see drive 1 and the temporary folder"
        );
        assert!(failure(&report).contains("stopped early"));
        report.check("known answer", Verdict::Failed("it differs".into()));
        assert!(failure(&report).contains("wrong results"));
    }
}
