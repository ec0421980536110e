//! Choosing the drafter and the length for each round.

mod lending;

use std::time::{Duration, Instant};

use deltafin_model::{DrafterStats, Error, HiddenStates};

use crate::acceptance::Acceptance;
use crate::length::{Candidate, CostModel};
use crate::{DraftLength, DraftRequest, DraftToken, Drafter, Effort, PassCosts};

/// The most draft tokens in a round. With the token before them, a pass then has 192 rows.
pub const MAX_DRAFT: usize = 191;

/// The share of the target's time that may go to asking drafters that have not been paying.
const PROBE_SHARE: f64 = 0.01;
/// The share of what a drafter saves that may go to probes as well.
const REINVESTED: f64 = 0.2;
/// The share of the target's time that drafters may have lost in all, at any moment. Only with such
/// a bound can a short answer not come out much slower than plain decoding.
const LOSS_SHARE: f64 = 0.025;
/// What must be left of that for a wrong draft, in plain passes.
const RESERVE: f64 = 0.5;
/// What is hoped of a drafter before it has been heard, in plain passes saved a round.
const FIRST_SAVING: f64 = 0.3;
/// What one round replaces of a drafter's average saving.
const SAVING_RATE: f64 = 0.1;
/// The most tokens that an answer is expected to have left.
const HORIZON: usize = 192;

/// One sequence's drafters, and how each has done.
pub struct Drafters {
    entries: Vec<Entry>,
    stats: Vec<DrafterStats>,
    length: DraftLength,
    max_draft: usize,
    /// The seconds that probes may take.
    allowance: f64,
    /// The seconds that drafting has saved, and those that it may lose.
    credit: f64,
}

struct Entry {
    drafter: Box<dyn Drafter>,
    /// Its place in the statistics.
    index: usize,
    acceptance: Acceptance,
    /// The plain passes that asking it saves in a round, beyond what those before it offer and
    /// before the cost of its shortest draft.
    saving: f64,
    /// When it was last asked, in tokens.
    asked_at: usize,
}

impl Entry {
    /// Whether asking it is likely to save more than it costs, for `ahead` more tokens. The effort
    /// is in plain passes.
    fn pays(&self, Effort { backlog, draft }: Effort, ahead: f64, rival: &Candidate) -> bool {
        // It would have to add to what is already on offer, which gets less likely as that grows.
        self.saving > (draft + backlog / ahead) * (1.0 + rival.saving)
    }
}

/// The tokens to check in the coming pass.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Draft {
    /// Empty for a plain step.
    pub ids: Vec<u32>,
    /// How many draft tokens their drafter had, before the length was chosen.
    pub candidates: usize,
    drafter: usize,
    /// What a token takes without drafts.
    token_seconds: f64,
}

impl Default for Drafters {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            stats: Vec::new(),
            length: DraftLength::Auto,
            max_draft: MAX_DRAFT,
            allowance: 0.0,
            credit: 0.0,
        }
    }
}

impl Drafters {
    /// Adds a drafter. They are asked in this order, so the cheapest should come first.
    #[must_use]
    pub fn with(mut self, drafter: impl Drafter + 'static) -> Self {
        self.entries.push(Entry {
            index: self.stats.len(),
            acceptance: Acceptance::default(),
            saving: FIRST_SAVING,
            asked_at: 0,
            drafter: Box::new(drafter),
        });
        let name = self.entries[self.entries.len() - 1].drafter.name().to_owned();
        let mut stats = DrafterStats::default();
        stats.name = name;
        self.stats.push(stats);
        self
    }

    /// How the length is chosen.
    #[must_use]
    pub fn draft_length(self, length: DraftLength) -> Self {
        Self { length, ..self }
    }

