//! When to try again, and how long to wait first.

use std::time::Duration;

use crate::{Error, Result};

const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(900);
/// A wrong answer can come from one bad node of a CDN, but waiting rarely cures it.
const WRONG_ANSWERS: u32 = 6;
/// Someone who is offline, or has mistyped the endpoint, should hear so at once.
const TRIES_BEFORE_CONTACT: u32 = 3;

/// How one request failed.
pub(super) enum Failure {
    /// Trying again cannot help.
    Fatal(Error),
    /// The connection failed or the server is busy, perhaps saying for how long.
    Passing(Error, Option<Duration>),
    /// The server answered, but not with what was asked for.
    Wrong(Error),
}

/// The seconds until every used-up quota in a `RateLimit` header, such as `"api";r=0;t=55`, is reset.
pub(super) fn reset_seconds(header: &str) -> Option<u64> {
    let reset = |quota: &str| {
        let value =
            |key| quota.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse().ok());
        value("t=").filter(|_| value("r=").is_none_or(|left: u64| left == 0))
    };
    header.split(',').filter_map(reset).max()
}

/// Counts the failures since the last progress.
#[derive(Debug, Clone)]
pub(super) struct Backoff {
    retries: u32,
    first_pause: Duration,
    failures: u32,
    wrong_answers: u32,
}

impl Backoff {
    pub(super) fn new(retries: u32, first_pause: Duration) -> Self {
        Self { retries, first_pause, failures: 0, wrong_answers: 0 }
    }

    pub(super) fn progressed(&mut self) {
        (self.failures, self.wrong_answers) = (0, 0);
    }

    /// The pause before the next try, or the error if there is to be none.
    pub(super) fn pause(&mut self, failure: Failure, contacted: bool) -> Result<Duration> {
        let (error, asked) = match failure {
            Failure::Fatal(error) => return Err(error),
            Failure::Passing(error, asked) => (error, asked),
            Failure::Wrong(error) => {
                self.wrong_answers += 1;
                (error, None)
            }
        };
        let doubled = self.first_pause.saturating_mul(1 << self.failures.min(20));
        self.failures += 1;
        if self.failures > self.retries
            || self.wrong_answers >= WRONG_ANSWERS
            || (!contacted && self.failures >= TRIES_BEFORE_CONTACT)
        {
            return Err(error);
        }
        let asked = asked.unwrap_or_default().min(LONGEST_RETRY_AFTER);
        let pause = doubled.min(LONGEST_PAUSE).max(asked);
        let reason = match &error {
            Error::Network { what, reason, .. } | Error::Answer { what, reason } => {
                format!("{what}: {reason}")
            }
            other => other.to_string(),
        };
        if pause >= Duration::from_secs(5) {
            tracing::warn!("{reason}; trying again in {} s", pause.as_secs());
        } else {
            tracing::debug!("{reason}; trying again");
        }
        Ok(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(seconds: Option<u64>) -> Failure {
        Failure::Passing(Error::Invalid("busy".into()), seconds.map(Duration::from_secs))
    }

    #[test]
    fn pauses_double_up_to_a_minute_and_progress_resets_them() {
        let mut backoff = Backoff::new(5, Duration::from_secs(10));
        let pauses = std::iter::from_fn(|| backoff.pause(busy(None), true).ok());
        assert_eq!(pauses.map(|p| p.as_secs()).collect::<Vec<_>>(), [10, 20, 40, 60, 60]);
        backoff.progressed();
        assert_eq!(backoff.pause(busy(None), true).unwrap().as_secs(), 10);
    }

    #[test]
    fn retry_after_is_obeyed_within_reason() {
        let mut backoff = Backoff::new(5, Duration::from_secs(1));
        assert_eq!(backoff.pause(busy(Some(300)), true).unwrap().as_secs(), 300);
        assert_eq!(backoff.pause(busy(Some(u64::MAX)), true).unwrap(), LONGEST_RETRY_AFTER);
    }

    #[test]
    fn only_a_quota_that_is_used_up_sets_the_pause() {
        assert_eq!(reset_seconds(r#""resolvers";r=0;t=55"#), Some(55));
        assert_eq!(reset_seconds(r#""day"; r=9; t=8000, "api"; r=0; t=7"#), Some(7));
        assert_eq!(reset_seconds(r#""api";r=3;t=200"#), None);
    }

    #[test]
    fn a_hub_that_never_answered_is_given_up_quickly() {
        let mut backoff = Backoff::new(100, Duration::from_secs(1));
        assert_eq!(std::iter::from_fn(|| backoff.pause(busy(None), false).ok()).count(), 2);
    }
}
