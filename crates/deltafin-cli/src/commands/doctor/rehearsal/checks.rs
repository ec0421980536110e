//! Whether the results are right.
//!
//! The routers' weights follow from all that was computed before them, and the host has them anyway. So
//! they vouch for each layer of a pass, even of one that was stopped early, and cost it no time.

use std::collections::BTreeMap;

use deltafin_model::{LayerRoutes, Spine};
use deltafin_storage::synthetic::{Random, Shape};

/// Later positions are in one run alone, so nothing can be compared with them.
const KEPT_POSITIONS: usize = 512;
/// How far a GPU may be from the CPU: in a router's weight, as a share of it, and in a logit. Over
/// K3's 93 layers, other rounding moves the first by 7e-6 and the second by 1e-4. Unrelated results are
/// about 1e-2 and 5 apart.
const WEIGHT_TOLERANCE: f32 = 3e-4;
const LOGIT_TOLERANCE: f32 = 1e-2;

/// What every CPU computes for the first position: a [digest](Trace::digest) after some layers, of
/// which the last is the head.
///
/// They change with the arithmetic and with the synthetic weights. The small model's test then fails, and
/// a failed check prints the new digests. Take K3's from a rehearsal with each spine.
type Known = &'static [(usize, u64)];
const K3_INT8: Known = &[
    (1, 0x0faf3f9cfebee8a6),
    (4, 0x417e29782863973b),
    (16, 0xdf090916f1ac7bd4),
    (48, 0x5b25072294d224b5),
    (93, 0x6cebe286a6aeb83c),
];
const K3_BF16: Known = &[
    (1, 0x80afcd1d4842f129),
    (4, 0xbfa4abdbf5a8ea12),
    (16, 0x70f260026d95e53d),
    (48, 0xf6557ce228f05a64),
    (93, 0x4eab5654d66a8fbe),
];
const SMALL_INT8: Known = &[(1, 0x3498127f03bec40b), (6, 0xc74b86579d4516e4)];
const SMALL_BF16: Known = &[(1, 0x87ffecd6db13efe6), (6, 0xc9ccdd0698dc678f)];

/// A check's result, with what it covered or found.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Passed(String),
    Failed(String),
    NotMade(String),
}

/// The experts that one position chose in one layer, best first, with their weights.
type Picks = Vec<(u32, f32)>;

/// What a run computed.
#[derive(Clone, Default)]
pub(super) struct Trace {
    /// For each layer with experts, the picks of each position.
    layers: BTreeMap<usize, Vec<Picks>>,
    /// By position.
    logits: BTreeMap<usize, Vec<f32>>,
    is_closed: bool,
}

impl Trace {
    pub(super) fn add_routes(&mut self, routes: LayerRoutes) {
        if self.is_closed {
            return;
        }
        let positions = self.layers.entry(routes.layer).or_default();
        let rows = routes.ids.chunks(routes.top_k).zip(routes.weights.chunks(routes.top_k));
        for (ids, weights) in rows.take(KEPT_POSITIONS - positions.len()) {
            positions.push(ids.iter().copied().zip(weights.iter().copied()).collect());
        }
    }

    /// Takes no further routes once a pass has started again, since their positions are then not known.
    pub(super) fn pass_restarted(&mut self) {
        self.is_closed = !self.layers.is_empty();
    }

    pub(super) fn add_logits(&mut self, position: usize, logits: &[f32]) {
        self.logits.insert(position, logits.to_vec());
    }

    /// Of the first position's bits up to layer `last`, if the run got there. The head is the layer
    /// after the model's last.
    fn digest(&self, last: usize, shape: &Shape) -> Option<u64> {
        let mut words = Vec::new();
        for layer in 1..=last.min(shape.layers - 1) {
            let picks = self.layers.get(&layer)?.first()?;
            words.extend(picks.iter().flat_map(|(id, weight)| [*id, weight.to_bits()]));
        }
        if last == shape.layers {
            words.extend(self.logits.get(&0)?.iter().map(|logit| logit.to_bits()));
        }
        Some(words.into_iter().fold(0, |digest, word| Random(digest ^ u64::from(word)).word()))
    }

    /// Each layer that both have, with the positions that both have.
    fn shared<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (usize, Vec<(&'a Picks, &'a Picks)>)> {
        self.layers.iter().filter_map(|(layer, ours)| {
            Some((*layer, ours.iter().zip(other.layers.get(layer)?).collect()))
        })
    }
}

