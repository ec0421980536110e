//! The kernels, compiled for the processor.
//!
//! clang compiles the Metal side of the source as C++ for OpenCL, which checks address spaces much as
//! Apple's compiler does, and each GPU thread is a fiber. `instructions.h` emulates NVIDIA's own
//! instructions. It says nothing of speed, nor whether Apple accepts the source.

use std::ops::Range;
use std::process::Command;
use std::sync::LazyLock;

use candle_core::{Error, Result, bail};
use libloading::Library;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::gpu::catalog::{KERNELS, Kernel};
use crate::gpu::source;

const LANGUAGE: &str = "-x clcpp -cl-std=clc++2021 -cl-no-stdinc -cl-single-precision-constant \
    -Xclang -cl-ext=-__opencl_c_generic_address_space,-__opencl_c_pipes,-__opencl_c_device_enqueue \
    -I. -Wall -Werror -Wno-unknown-attributes -Wno-pass-failed kernels.metal";
const OBJECT: &str = "-O1 -fPIC -march=native -ffp-contract=off -c -o kernels.o";
const LINKING: &str = "-O2 -fPIC -shared -U_FORTIFY_SOURCE -Wall -Werror \
    fibers.c kernels.o -lm -o kernels.so";

type Entry = unsafe extern "C" fn(*const usize);
type Dispatch = unsafe extern "C" fn(Entry, *const usize, u32, u32) -> bool;

/// Threadgroup memory and the fibers are static, so one kernel runs at a time.
static LIBRARY: LazyLock<std::result::Result<Mutex<Library>, String>> =
    LazyLock::new(|| compile().map(Mutex::new).map_err(|error| error.to_string()));

fn clang(kernels: &str, runs: &[&str]) -> Result<TempDir> {
    let dir = tempfile::tempdir()?;
    std::fs::write(dir.path().join("kernels.metal"), kernels)?;
    std::fs::write(dir.path().join("metal_stdlib"), include_str!("metal_stdlib"))?;
    std::fs::write(dir.path().join("fibers.c"), include_str!("fibers.c"))?;
    for flags in runs {
        let run = Command::new("clang").args(flags.split_whitespace()).current_dir(&dir).output();
        let output = run.map_err(|error| Error::msg(format!("cannot run clang: {error}")))?;
        if !output.status.success() {
            bail!("clang refuses the kernels: {}", String::from_utf8_lossy(&output.stderr));
        }
    }
    Ok(dir)
}

fn compile() -> Result<Library> {
    let mut kernels = source::emulated(include_str!("instructions.h"));
    for kernel in KERNELS {
        let (Kernel { name, params, .. }, count) = (kernel, kernel.buffers().count());
        kernels += &format!(
            "extern \"C\" void run_{name}(device const ulong* args) {{ {name}({}\
             *(constant {params}*)args[{count}], *(constant uint*)args[{count} + 1], \
             host_group(), host_thread()); }}\n",
            source::each_buffer(kernel, |index, kind| format!("({kind})args[{index}], ")),
        );
    }
    let dir = clang(&kernels, &[&format!("{LANGUAGE} {OBJECT}"), LINKING])?;
    // SAFETY: the library is the one just built, and runs nothing when it is loaded.
    unsafe { Library::new(dir.path().join("kernels.so")) }.map_err(Error::wrap)
}

/// Fails unless `source` stands alone, and the kernels can be run.
pub(in crate::gpu) fn check_syntax(source: &str) -> Result<()> {
    clang(source, &[&format!("{LANGUAGE} -fsyntax-only")])?;
    check()
}

/// Fails unless the kernels can be run.
pub(super) fn check() -> Result<()> {
    LIBRARY.as_ref().map(drop).map_err(Error::msg)
}

/// Runs these `groups` of a kernel on the buffers at `addresses`.
///
/// # Safety
/// As for [`Driver::launch`](crate::gpu::driver::Driver::launch).
pub(in crate::gpu) unsafe fn run(
    kernel: &Kernel,
    addresses: &[usize],
    params: &[u8],
    groups: Range<u32>,
) -> Result<()> {
    let args = [addresses, &[params.as_ptr() as usize, &raw const groups.start as usize]].concat();
    let library = LIBRARY.as_ref().map_err(Error::msg)?.lock();
    // SAFETY: the two functions have these types, there is an address for each argument, and the
    // caller vouches for what the kernel does with them.
    let in_step = unsafe {
        let entry = library.get::<Entry>(format!("run_{}", kernel.name)).map_err(Error::wrap)?;
        let dispatch = library.get::<Dispatch>("host_dispatch").map_err(Error::wrap)?;
        dispatch(*entry, args.as_ptr(), groups.len() as u32, kernel.threads as u32)
    };
    if !in_step {
        bail!("only some threads of {} reached a barrier or a shuffle", kernel.name);
    }
    Ok(())
}
