//! Progress bars with the time left. They are drawn on stderr, and only if that is a terminal.

use std::{
    sync::{LazyLock, OnceLock},
    time::{Duration, Instant},
};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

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
}

impl Bar {
    /// For work that is counted in bytes.
    pub(crate) fn bytes(label: impl Into<String>) -> Self {
        let template = "{prefix} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, \
                        {decimal_bytes_per_sec}, {eta} left";
        Self::new(label.into(), template)
    }

    /// For any other work.
    pub(crate) fn percent(label: impl Into<String>) -> Self {
        Self::new(label.into(), "{prefix} {wide_bar} {percent}%, {eta} left")
    }

    fn new(label: String, template: &'static str) -> Self {
        Self { label, template, created: Instant::now(), shown: OnceLock::new() }
    }

    pub(crate) fn set(&self, done: u64, total: u64) {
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

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some(bar) = self.shown.get() {
            bar.finish_and_clear();
            BARS.remove(bar);
        }
    }
}
