//! Hands the routers' choices to whoever writes a trace of them.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use deltafin_model::LayerRoutes;

type Report = Box<dyn Fn(Vec<LayerRoutes>, bool) + Send + Sync>;

pub(crate) struct Watcher {
    report: Report,
    passes: AtomicU64,
}

impl Watcher {
    pub(crate) fn new(report: Report) -> Self {
        Self { report, passes: AtomicU64::new(0) }
    }

    /// Takes one request's routes. Its passes are numbered anew, so that no two requests share one.
    pub(crate) fn follow(self: Arc<Self>, layers: usize) -> impl FnMut(Vec<LayerRoutes>) + Send {
        let (mut own, mut number) = (None, 0);
        move |mut routes| {
            for layer in &mut routes {
                if own.replace(layer.pass) != Some(layer.pass) {
                    number = self.passes.fetch_add(1, Ordering::Relaxed);
                }
                layer.pass = number;
            }
            let ends_pass = routes.iter().any(|routes| routes.layer + 1 == layers);
            (self.report)(routes, ends_pass);
        }
    }
}
