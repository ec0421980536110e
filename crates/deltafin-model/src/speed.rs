//! How fast a device computes, for projections.

use std::time::{Duration, Instant};

use deltafin_kernels::Matrix;

use crate::{Plan, Result, device};

/// Large enough to keep a GPU busy, and small enough to be quick on a CPU.
const WIDTH: usize = 4096;
const ROWS: usize = 192;
const TIME: Duration = Duration::from_millis(300);

impl Plan {
    /// Measures the arithmetic operations a second of a prompt's matmuls on its device.
    #[doc(hidden)]
    pub fn measure_flops(&self) -> Result<f64> {
        let gpu = self.device.open(false)?;
        let (bytes, scales) = (vec![1; WIDTH * WIDTH], vec![1.0; WIDTH]);
        let in_ram = Matrix::int8(&bytes, &scales, WIDTH)?;
        let on_gpu = gpu.as_ref().map(|gpu| gpu.copy(&[in_ram])).transpose()?;
        let matrix = on_gpu.as_ref().map_or(in_ram, |weights| weights.matrix(0));
        let rows = if gpu.is_some() { 8 * ROWS } else { ROWS };
        let ops = device::backend(gpu, self.threads, None)?;

        let (x, began, mut least) =
            (ops.upload(vec![1.0; rows * WIDTH], WIDTH)?, Instant::now(), Duration::MAX);
        while began.elapsed() < TIME {
            let start = Instant::now();
            ops.linear(&x, matrix)?;
            if let Some(gpu) = ops.gpu() {
                gpu.fence()?.wait()?;
            }
            least = least.min(start.elapsed());
        }
        Ok((2 * rows * WIDTH * WIDTH) as f64 / least.as_secs_f64())
    }
}
