//! Runs the kernels on the processor, for tests on machines without a GPU.
//!
//! clang compiles the Metal side of the source as C++ for OpenCL, which checks address spaces much as
//! Apple's compiler does, and each GPU thread is a fiber. `instructions.h` emulates NVIDIA's own
//! instructions. New tensors are full of NaN, so an output that is never written shows. It says nothing
//! of speed, nor whether Apple accepts the source.

mod vram;

use std::any::Any;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use candle_core::{
    CpuStorage, CustomOp1, Device, Error, Layout, Result, Shape, Storage, Tensor, Var, bail,
};
use libloading::Library;
use parking_lot::Mutex;

use self::vram::{Block, GRANULE, MARGIN, Source, Vram};
use super::catalog::{KERNELS, Kernel};
use super::driver::{Arg, Buffer, DeviceProperties, Driver, Fence, Memory};
use super::{Arithmetic, source};

const KERNEL_FLAGS: &str = "-x clcpp -cl-std=clc++2021 -cl-no-stdinc -cl-single-precision-constant \
    -Xclang -cl-ext=-__opencl_c_generic_address_space,-__opencl_c_pipes,-__opencl_c_device_enqueue \
    -I. -O1 -fPIC -march=native -ffp-contract=off -Wall -Werror -Wno-unknown-attributes \
    -Wno-pass-failed -c kernels.metal -o kernels.o";
const LIBRARY_FLAGS: &str = "-O2 -fPIC -shared -U_FORTIFY_SOURCE -Wall -Werror \
    fibers.c kernels.o -lm -o kernels.so";

type Entry = unsafe extern "C" fn(*const *const u8);
type Dispatch = unsafe extern "C" fn(Entry, *const *const u8, u32, u32) -> bool;

/// Threadgroup memory and the fibers are static, so one kernel runs at a time.
static LIBRARY: LazyLock<std::result::Result<Mutex<Library>, String>> =
    LazyLock::new(|| compile().map(Mutex::new).map_err(|error| error.to_string()));

pub(super) struct Host {
    pub(super) properties: DeviceProperties,
    pub(super) vram: Vram,
    /// A kernel that does nothing, for testing the start-up check.
    pub(super) skipped: Option<usize>,
}

impl Host {
    pub(super) fn open(shares_memory: bool, arithmetic: Arithmetic, bytes: u64) -> Result<Self> {
        LIBRARY.as_ref().map_err(Error::msg)?;
        let name = format!("the kernels on the processor ({arithmetic:?})");
        let properties = DeviceProperties {
            name,
            shares_memory,
            arithmetic,
            alignment: 4,
            processors: 3,
            granule: GRANULE,
            margin: MARGIN,
        };
        Ok(Self { properties, vram: Vram::new(bytes), skipped: None })
    }

    fn counted(&self, source: Source, values: Vec<f32>, shape: Shape) -> Result<Tensor> {
        let _block = self.vram.allocate(source, size_of_val(&values[..]))?;
        // candle keeps an operation on a variable for as long as its result or a view of that lives,
        // which is the only way to learn when a tensor is freed.
        let variable = Var::new(0f32, &Device::Cpu)?;
        variable.apply_op1(Counted { values: Mutex::new(values), shape, _block })
    }

    fn buffer(&self, source: Source, len: usize) -> Result<Buffer> {
        let block = self.vram.allocate(source, len)?;
        let mut words = vec![0u128; len.div_ceil(size_of::<u128>())];
        Ok(Arc::new(Bytes { address: words.as_mut_ptr() as usize, _owned: Some((words, block)) }))
    }
}

fn compile() -> Result<Library> {
    let mut kernels = source::emulated(include_str!("instructions.h"));
    for kernel in KERNELS {
        let (Kernel { name, params, .. }, count) = (kernel, kernel.buffers().count());
        kernels += &format!(
            "extern \"C\" void run_{name}(device const ulong* args) {{ {name}({}\
             *(constant {params}*)args[{count}], host_group(), host_thread()); }}\n",
            source::each_buffer(kernel, |index, kind| format!("({kind})args[{index}], ")),
        );
    }
    let dir = tempfile::tempdir()?;
    std::fs::write(dir.path().join("kernels.metal"), kernels)?;
    std::fs::write(dir.path().join("metal_stdlib"), include_str!("metal_stdlib"))?;
    std::fs::write(dir.path().join("fibers.c"), include_str!("fibers.c"))?;
    for flags in [KERNEL_FLAGS, LIBRARY_FLAGS] {
        let run = Command::new("clang").args(flags.split_whitespace()).current_dir(&dir).output();
        let output = run.map_err(|error| Error::msg(format!("cannot run clang: {error}")))?;
        if !output.status.success() {
            bail!("clang refuses the kernels: {}", String::from_utf8_lossy(&output.stderr));
        }
    }
    // SAFETY: the library is the one just built, and runs nothing when it is loaded.
    unsafe { Library::new(dir.path().join("kernels.so")) }.map_err(Error::wrap)
}