pub(super) fn finite(traces: &[&Trace]) -> Verdict {
    let picks = traces.iter().flat_map(|trace| trace.layers.values().flatten().flatten());
    let logits = traces.iter().flat_map(|trace| trace.logits.values());
    let mut values = picks.map(|(_, weight)| weight).chain(logits.clone().flatten());
    if !values.all(|value| value.is_finite()) {
        return Verdict::Failed("a router's weight or a logit is not a number".into());
    }
    Verdict::Passed(match logits.count() {
        0 => "in the routers; no pass reached its logits".into(),
        rows => format!("in the routers, and in the logits of {}", positions(rows)),
    })
}

/// Two runs of one model that took the same tokens in different passes.
pub(super) fn same_bits(first: &Trace, second: &Trace) -> Verdict {
    let bits = |picks: &Picks| -> Vec<_> {
        picks.iter().map(|(id, weight)| (*id, weight.to_bits())).collect()
    };
    let mut covered = None;
    for (layer, pairs) in first.shared(second) {
        if let Some(position) = pairs.iter().position(|(a, b)| bits(a) != bits(b)) {
            return Verdict::Failed(format!("position {position} differs in layer {layer}"));
        }
        covered = Some(format!("{} up to layer {layer}", positions(pairs.len())));
    }
    covered.map_or(Verdict::NotMade("no layer was reached".into()), Verdict::Passed)
}

/// A GPU's run against the CPU's. Their last bits differ, so a near tie may give them another expert.
/// From there on, that position and all later ones rightly differ, and are left out.
pub(super) fn close(gpu: &Trace, cpu: &Trace) -> Verdict {
    let (mut comparable, mut widest, mut covered) = (usize::MAX, 0f32, None);
    for (layer, pairs) in gpu.shared(cpu) {
        let pairs = &pairs[..pairs.len().min(comparable)];
        for (position, (ours, theirs)) in pairs.iter().enumerate() {
            let gap = largest(ours.iter().zip(*theirs).map(|(a, b)| (a.1 / b.1 - 1.0).abs()));
            let is_shared = |pick: &(u32, f32)| theirs.iter().any(|other| other.0 == pick.0);
            let agreeing = ours.iter().take_while(|pick| is_shared(pick)).count();
            if gap > WEIGHT_TOLERANCE || agreeing + 1 < ours.len() {
                return Verdict::Failed(format!(
                    "position {position} is routed otherwise in layer {layer}, with weights {gap:.1e} apart"
                ));
            }
            if agreeing < ours.len() {
                comparable = comparable.min(position);
            }
            widest = widest.max(gap);
        }
        if !pairs.is_empty() {
            covered = Some(format!("{} up to layer {layer}", positions(pairs.len())));
        }
    }
    let Some(covered) = covered else { return Verdict::NotMade("no layer was reached".into()) };
    let mut note = format!("{covered}, with weights within {widest:.1e}");
    for (position, ours) in gpu.logits.range(..comparable) {
        let Some(theirs) = cpu.logits.get(position) else { continue };
        let gap = largest(ours.iter().zip(theirs).map(|(a, b)| (a - b).abs()));
        if gap > LOGIT_TOLERANCE {
            return Verdict::Failed(format!(
                "the logits of position {position} are {gap:.1e} apart"
            ));
        }
        note += &format!(" and logits within {gap:.1e}");
    }
    Verdict::Passed(note)
}

/// A CPU's run from the rehearsal's first token.
pub(super) fn known_answer(cpu: &Trace, shape: &Shape, spine: Spine) -> Verdict {
    let known = match (*shape == Shape::K3, spine == Spine::Int8) {
        (true, true) => K3_INT8,
        (true, false) => K3_BF16,
        (false, true) => SMALL_INT8,
        (false, false) => SMALL_BF16,
    };
    let digest = |&(layer, _): &(usize, u64)| Some((layer, cpu.digest(layer, shape)?));
    let found: Vec<_> = known.iter().map_while(digest).collect();
    if !known.starts_with(&found) {
        let list = found.iter().map(|(layer, digest)| format!("({layer}, {digest:#018x})"));
        let list = list.collect::<Vec<_>>().join(", ");
        return Verdict::Failed(format!("the digests after these layers are {list}"));
    }
    match found.last() {
        None => Verdict::NotMade("no layer was reached".into()),
        Some((layer, _)) if *layer == shape.layers => {
            Verdict::Passed("bit for bit, in every layer and the logits".into())
        }
        Some((layer, _)) => Verdict::Passed(format!("bit for bit up to layer {layer}")),
    }
}

/// A gap that is not a number counts as endless.
fn largest(gaps: impl Iterator<Item = f32>) -> f32 {
    gaps.map(|gap| if gap.is_nan() { f32::INFINITY } else { gap }).fold(0.0, f32::max)
}

