//! Progress bars with the time left. They are drawn on stderr, and only if that is a terminal.

use std::io::{self, IsTerminal};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant};

use deltafin_sys::size::decimal;
use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

const LOG_EVERY: Duration = Duration::from_secs(60);

/// Work that ends sooner gets no bar, which would only flicker.
const DELAY: Duration = Duration::from_millis(300);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Runs `write` with the bars out of the way.
pub(super) fn suspend(write: impl FnOnce()) {
    BARS.suspend(write);
}

/// A bar that any thread may move. It vanishes when dropped.
pub(crate) struct Bar {
    label: String,
    template: &'static str,
    created: Instant,
    shown: OnceLock<ProgressBar>,
    /// When the last line was written in place of a bar, and what was done by then.
    logged: Option<Mutex<Option<(Instant, u64)>>>,
}

impl Bar {
    /// For work that is counted in bytes.
    pub(crate) fn bytes(label: impl Into<String>) -> Self {
        let template = "{prefix} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, \
                        {decimal_bytes_per_sec}, {eta} left";
        Self::new(label.into(), template)
    }

    /// For bytes that may take days. Without a terminal, it writes a line every minute.
    pub(crate) fn long(label: impl Into<String>) -> Self {
        let mut bar = Self::bytes(label);
        bar.logged = (!io::stderr().is_terminal()).then(Mutex::default);
        bar
    }

    /// For any other work.
    pub(crate) fn percent(label: impl Into<String>) -> Self {
        Self::new(label.into(), "{prefix} {wide_bar} {percent}%, {eta} left")
    }

    fn new(label: String, template: &'static str) -> Self {
        Self { label, template, created: Instant::now(), shown: OnceLock::new(), logged: None }
    }

    pub(crate) fn set(&self, done: u64, total: u64) {
        if let Some(Ok(mut logged)) = self.logged.as_ref().filter(|_| done > 0).map(Mutex::lock) {
            let (since, before) = *logged.get_or_insert((Instant::now(), done));
            if since.elapsed() >= LOG_EVERY && done > before {
                let rate = (done - before) as f64 / since.elapsed().as_secs_f64();
                say!("{}: {}", self.label, summary(done, total, rate));
                *logged = Some((Instant::now(), done));
            }
            return;
        }
        if self.created.elapsed() < DELAY {
            return;
        }
        let bar = self.shown.get_or_init(|| {
            let style = ProgressStyle::with_template(self.template).expect("a fixed template");
            let bar = BARS.add(ProgressBar::new(total).with_finish(ProgressFinish::AndClear));
            bar.set_style(style);
            bar.set_prefix(self.label.clone());
            bar.set_position(done);
            // What a resumed download already had says nothing about its speed.
            bar.reset_eta();
            bar
        });
        bar.set_length(total);
        bar.set_position(done);
    }
}

fn summary(done: u64, total: u64, rate: f64) -> String {
    let left = HumanDuration(Duration::from_secs(
        (total.saturating_sub(done) as f64 / rate).min(1e10) as u64,
    ));
    format!("{} of {}, {}/s, {left} left", decimal(done), decimal(total), decimal(rate as u64))
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some(bar) = self.shown.get() {
            bar.finish_and_clear();
            BARS.remove(bar);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_logged_line_has_bytes_rate_and_time_left() {
        let line = super::summary(200_000_000_000, 1_500_000_000_000, 5e6);
        assert_eq!(line, "200.0 GB of 1.50 TB, 5.0 MB/s, 3 days left");
    }
}