struct Bytes {
    address: usize,
    /// Absent if the bytes are wrapped.
    _owned: Option<(Vec<u128>, Block)>,
}

impl Memory for Bytes {}

/// Makes a tensor, and holds its simulated memory.
struct Counted {
    values: Mutex<Vec<f32>>,
    shape: Shape,
    _block: Block,
}

impl CustomOp1 for Counted {
    fn name(&self) -> &'static str {
        "counted"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(std::mem::take(&mut self.values.lock())), self.shape.clone()))
    }
}

/// Launches return when they have run, and only frees are late.
impl Fence for Vram {
    fn wait(&self) -> Result<()> {
        self.complete_frees();
        Ok(())
    }
}

impl Driver for Host {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(self.vram.trim())
    }

    fn trim(&self) -> Result<()> {
        self.free_memory().map(drop)
    }

    fn tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.counted(Source::Temporaries, vec![f32::NAN; rows * width], (rows, width).into())
    }

    fn lasting_tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.counted(Source::Lasting, vec![f32::NAN; rows * width], (rows, width).into())
    }

    fn adopt(&self, tensor: Tensor) -> Result<Tensor> {
        self.counted(Source::Temporaries, tensor.flatten_all()?.to_vec1()?, tensor.shape().clone())
    }

    fn reserve(&self, len: usize) -> Result<Buffer> {
        self.buffer(Source::Pages, len)
    }

    unsafe fn fill(&self, buffer: &Buffer, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        let start = address(&Arg::Buffer(buffer))?.cast_mut();
        for &(at, bytes) in parts {
            // SAFETY: the caller's promise.
            unsafe { start.add(at).copy_from(bytes.as_ptr(), bytes.len()) };
        }
        Ok(buffer.clone())
    }

    unsafe fn upload(&self, len: usize, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        // SAFETY: the caller's promise, and the buffer is new.
        unsafe { self.fill(&self.buffer(Source::Temporaries, len)?, parts) }
    }

    unsafe fn wrap(&self, bytes: &[u8]) -> Result<(Buffer, usize)> {
        // As on a Mac, the buffer starts on the page's boundary.
        let (start, offset) = (bytes.as_ptr() as usize, bytes.as_ptr() as usize % (16 << 10));
        Ok((Arc::new(Bytes { address: start - offset, _owned: None }), offset))
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        args: &[Arg<'_>],
        params: &[u8],
        groups: u32,
    ) -> Result<()> {
        if self.skipped == Some(kernel.index) {
            return Ok(());
        }
        let mut pointers = args.iter().map(address).collect::<Result<Vec<_>>>()?;
        pointers.push(params.as_ptr());
        let library = LIBRARY.as_ref().map_err(Error::msg)?.lock();
        // SAFETY: the two functions have these types, there is a pointer for each argument, and
        // the caller vouches for what the kernel does with them.
        let in_step = unsafe {
            let entry =
                library.get::<Entry>(format!("run_{}", kernel.name)).map_err(Error::wrap)?;
            let dispatch = library.get::<Dispatch>("host_dispatch").map_err(Error::wrap)?;
            dispatch(*entry, pointers.as_ptr(), groups, kernel.threads as u32)
        };
        if !in_step {
            bail!("only some threads of {} reached a barrier or a shuffle", kernel.name);
        }
        Ok(())
    }

    fn fence(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(self.vram.clone()))
    }
}

fn address(arg: &Arg<'_>) -> Result<*const u8> {
    match arg {
        Arg::Tensor(tensor) => {
            let (storage, layout) = tensor.storage_and_layout();
            let start = match &*storage {
                Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr().cast::<u8>(),
                Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr().cast(),
                _ => bail!("kernels take tensors of f32 or u32"),
            };
            Ok(start.wrapping_add(4 * layout.start_offset()))
        }
        Arg::Buffer(buffer) => match (&***buffer as &dyn Any).downcast_ref::<Bytes>() {
            Some(bytes) => Ok(bytes.address as *const u8),
            None => bail!("a matrix is on another GPU"),
        },
    }
}
