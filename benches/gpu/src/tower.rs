//! The vision tower at its real size, with synthetic weights, on a screenshot.
//!
//! A run is all that an image adds to a prompt's pass: decoding the file, reading and uploading each layer's
//! weights, the layers, and fetching the rows.

use std::fs;
use std::io::Cursor;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use deltafin_kernels::{Backend, Gpu, Isa, Target};
use deltafin_model::internal::Tower;
use deltafin_model::text::{Image, ImageLimits};
use deltafin_storage::{OpenOptions, Weights};
use deltafin_tests::full_size::{self, SHARDS, Shard};
use image::{ImageFormat, Rgb, RgbImage};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// The width and the height.
    size: [u32; 2],
    /// Timed ones. On a GPU, one before them is not timed.
    runs: usize,
    /// Computes on the CPU.
    cpu: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { size: [1920, 1080], runs: 5, cpu: false }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    ensure!(options.runs > 0, "there must be at least one run");
    let ops = if options.cpu {
        Backend::cpu(Isa::best(), std::thread::available_parallelism()?.get())?
    } else {
        let target =
            Target::built().pop().context(r#"this build has no GPU; give {"cpu": true}"#)?;
        Backend::on(Gpu::open(target)?)?
    };
    let dir = tempfile::tempdir()?;
    let tower = Tower::open(&weights(dir.path())?)?;
    let image = ImageLimits::default().fit(&screenshot(options.size)?)?;

    // A GPU's pools keep what has been freed, so what they hold after a layer is its peak.
    let (free, mut scratch) = (ops.gpu().map(Gpu::free_memory).transpose()?, 0);
    let (resident, mut seconds) = (reset_peak_ram(), Vec::new());
    for is_timed in ops.gpu().map(|_| false).into_iter().chain(vec![true; options.runs]) {
        let (began, mut pass) = (Instant::now(), tower.start(&ops, &image));
        while pass.advance(&tower, &ops)?.is_none() {
            if let Some((gpu, free)) = ops.gpu().zip(free).filter(|_| !is_timed) {
                scratch = free.saturating_sub(gpu.unused_memory()?).max(scratch);
            }
        }
        // As a pass does, so that each run allocates anew.
        ops.gpu().map(Gpu::trim).transpose()?;
        seconds.extend(is_timed.then(|| began.elapsed().as_secs_f64()));
    }
    let need = tower.need(&ops, &image);
    let report = json!({
        "device": ops.gpu().map_or("CPU", Gpu::name),
        "size": options.size,
        "tokens": image.tokens(),
        "seconds": crate::spread(seconds),
        "gpu_scratch_bytes": free.map(|_| scratch),
        "peak_ram_bytes": resident.zip(peak_ram()).map(|(before, peak)| peak.saturating_sub(before)),
        "planned_bytes": { "working": need.working, "ram": need.ram },
    });
    println!("{report}");
    Ok(())
}

/// The last two shards, which hold the projector and the tower.
fn weights(dir: &Path) -> Result<Weights> {
    fs::write(dir.join("config.json"), full_size::config().to_string())?;
    let tensors =
        [SHARDS - 1, SHARDS].into_iter().flat_map(|number| full_size::shard(number).tensors);
    let declared = tensors.map(|tensor| (tensor.name, tensor.dtype, tensor.shape)).collect();
    crate::synthetic::write(&Shard::new("model.safetensors".into(), declared), dir)?;
    Ok(Weights::open(dir, &OpenOptions::default())?)
}

/// Lines of noise on white, like text.
fn screenshot([width, height]: [u32; 2]) -> Result<Image> {
    let ink =
        |x: u32, y: u32| (x * 7919 + y * 104_729).wrapping_mul(2_654_435_761).to_be_bytes()[0];
    let pixel = |x, y| Rgb([if y % 20 < 12 { ink(x, y) } else { 255 }; 3]);
    let mut file = Cursor::new(Vec::new());
    RgbImage::from_fn(width, height, pixel).write_to(&mut file, ImageFormat::Png)?;
    Ok(Image::new("the screenshot", file.into_inner()))
}

/// Has Linux forget the process's peak so far, and returns what it holds now.
fn reset_peak_ram() -> Option<u64> {
    fs::write("/proc/self/clear_refs", "5").ok()?;
    peak_ram()
}

fn peak_ram() -> Option<u64> {
    deltafin_benches::status_bytes("VmHWM:").map(|bytes| bytes as u64)
}
