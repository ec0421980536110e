//! An emulated bus that is slower than the real one, for benchmarks.

use std::ffi::c_void;
use std::time::{Duration, Instant};

use candle_core::Result;
use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::{CudaStream, sys};
use parking_lot::Mutex;

/// The rate in bytes a second, and when the uploads that are queued will have ended.
static BUS: Mutex<Option<(f64, Instant)>> = Mutex::new(None);

/// From now on, weights reach an NVIDIA GPU at no more than this many bytes a second.
pub fn pace_uploads(bytes_per_s: f64) {
    *BUS.lock() = Some((bytes_per_s, Instant::now()));
}

/// Holds `stream` until the upload of `bytes` that has just been queued on it would have ended.
pub(super) fn hold(stream: &CudaStream, bytes: usize) -> Result<()> {
    unsafe extern "C" fn sleep_until(end: *mut c_void) {
        // SAFETY: it is the box from below, and the driver calls this once.
        let end = unsafe { Box::from_raw(end.cast::<Instant>()) };
        std::thread::sleep(end.saturating_duration_since(Instant::now()));
    }
    let Some((rate, end)) = &mut *BUS.lock() else { return Ok(()) };
    *end = Instant::now().max(*end) + Duration::from_secs_f64(bytes as f64 / *rate);
    let end = Box::into_raw(Box::new(*end)).cast();
    // SAFETY: the function calls nothing of CUDA's.
    unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(sleep_until), end) }.result().w()
}