fn positions(count: usize) -> String {
    if count == 1 { "1 position".into() } else { format!("{count} positions") }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use deltafin_model::{Device, Model};
    use deltafin_storage::store::DriveOptions;
    use deltafin_storage::synthetic::{Scratch, survey};

    use super::super::timing::Run;
    use super::*;

    /// The small model's run from the rehearsal's first token, and the same tokens as a prompt.
    fn traces(spine: Spine, edit: impl FnOnce(&mut serde_json::Value)) -> [Trace; 2] {
        let (dir, shape) = (tempfile::tempdir().unwrap(), Shape::SMALL);
        let mut config = shape.config();
        edit(&mut config["text_config"]);
        std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
        let drives = survey(&[DriveOptions::new(dir.path())], 1).unwrap();
        let scratch = Scratch::write(&shape, dir.path(), &drives, &|_, _| ()).unwrap();
        let builder = Model::builder(&dir).weights(scratch.weights().clone());
        let model = builder.device(Device::Cpu).spine(spine).open().unwrap();
        let (first, time) = (Random(1).below(shape.vocab) as u32, Duration::from_secs(3600));
        let decode = Run::of(&model, &[first], 4, time).unwrap();
        let prompt = Run::of(&model, &decode.ids[..4], 1, time).unwrap();
        [decode.trace, prompt.trace]
    }

    fn changed(trace: &Trace, edit: impl FnOnce(&mut Picks)) -> Trace {
        let mut trace = trace.clone();
        edit(&mut trace.layers.get_mut(&3).unwrap()[2]);
        trace
    }

    #[track_caller]
    fn assert_verdict(verdict: Verdict, start: &str) {
        let text = format!("{verdict:?}").replace('"', "");
        assert!(text.starts_with(start), "{text}");
    }

    #[test]
    fn the_known_answers_pass_and_slightly_other_maths_fails() {
        for spine in [Spine::Int8, Spine::Bf16] {
            let [right, _] = traces(spine, |_| ());
            assert_verdict(known_answer(&right, &Shape::SMALL, spine), "Passed(bit for bit, in");
            let [wrong, _] = traces(spine, |text| text["activation_situ_beta"] = 3.9.into());
            assert_verdict(known_answer(&wrong, &Shape::SMALL, spine), "Failed");
            assert_verdict(close(&wrong, &right), "Failed");

            let mut wrong_head = right.clone();
            wrong_head.logits.get_mut(&0).unwrap()[7] += 0.1;
            assert_verdict(known_answer(&wrong_head, &Shape::SMALL, spine), "Failed");
            assert_verdict(close(&wrong_head, &right), "Failed(the logits");
            wrong_head.logits.clear();
            let partial = known_answer(&wrong_head, &Shape::SMALL, spine);
            assert_verdict(partial, "Passed(bit for bit up to layer 1)");
        }
    }

    #[test]
    fn one_differing_bit_is_not_the_same_and_is_close() {
        let [decode, prompt] = traces(Spine::Int8, |_| ());
        assert_verdict(same_bits(&decode, &prompt), "Passed(4 positions up to layer 5)");
        let off = changed(&prompt, |picks| picks[5].1 = picks[5].1.next_up());
        assert_verdict(same_bits(&decode, &off), "Failed(position 2 differs in layer 3)");
        assert_verdict(close(&off, &decode), "Passed(4 positions up to layer 5");
        assert_verdict(same_bits(&decode, &Trace::default()), "NotMade");

        let undefined = changed(&prompt, |picks| picks[5].1 = f32::NAN);
        assert_verdict(finite(&[&decode, &prompt]), "Passed");
        assert_verdict(finite(&[&decode, &undefined]), "Failed");
        assert_verdict(close(&undefined, &decode), "Failed");
    }

    #[test]
    fn only_the_last_expert_may_differ_and_what_follows_from_it_is_left_out() {
        let [decode, prompt] = traces(Spine::Int8, |_| ());
        let mut tied = changed(&prompt, |picks| picks[15].0 = 999);
        tied.layers.get_mut(&4).unwrap()[3][0].1 *= 2.0;
        assert_verdict(close(&tied, &decode), "Passed(2 positions up to layer 5");
        tied.layers.get_mut(&4).unwrap()[1][0].1 *= 1.001;
        assert_verdict(close(&tied, &decode), "Failed(position 1");
        assert_verdict(close(&changed(&prompt, |picks| picks[3].0 = 999), &decode), "Failed");
    }
}
