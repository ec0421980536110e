//! Benchmarks of a GPU, each printed as a line of JSON. `check.sh` runs them all.
//!
//! `gpu-bench matmuls` times kernels, and `gpu-bench slice DIR` the K3 slice. `gpu-bench depth OPTIONS`
//! times K3 at full size, with synthetic weights on emulated drives. Its [options](depth::Options) are a
//! JSON object, as are [those](tower::Options) of `gpu-bench tower OPTIONS`, which times the vision tower.
//! `gpu-bench long-decode DIR` and `gpu-bench long-prompt DIR` compare slices of K3.1 and K3, which they
//! write into that folder.

mod depth;
mod matmuls;
mod slice;
mod synthetic;
mod tower;

use anyhow::{Result, bail};
use deltafin_benches::{long_context, spread};
use deltafin_model::Device;
use serde_json::Value;

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["matmuls"] => matmuls::run(),
        ["slice", dir] => slice::run(dir.as_ref()),
        ["depth", options] => depth::run(&serde_json::from_str(options)?),
        ["tower", options] => tower::run(&serde_json::from_str(options)?),
        ["long-decode", dir] => long_context::decode(dir.as_ref(), Device::Cuda(0)).map(print),
        ["long-prompt", dir] => long_context::prompt(dir.as_ref(), Device::Cuda(0)).map(print),
        _ => bail!(
            r#"give `matmuls`; `slice`, `long-decode` or `long-prompt` and a folder; `tower '{{}}'`; or `depth` and options such as '{{"prompts": [512]}}'"#
        ),
    }
}

fn print(result: Value) {
    println!("{result}");
}
