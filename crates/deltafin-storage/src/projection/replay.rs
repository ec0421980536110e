//! A projection's steps on a real cache, for tests to compare it with.

use std::thread::sleep;
use std::time::{Duration, Instant};

use deltafin_cache::{CacheError, Delivery, Depth, Expert, ExpertCache, ExpertUse, Fetch};

use super::machine::{Machine, Reading};
use super::{Figures, Rig, Routes, run};

/// Sleeps in the place of compute. Drives, sizes and prefetch are the cache's own.
pub(super) fn replay(
    routes: &Routes,
    rig: &Rig,
    cache: &ExpertCache,
) -> Result<Figures, CacheError> {
    let (first_layer, started) = (routes.spec.layers().start, Instant::now());
    run::run(&mut Real { cache, first_layer, started, fetch: None, batch: Vec::new() }, routes, rig)
}

struct Real<'a> {
    cache: &'a ExpertCache,
    first_layer: usize,
    started: Instant,
    fetch: Option<Fetch>,
    batch: Vec<Expert>,
}

impl Machine for Real<'_> {
    type Error = CacheError;

    fn reading(&self) -> Reading {
        let stats = self.cache.stats();
        let drives = self.cache.readers().stats().into_iter().map(|(_, drive)| drive).collect();
        let seconds = self.started.elapsed().as_secs_f64();
        Reading { seconds, hits: stats.hits, misses: stats.misses, drives }
    }

    fn request(&mut self, layer: usize, wanted: &[ExpertUse]) -> Result<(), CacheError> {
        self.fetch = Some(self.cache.request(self.first_layer + layer, wanted)?);
        Ok(())
    }

    fn next(&mut self, order: Delivery) -> Result<Vec<usize>, CacheError> {
        self.batch.clear();
        if let Some(fetch) = &mut self.fetch {
            self.batch = fetch.next(order)?;
        }
        Ok(self.batch.iter().map(Expert::id).collect())
    }

    fn set_depth(&mut self, depth: Depth) {
        self.cache.set_depth(depth);
    }

    fn wants_prediction(&self, layer: usize) -> bool {
        self.cache.wants_prediction(self.first_layer + layer)
    }

    fn prefetch(&mut self, layer: usize, experts: &[usize]) {
        self.cache.prefetch(self.first_layer + layer, experts);
    }

    fn compute(&mut self, seconds: f64) {
        sleep(Duration::from_secs_f64(seconds));
    }
}
