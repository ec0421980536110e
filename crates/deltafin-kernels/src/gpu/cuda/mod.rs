//! NVIDIA GPUs, through candle's CUDA device and its stream.
//!
//! Uploads and downloads each have a stream of their own.

mod memory;
#[cfg(feature = "emulation")]
pub(super) mod pacing;

use std::any::Any;
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use candle_core::cuda_backend::cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUevent_flags, CUresult,
};
use candle_core::cuda_backend::cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr, DriverError, result,
};
use candle_core::cuda_backend::cudarc::nvrtc;
use candle_core::cuda_backend::{CudaDevice, CudaStorage, CudaStorageSlice, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{Device, Error, Result, Storage, Tensor, bail};

use self::memory::{Allocation, Filled, Pinned, Pools};
use super::catalog::{KERNELS, Kernel, kernels};
use super::driver::{Arg, Buffer, DeviceProperties, Driver, Fence, Grid, upload_now};
use super::{Arithmetic, Contents, source};

/// The driver puts a copy of less than this into the queue itself, and does not wait for its turn.
const INLINE_BYTES: usize = 32 << 10;
/// The driver maps memory in pages of this size.
const GRANULE: u64 = 2 << 20;
/// For the kernels' code and stacks, and for the pools, which grow 32 MiB at a time.
const MARGIN: u64 = 512 << 20;

pub(super) struct Cuda {
    properties: DeviceProperties,
    device: Device,
    cuda: CudaDevice,
    compute: Arc<CudaStream>,
    copies: Arc<CudaStream>,
    results: Arc<CudaStream>,
    pools: Pools,
    /// By [`Kernel::index`], and null for those that it lacks. Their module is never unloaded.
    functions: Vec<sys::CUfunction>,
    /// Whether a kernel may be set up while the one before it runs. See `await_predecessor`.
    overlaps: bool,
}

// SAFETY: the pointers are handles of CUDA's driver, which any thread may use.
unsafe impl Send for Cuda {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cuda {}

impl Cuda {
    /// `in_place` treats any GPU as an integrated one, and it uses no more than `most`.
    pub(super) fn open(ordinal: usize, in_place: bool, most: Arithmetic) -> Result<Self> {
        let count = CudaContext::device_count().w()?;
        if ordinal >= count as usize {
            bail!("there is no GPU {ordinal} among the {count} that CUDA sees");
        }
        let cuda = CudaDevice::new_with_stream(ordinal)?;
        // SAFETY: every tensor lives on the one stream, which orders its uses.
        unsafe { cuda.disable_event_tracking() };
        let compute = cuda.cuda_stream();
        let context = compute.context().clone();
        let attribute = |attribute| context.attribute(attribute).w();
        let (major, minor) = context.compute_capability().w()?;
        let processors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;

        let arithmetic =
            most.min(if major >= 8 { Arithmetic::TensorCores } else { Arithmetic::Dp4a });
        let ptx = CString::new(compile(major, minor, arithmetic)?).map_err(Error::wrap)?;
        let mut functions = vec![ptr::null_mut(); KERNELS.len()];
        // SAFETY: the context is bound to this thread, and the PTX and the names end in a zero.
        unsafe {
            let module = result::module::load_data(ptx.as_ptr().cast()).map_err(refusal)?;
            for kernel in kernels(arithmetic) {
                let name = CString::new(kernel.name).map_err(Error::wrap)?;
                let function = result::module::get_function(module, name).w()?;
                let scratch =
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                result::function::set_function_attribute(
                    function,
                    scratch,
                    4 * kernel.scratch_floats as i32,
                )
                .w()?;
                functions[kernel.index] = function;
            }
        }
        let is_integrated = attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        Ok(Self {
            properties: DeviceProperties {
                name: format!("{} (CUDA)", context.name().w()?),
                shares_memory: is_integrated || in_place,
                arithmetic,
                tuned: None,
                alignment: 16,
                processors,
                granule: GRANULE,
                margin: MARGIN,
                // Pinned ranges may not overlap, so each comes and goes by itself.
                slots_in_a_buffer: 1,
            },
            device: Device::Cuda(cuda.clone()),
            copies: context.new_stream().w()?,
            results: context.new_stream().w()?,
            overlaps: major >= 9,
            pools: Pools::new(&context)?,
            cuda,
            compute,
            functions,
        })
    }

    /// # Safety
    /// As for [`Driver::upload`].
    unsafe fn upload_on(
        &self,
        stream: &CudaStream,
        len: usize,
        parts: &[(usize, &[u8])],
    ) -> Result<Buffer> {
        let allocation = Arc::new(Allocation::pooled(len, stream, &self.compute)?);
        // SAFETY: the caller's promise, and the memory is new.
        Ok(Arc::new(unsafe { Filled::start(allocation, stream, parts) }?))
    }

    fn as_tensor(&self, values: CudaSlice<f32>, rows: usize) -> Tensor {
        let shape = (rows, values.len() / rows);
        let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(values, self.cuda.clone()));
        Tensor::from_storage(storage, shape, BackpropOp::none(), false)
    }

    fn address(&self, arg: &Arg<'_>) -> Result<u64> {
        match arg {
            Arg::Tensor(tensor) => {
                let (storage, layout) = tensor.storage_and_layout();
                let Storage::Cuda(storage) = &*storage else { bail!("a tensor is not on the GPU") };
                let CudaStorageSlice::F32(slice) = &storage.slice else {
                    bail!("kernels take tensors of f32");
                };
                let start = slice.device_ptr(&self.compute).0;
                Ok(start + 4 * layout.start_offset() as u64)
            }
            Arg::Buffer(buffer) => {
                let memory: &dyn Any = &***buffer;
                match (memory.downcast_ref::<Filled>(), memory.downcast_ref::<Pinned>()) {
                    (Some(filled), _) if filled.is_for(&self.compute) => filled.address(),
                    (_, Some(pinned)) if self.properties.shares_memory => Ok(pinned.address()),
                    _ => bail!("a matrix is not on this GPU"),
                }
            }
        }
    }
}

/// Why the driver would not load the kernels.
fn refusal(error: DriverError) -> Error {
    match error.0 {
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => Error::msg(
            "the CUDA toolkit is newer than the NVIDIA driver; update the driver, or install a \
             toolkit no newer than the CUDA version that `nvidia-smi` shows",
        ),
        _ => Error::wrap(error),
    }
}

/// PTX, whose machine code the driver makes once and keeps on disk.
fn compile(major: i32, minor: i32, arithmetic: Arithmetic) -> Result<String> {
    let options = nvrtc::CompileOptions {
        fmad: Some(false),
        options: vec![format!("--gpu-architecture=compute_{major}{minor}"), "--std=c++17".into()],
        ..Default::default()
    };
    Ok(nvrtc::compile_ptx_with_opts(source::cuda(arithmetic), options).w()?.to_src())
}

impl Driver for Cuda {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn holds(&self, tensor: &Tensor) -> bool {
        tensor.device().same_device(&self.device)
    }

    fn free_memory(&self) -> Result<u64> {
        self.trim()?;
        self.unused_memory()
    }

    fn unused_memory(&self) -> Result<u64> {
        let (free, total) = result::mem_get_info().w()?;
        // An integrated GPU counts the page cache as taken, and the system knows better.
        Ok(if self.properties.shares_memory { total } else { free } as u64)
    }

    fn trim(&self) -> Result<()> {
        self.copies.synchronize().w()?;
        self.compute.synchronize().w()?;
        self.pools.trim()
    }

    fn tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        // SAFETY: any bits are a float, and the host only sees copies.
        Ok(self.as_tensor(unsafe { self.cuda.alloc(rows * width) }?, rows))
    }

    fn lasting_tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        Ok(self.as_tensor(self.pools.lasting(&self.compute, rows * width)?, rows))
    }

    fn tensor_of(&self, values: &[f32], rows: usize) -> Result<Tensor> {
        Tensor::from_slice(values, (rows, ()), &self.device)
    }

    fn reserve(&self, len: usize) -> Result<Buffer> {
        Ok(Arc::new(Allocation::own(len, &self.compute)?))
    }

    unsafe fn fill(&self, buffer: &Buffer, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        let memory: Arc<dyn Any + Send + Sync> = buffer.clone();
        let Ok(allocation) = memory.downcast() else { bail!("a buffer was not reserved") };
        // SAFETY: the caller's promise.
        Ok(Arc::new(unsafe { Filled::start(allocation, &self.copies, parts) }?))
    }

    unsafe fn upload(&self, len: usize, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        unsafe { self.upload_on(&self.copies, len, parts) }
    }

    fn table(&self, words: &[u32]) -> Result<Buffer> {
        let bytes = bytemuck::cast_slice(words);
        if bytes.len() >= INLINE_BYTES {
            return upload_now(self, bytes);
        }
        // SAFETY: memory that is not pinned has been read by the time that the copy's call returns.
        unsafe { self.upload_on(&self.compute, bytes.len(), &[(0, bytes)]) }
    }

    fn send(&self, values: &[f32], rows: usize) -> Result<Tensor> {
        let tensor = self.tensor(rows, values.len() / rows)?;
        let (start, piece) = (self.address(&Arg::Tensor(&tensor))?, INLINE_BYTES - 256);
        for (address, bytes) in
            (start..).step_by(piece).zip(bytemuck::cast_slice::<_, u8>(values).chunks(piece))
        {
            // SAFETY: allocating has bound the context, and the tensor is new and this long. Memory
            // that is not pinned has been read by the time that the call returns.
            unsafe { result::memcpy_htod_async(address, bytes, self.compute.cu_stream()) }.w()?;
        }
        Ok(tensor)
    }

    unsafe fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        self.results.context().bind_to_thread().w()?;
        let (address, mut values) =
            (self.address(&Arg::Tensor(tensor))?, vec![0.0; tensor.elem_count()]);
        // SAFETY: our tensors are contiguous, and the copy ends before the values are returned.
        unsafe { result::memcpy_dtoh_async(&mut values, address, self.results.cu_stream()) }.w()?;
        self.results.synchronize().w().map(|()| values)
    }

    unsafe fn wrap(&self, bytes: *const [u8], _: Contents) -> Result<(Buffer, usize)> {
        // SAFETY: the caller's promise.
        Ok((Arc::new(unsafe { Pinned::new(bytes, self.compute.context()) }?), 0))
    }

    unsafe fn launch(
        &self,
        kernel: &'static Kernel,
        args: &[Arg<'_>],
        params: &[u8],
        grid: Grid,
    ) -> Result<()> {
        self.compute.context().bind_to_thread().w()?;
        let addresses = args.iter().map(|arg| self.address(arg)).collect::<Result<Vec<_>>>()?;
        let pointers = addresses.iter().map(|address| ptr::from_ref(address).cast::<u8>());
        let mut pointers: Vec<*mut c_void> =
            pointers.chain([params.as_ptr()]).map(|value| value.cast_mut().cast()).collect();
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.groups,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: kernel.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 4 * kernel.scratch_floats as u32,
            hStream: self.compute.cu_stream(),
            attrs: &raw mut overlap,
            numAttrs: self.overlaps.into(),
        };
        let function = self.functions[kernel.index];
        // SAFETY: there is a pointer for each argument of the entry point, whose values the call
        // copies, and the caller vouches for what the kernel does with them.
        unsafe { sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), ptr::null_mut()) }
            .result()
            .w()
    }

    fn fence(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(self.compute.record_event(Some(CUevent_flags::CU_EVENT_DISABLE_TIMING)).w()?))
    }
}

impl Fence for CudaEvent {
    fn wait(&self) -> Result<()> {
        self.synchronize().w()
    }

    fn has_passed(&self) -> bool {
        self.is_complete()
    }
}

#[cfg(test)]
mod tests {
    use super::Arithmetic::{Dp4a, Floats, TensorCores};

    #[test]
    fn the_kernels_compile_for_turing_ampere_and_hopper() {
        for (major, minor, arithmetic) in
            [(7, 5, Dp4a), (8, 6, TensorCores), (9, 0, TensorCores), (9, 0, Floats)]
        {
            let ptx = super::compile(major, minor, arithmetic).unwrap();
            assert!(super::kernels(arithmetic).all(|kernel| ptx.contains(kernel.name)));
            assert!(!ptx.contains("__local_depot"), "an array has left the registers");
        }
    }
}
