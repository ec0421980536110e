//! A GPU with memory of its own, and the CPU beside it.
//!
//! Both give the same bits for row-int8 and MXFP4 weights. So a matrix that lies in RAM can be
//! multiplied there, while the GPU multiplies its own, and only the rows cross the bus.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use candle_core::{Result, Tensor};
use parking_lot::Mutex;

use crate::matrix::Format;
use crate::op::Rows;
use crate::{Backend, Gpu, Matrix};

/// The CPU is timed apart for passes of 1, 2, up to 4, up to 8 rows and so on.
const CLASSES: usize = 10;

/// The most rows for each kind of [`Work`]. Beyond them its results would take much RAM.
const MOST_ROWS: [usize; 2] = [64, 1 << (CLASSES - 1)];

/// A CPU that needs more than this many times as long as the bus would not repay the waits for it.
const MOST_COST: f64 = 4.0;

/// A bus that has no spine to carry and beats the CPU also keeps up with the drives. The CPU would
/// then only take processors from the readers.
const MOST_COST_WITH_A_FREE_BUS: f64 = 1.0;

/// The weight of each new measurement.
const LEARNING: f64 = 0.125;

/// The two kinds of weights, which cost the CPU different times.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// Row-int8 matrices, each for all rows.
    Spine,
    /// MXFP4 experts, each for the rows that chose it.
    Experts,
}

/// Says how to share the weights in RAM between the CPU and the bus, from their measured rates.
///
/// The bus takes the spine first, which can be uploaded a layer ahead, and experts only if it then
/// has time to spare.
pub struct Split {
    upload_s_per_byte: f64,
    /// The bytes of MXFP4 experts that a row needs in a layer.
    expert_bytes: f64,
    /// For each kind of work and class of pass, the CPU's time for a byte over that of its upload.
    costs: Mutex<[[f64; CLASSES]; 2]>,
    /// What the GPU lacked of the latest layer's spine.
    spine_bytes: AtomicU64,
    fixed_share: Option<f64>,
    cpu_bytes: AtomicU64,
}

impl Split {
    /// Times the uploads of `gpu`. The CPU is timed as it works, and until then taken for a match.
    /// A row needs `expert_bytes` of MXFP4 experts in a layer.
    pub fn measure(gpu: &Gpu, expert_bytes: u64) -> Result<Self> {
        Ok(Self::new(gpu.time_uploads()?, expert_bytes))
    }

    /// For tests: always has this share uploaded.
    pub fn fixed(share: f64) -> Self {
        Self { fixed_share: Some(share), ..Self::new(1.0, 0) }
    }

    fn new(upload_s_per_byte: f64, expert_bytes: u64) -> Self {
        let (costs, expert_bytes) = (Mutex::new([[1.0; CLASSES]; 2]), expert_bytes as f64);
        let (spine_bytes, cpu_bytes) = Default::default();
        Self { upload_s_per_byte, expert_bytes, costs, spine_bytes, fixed_share: None, cpu_bytes }
    }

    /// A layer begins, of whose spine the GPU lacks `bytes`. Returns the share of them to upload for
    /// a pass of `rows`, so that the bus and the CPU end the layer together.
    pub fn spine_share(&self, rows: usize, bytes: u64) -> f64 {
        self.spine_bytes.store(bytes, Ordering::Relaxed);
        let Some(cost) = self.cost(Work::Spine, rows) else { return 1.0 };
        let experts =
            self.cost(Work::Experts, rows).unwrap_or(0.0) * self.expert_bytes * rows as f64;
        self.fixed_share.unwrap_or((cost + experts / bytes.max(1) as f64) / (1.0 + cost)).min(1.0)
    }

    /// The same for that layer's experts.
    pub fn expert_share(&self, rows: usize) -> f64 {
        let Some(cost) = self.cost(Work::Experts, rows) else { return 1.0 };
        let spine = self.spine_bytes.load(Ordering::Relaxed) as f64
            / (self.expert_bytes * rows as f64).max(1.0);
        self.fixed_share.unwrap_or((cost - spine) / (1.0 + cost)).max(0.0)
    }

    /// `None` if the CPU is to have none of this work.
    fn cost(&self, work: Work, rows: usize) -> Option<f64> {
        if rows > MOST_ROWS[work as usize] {
            return None;
        }
        let is_bus_free = self.spine_bytes.load(Ordering::Relaxed) == 0;
        let most_cost = if is_bus_free { MOST_COST_WITH_A_FREE_BUS } else { MOST_COST };
        let cost = &mut self.costs.lock()[work as usize][class(rows)];
        if *cost > most_cost {
            // A CPU that gets no work is not timed, so in time it is tried again.
            *cost *= 0.998;
            return None;
        }
        Some(*cost)
    }