    /// Lowers the most draft tokens in a round from [`MAX_DRAFT`].
    #[must_use]
    pub fn max_draft(self, drafted: usize) -> Self {
        Self { max_draft: drafted.min(MAX_DRAFT), ..self }
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// What each has done since [`begin`](Self::begin).
    pub fn stats(&self) -> &[DrafterStats] {
        &self.stats
    }

    /// Starts an answer to `prompt`, which may resemble `prediction`.
    pub fn begin(&mut self, prompt: &[u32], prediction: &[u32]) {
        for stats in &mut self.stats {
            (stats.proposed, stats.accepted, stats.seconds) = (0, 0, 0.0);
        }
        for entry in &mut self.entries {
            entry.drafter.begin(prompt, prediction);
            entry.acceptance.expect(0, &[]);
            entry.asked_at = 0;
        }
    }

    /// The layers to [capture](deltafin_model::Feed::capture_hidden) in every pass.
    pub fn hidden_layers(&self) -> &[usize] {
        let mut hidden = self.entries.iter().map(|entry| entry.drafter.hidden_layers());
        hidden.find(|hidden| !hidden.is_empty()).unwrap_or_default()
    }

    /// Hands on what a pass captured.
    pub fn follow(&mut self, hidden: &HiddenStates) {
        let reader =
            self.entries.iter().position(|entry| !entry.drafter.hidden_layers().is_empty());
        let Some(index) = reader else { return };
        let (entry, began) = (&mut self.entries[index], Instant::now());
        let result = entry.drafter.follow(hidden);
        self.stats[entry.index].seconds += began.elapsed().as_secs_f64();
        if let Err(error) = result {
            Self::warn(self.entries.remove(index).drafter.name(), &error);
        }
    }

    /// Notes time that the target spent on this sequence, of which drafters may risk a small share.
    pub fn target_worked(&mut self, time: Duration) {
        self.allowance += PROBE_SHARE * time.as_secs_f64();
        self.credit += LOSS_SHARE * time.as_secs_f64();
    }

    /// Drops the last drafter that holds memory, with a warning. Returns whether there was one.
    pub fn release_memory(&mut self) -> bool {
        let holder = self.entries.iter().rposition(|entry| entry.drafter.holds_memory());
        let Some(index) = holder else { return false };
        Self::warn(self.entries.remove(index).drafter.name(), &"the context needs its memory");
        true
    }

    /// The draft to follow `tokens`, for a pass that has `rows` without it: 1, unless other
    /// sequences share the pass. `limit` is the most draft tokens that the answer has room for, and an id
    /// for which `is_usable` is false ends the draft.
    pub fn draft(
        &mut self,
        tokens: &[u32],
        limit: usize,
        is_usable: impl Fn(u32) -> bool,
        (costs, rows): (&PassCosts, usize),
    ) -> Draft {
        let (mut best, mut draft) = (Candidate::PLAIN, Draft::default());
        let (ahead, limit) = (limit.min(HORIZON) as f64, limit.min(self.max_draft));
        if limit == 0 || tokens.is_empty() {
            return draft;
        }
        let rows = rows.max(1);
        let plain = costs.one_row().map(|seconds| seconds * costs.relative(rows));
        let in_passes = |seconds: f64| plain.map_or(0.0, |plain| seconds / plain);
        let cost_model =
            CostModel::new(self.length, costs, rows, limit).credit(in_passes(self.credit));
        let probed = self.next_probe(tokens);

        self.entries.retain_mut(|entry| {
            entry.acceptance.score(tokens);
            let effort = entry.drafter.effort(tokens);
            let price = effort.backlog + effort.draft;
            let scaled =
                Effort { backlog: in_passes(effort.backlog), draft: in_passes(effort.draft) };
            let pays = plain.is_some() && entry.pays(scaled, ahead, &best);
            let is_forced = self.length != DraftLength::Auto || price == 0.0;
            let is_due = is_forced || pays;
            let is_affordable = in_passes(self.credit - price) >= RESERVE;
            if !(is_forced || is_affordable && (pays || probed == Some(entry.index))) {
                return true;
            }

            let appetite = |drafted: &[DraftToken], seconds: f64| {
                cost_model.wants_more(&entry.acceptance.chances(drafted), in_passes(seconds))
            };
            let began = Instant::now();
            let proposed =
                entry.drafter.propose(DraftRequest { tokens, limit, appetite: &appetite });
            let took = began.elapsed().as_secs_f64();
            self.stats[entry.index].seconds += took;
            self.credit -= took;
            self.allowance -= if is_due { 0.0 } else { took.max(price) };
            let mut drafted = match proposed {
                Ok(drafted) => drafted,
                Err(Error::GpuLost(_)) => return true,
                Err(error) => {
                    Self::warn(entry.drafter.name(), &error);
                    return false;
                }
            };
            drafted.truncate(limit);
            entry.acceptance.expect(tokens.len(), &drafted);
            drafted.truncate(drafted.iter().take_while(|proposal| is_usable(proposal.id)).count());

            let proven = entry.acceptance.proven(&drafted);
            let candidate = cost_model.best(&entry.acceptance.chances(&drafted), proven);
            let is_better =
                candidate.length > 0 && (best.length == 0 || candidate.speed > best.speed);
            let gained = if is_better { (candidate.saving - best.saving).max(0.0) } else { 0.0 };
            let overrun = in_passes((took - price).max(0.0));
            entry.saving += SAVING_RATE * (gained - overrun.min(1.0) - entry.saving);
            entry.asked_at = tokens.len();
            if price > 0.0 {
                self.allowance += REINVESTED * (gained * plain.unwrap_or(0.0) - took).max(0.0);
            }
            if is_better {
                let ids = drafted[..candidate.length].iter().map(|proposal| proposal.id).collect();
                let (candidates, drafter) = (drafted.len(), entry.index);
                (best, draft) = (candidate, Draft { ids, candidates, drafter, token_seconds: 0.0 });
            }
            true
        });
        let plain = plain.unwrap_or(0.0);
        self.credit -= (best.time - 1.0) * plain;
        Draft { token_seconds: plain / rows as f64, ..draft }
    }

    /// Counts ids of `drafted` that a pass has checked, and ones that were kept.
    pub fn record(&mut self, draft: &Draft, proposed: usize, accepted: usize) {
        self.credit += accepted as f64 * draft.token_seconds;
        if let Some(stats) = self.stats.get_mut(draft.drafter) {
            stats.proposed += proposed as u64;
            stats.accepted += accepted as u64;
        }
    }

    /// The drafter with a price that has gone unasked the longest, if the allowance covers it.
    fn next_probe(&self, tokens: &[u32]) -> Option<usize> {
        let priced = self.entries.iter().filter_map(|entry| {
            let effort = entry.drafter.effort(tokens);
            Some((entry, effort.backlog + effort.draft)).filter(|(_, price)| *price > 0.0)
        });
        let (entry, price) = priced.min_by_key(|(entry, _)| entry.asked_at)?;
        (price <= self.allowance).then_some(entry.index)
    }

    /// Logs that a drafter is left out, and why.
    pub fn warn(name: &str, reason: &dyn std::fmt::Display) {
        tracing::warn!(
            "going on without the {name} drafter, which changes only the speed: {reason}"
        );
    }
}
