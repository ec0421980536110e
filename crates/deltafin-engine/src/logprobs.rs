//! Log probabilities from logits.

/// Those of `id` and of the `top` likeliest ids. The lower id wins a tie.
pub(crate) fn of(logits: &[f32], id: u32, top: usize) -> (f32, Vec<(u32, f32)>) {
    let most = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let total: f64 = logits.iter().map(|&logit| libm::exp(f64::from(logit) - most)).sum();
    let logprob = |logit: f32| (f64::from(logit) - most - libm::log(total)) as f32;

    let mut best: Vec<(u32, f32)> = Vec::with_capacity(top + 1);
    for (id, &logit) in (0..).zip(logits) {
        let rank = best.partition_point(|&(_, other)| other >= logit);
        if rank < top {
            best.insert(rank, (id, logit));
            best.truncate(top);
        }
    }
    let best = best.into_iter().map(|(id, logit)| (id, logprob(logit))).collect();
    (logprob(logits[id as usize]), best)
}

#[cfg(test)]
mod tests {
    #[test]
    fn they_are_the_logarithms_of_the_softmax_best_first() {
        let logits = [0.1f32, 0.3, 0.3, 0.25, 0.05].map(|share| share.ln() + 7.0);
        let (chosen, top) = super::of(&logits, 4, 3);
        assert!((chosen.exp() - 0.05).abs() < 1e-6 && (top[2].1.exp() - 0.25).abs() < 1e-6);
        assert_eq!(top.iter().map(|(id, _)| *id).collect::<Vec<_>>(), [1, 2, 3]);
    }
}