    /// The bytes of weights that the CPU has multiplied.
    pub fn cpu_bytes(&self) -> u64 {
        self.cpu_bytes.load(Ordering::Relaxed)
    }

    /// Has the CPU `compute` on `matrices` for a pass of `rows` and send the results, and learns from its time.
    pub(crate) fn timed<T>(
        &self,
        (work, rows): (Work, usize),
        matrices: &[Matrix<'_>],
        compute: impl FnOnce() -> T,
    ) -> T {
        let (start, result) = (Instant::now(), compute());
        let bytes = matrices.iter().map(|matrix| matrix.bytes.len()).sum();
        self.record((work, rows), bytes, start.elapsed().as_secs_f64());
        result
    }

    fn record(&self, (work, rows): (Work, usize), bytes: usize, seconds: f64) {
        // The time of a small matrix is mostly that of waking the threads.
        const TELLING_BYTES: f64 = 16e6;
        self.cpu_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        let cost = &mut self.costs.lock()[work as usize][class(rows)];
        let found = (seconds / bytes as f64 / self.upload_s_per_byte).min(4.0 * *cost);
        *cost += LEARNING * (bytes as f64 / TELLING_BYTES).min(1.0) * (found - *cost);
    }
}

fn class(rows: usize) -> usize {
    (rows.next_power_of_two().ilog2() as usize).min(CLASSES - 1)
}

impl Backend {
    /// The split, if it leaves `matrix` to the CPU.
    pub(crate) fn split_for(&self, matrix: &Matrix<'_>) -> Option<&Split> {
        self.split().filter(|_| matrix.place.is_none() && matrix.format() != Format::Bf16)
    }

    /// Each matrix is multiplied where it lies.
    pub(crate) fn linears_beside(
        &self,
        gpu: &Gpu,
        x: &Tensor,
        matrices: &[Matrix<'_>],
    ) -> Result<Vec<Tensor>> {
        let Some(split) = matrices.iter().find_map(|matrix| self.split_for(matrix)) else {
            return gpu.linears(x, matrices);
        };
        let is_ours = |matrix: &Matrix<'_>| self.split_for(matrix).is_some();
        let (ours, theirs): (Vec<_>, Vec<_>) = matrices.iter().copied().partition(is_ours);
        let ((rows, width), has_x) = (x.dims2()?, gpu.fence()?);
        let on_gpu = if theirs.is_empty() { Vec::new() } else { gpu.linears(x, &theirs)? };
        let values = gpu.fetch(x, &has_x)?;
        let on_cpu = split.timed((Work::Spine, rows), &ours, || -> Result<Vec<_>> {
            let outs = self.linears_on_cpu(Rows::new(&values, width), &ours)?;
            outs.iter().map(|out| gpu.send(out, rows)).collect()
        })?;
        let mut outs = [on_gpu.into_iter(), on_cpu.into_iter()];
        Ok(matrices.iter().flat_map(|matrix| outs[usize::from(is_ours(matrix))].next()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The CPU has needed `cost` times as long as the bus for a while, and a row needs 1,000 bytes of experts.
    fn after(cost: f64) -> Split {
        let split = Split::new(1.0 / f64::from(1 << 30), 1000);
        for work in [Work::Spine, Work::Experts] {
            (0..100).for_each(|_| split.record((work, 1), 1 << 30, cost));
        }
        split
    }

    #[test]
    fn the_bus_and_the_cpu_end_a_layer_together() {
        for (cost, spine) in
            [(0.25, 0.0), (0.25, 100.0), (0.25, 1500.0), (3.0, 1500.0), (3.0, 9000.0)]
        {
            let split = after(cost);
            let shares = [split.spine_share(1, spine as u64), split.expert_share(1)];
            let uploaded = shares[0] * spine + shares[1] * 1000.0;
            assert!((uploaded / ((spine + 1000.0 - uploaded) * cost) - 1.0).abs() < 0.01);
            assert!(shares[0] == 1.0 || shares[1] == 0.0);
        }
    }

    #[test]
    fn a_free_bus_that_beats_the_cpu_takes_every_expert() {
        let split = after(2.0);
        split.spine_share(1, 0);
        assert_eq!(split.expert_share(1), 1.0);
        split.spine_share(1, 500);
        assert!(split.expert_share(1) < 0.6);
    }

    #[test]
    fn long_passes_upload_everything_and_a_slow_cpu_is_tried_again() {
        let split = after(20.0);
        assert_eq!([split.spine_share(65, 1 << 30), split.expert_share(513)], [1.0; 2]);
        assert_eq!([split.spine_share(1, 1 << 30), split.expert_share(1)], [1.0; 2]);
        assert!((0..1000).any(|_| split.expert_share(1) < 1.0));
    }
}
