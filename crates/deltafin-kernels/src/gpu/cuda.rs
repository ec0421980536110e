//! NVIDIA GPUs, through candle's CUDA device and its stream.
//!
//! All memory comes from the driver's stream-ordered pool, so freeing never waits, and what the
//! expert cache gives up can hold activations. Uploads and downloads each have a stream of their own.

use std::any::Any;
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::cuda_backend::cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUevent_flags, CUmemPool_attribute,
};
use candle_core::cuda_backend::cudarc::driver::{
    CudaContext, CudaEvent, CudaStream, DevicePtr, result,
};
use candle_core::cuda_backend::cudarc::nvrtc;
use candle_core::cuda_backend::{CudaDevice, CudaStorage, CudaStorageSlice, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{Device, Error, Result, Storage, Tensor, bail};

use super::catalog::{KERNELS, Kernel};
use super::driver::{Arg, Buffer, DeviceProperties, Driver, Fence, Memory, upload_now};
use super::source;

/// The driver puts a copy of less than this into the queue itself, and does not wait for its turn.
const INLINE_BYTES: usize = 32 << 10;

pub(super) struct Cuda {
    properties: DeviceProperties,
    device: Device,
    cuda: CudaDevice,
    compute: Arc<CudaStream>,
    copies: Arc<CudaStream>,
    results: Arc<CudaStream>,
    pool: sys::CUmemoryPool,
    /// By [`Kernel::index`]. Their module is never unloaded.
    functions: Vec<sys::CUfunction>,
    /// Whether a kernel may be set up while the one before it runs. See `await_predecessor`.
    overlaps: bool,
}

// SAFETY: the pointers are handles of CUDA's driver, which any thread may use.
unsafe impl Send for Cuda {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cuda {}

impl Cuda {
    pub(super) fn open(ordinal: usize) -> Result<Self> {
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

        let ptx = CString::new(compile(major, minor)?).map_err(Error::wrap)?;
        // SAFETY: the context is bound to this thread, the PTX and the names end in a zero, and
        // the threshold is the 64-bit number that the attribute takes.
        let (functions, pool) = unsafe {
            let module = result::module::load_data(ptx.as_ptr().cast()).w()?;
            let function = |kernel: &&Kernel| {
                let name = CString::new(kernel.name).map_err(Error::wrap)?;
                result::module::get_function(module, name).w()
            };
            let pool = result::device::get_mem_pool(context.cu_device()).w()?;
            // By default the pool hands its free memory back at every wait.
            let (keep, mut all) =
                (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            result::mem_pool::set_attribute(pool, keep, ptr::from_mut(&mut all).cast()).w()?;
            (KERNELS.iter().map(function).collect::<Result<_>>()?, pool)
        };
        Ok(Self {
            properties: DeviceProperties {
                name: format!("{} (CUDA)", context.name().w()?),
                shares_memory: false,
                alignment: 16,
                processors,
            },
            device: Device::Cuda(cuda.clone()),
            copies: context.new_stream().w()?,
            results: context.new_stream().w()?,
            overlaps: major >= 9,
            cuda,
            compute,
            pool,
            functions,
        })
    }

    /// Hands the pool's unused memory back to the driver.
    fn trim(&self) -> Result<()> {
        self.compute.synchronize().w()?;
        // SAFETY: the pool lives as long as the context, which the line above has bound.
        unsafe { result::mem_pool::trim_to(self.pool, 0) }.w()
    }

    /// # Safety
    /// As for [`Driver::upload`].
    unsafe fn fill(
        &self,
        stream: &CudaStream,
        len: usize,
        parts: &[(usize, &[u8])],
    ) -> Result<Buffer> {
        let filled = stream.context().new_event(None).w()?;
        // SAFETY: making the event has bound the context. The caller keeps the parts within `len`,
        // and unchanged until the event, which follows even a failed copy.
        unsafe {
            let address = result::malloc_async(stream.cu_stream(), len).w()?;
            let ordered = AtomicBool::new(ptr::eq(stream, &*self.compute));
            let uploaded = Uploaded { address, filled, compute: self.compute.clone(), ordered };
            let copied = parts.iter().try_for_each(|&(at, bytes)| {
                result::memcpy_htod_async(address + at as u64, bytes, stream.cu_stream())
            });
            uploaded.filled.record(stream).w()?;
            copied.inspect_err(|_| drop(uploaded.wait())).w()?;
            Ok(Arc::new(uploaded))
        }
    }

    fn address(&self, arg: &Arg<'_>) -> Result<u64> {
        match arg {
            Arg::Tensor(tensor) => {
                let (storage, layout) = tensor.storage_and_layout();
                let Storage::Cuda(storage) = &*storage else { bail!("a tensor is not on the GPU") };
                let start = match &storage.slice {
                    CudaStorageSlice::F32(slice) => slice.device_ptr(&self.compute).0,
                    CudaStorageSlice::U32(slice) => slice.device_ptr(&self.compute).0,
                    _ => bail!("kernels take tensors of f32 or u32"),
                };
                Ok(start + 4 * layout.start_offset() as u64)
            }
            Arg::Buffer(buffer) => match (&***buffer as &dyn Any).downcast_ref::<Uploaded>() {
                Some(uploaded) if Arc::ptr_eq(&uploaded.compute, &self.compute) => {
                    uploaded.order().map(|()| uploaded.address)
                }
                _ => bail!("a matrix is not on this GPU"),
            },
        }
    }
}

/// PTX, whose machine code the driver makes once and keeps on disk.
fn compile(major: i32, minor: i32) -> Result<String> {
    let options = nvrtc::CompileOptions {
        fmad: Some(false),
        options: vec![format!("--gpu-architecture=compute_{major}{minor}"), "--std=c++17".into()],
        ..Default::default()
    };
    Ok(nvrtc::compile_ptx_with_opts(source::cuda(), options).w()?.to_src())
}

impl Driver for Cuda {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn free_memory(&self) -> Result<u64> {
        self.trim()?;
        Ok(result::mem_get_info().w()?.0 as u64)
    }

    fn stranded_memory(&self) -> Result<u64> {
        self.trim()?;
        let bytes = |attribute| {
            let mut bytes = 0u64;
            // SAFETY: the pool lives, and both attributes are 64-bit numbers.
            unsafe {
                result::mem_pool::get_attribute(self.pool, attribute, (&raw mut bytes).cast())
            }
            .map(|()| bytes)
            .w()
        };
        let reserved = bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        Ok(reserved.saturating_sub(bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?))
    }

    fn tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        // SAFETY: any bits are a float, and the host only sees copies.
        let slice = unsafe { self.cuda.alloc::<f32>(rows * width) }?;
        let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(slice, self.cuda.clone()));
        Ok(Tensor::from_storage(storage, (rows, width), BackpropOp::none(), false))
    }

    unsafe fn upload(&self, len: usize, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        unsafe { self.fill(&self.copies, len, parts) }
    }

    fn table(&self, words: &[u32]) -> Result<Buffer> {
        let bytes = bytemuck::cast_slice(words);
        if bytes.len() >= INLINE_BYTES {
            return upload_now(self, bytes);
        }
        // SAFETY: memory that is not pinned has been read by the time that the copy's call returns.
        unsafe { self.fill(&self.compute, bytes.len(), &[(0, bytes)]) }
    }

    fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        self.results.context().bind_to_thread().w()?;
        let (address, mut values) =
            (self.address(&Arg::Tensor(tensor))?, vec![0.0; tensor.elem_count()]);
        // SAFETY: our tensors are contiguous, and the copy ends before the values are returned.
        unsafe { result::memcpy_dtoh_async(&mut values, address, self.results.cu_stream()) }.w()?;
        self.results.synchronize().w().map(|()| values)
    }

    unsafe fn wrap(&self, bytes: &[u8]) -> Result<(Buffer, usize)> {
        let context = self.compute.context().clone();
        context.bind_to_thread().w()?;
        let start = bytes.as_ptr().cast_mut().cast::<c_void>();
        // SAFETY: the caller keeps the pages mapped until they are unpinned.
        let pinned = unsafe { sys::cuMemHostRegister_v2(start, bytes.len(), 0) }.result();
        // Memory that cannot be pinned is still uploaded, through the driver's own buffers.
        Ok((Arc::new(Pinned { address: pinned.ok().map(|()| start as usize), context }), 0))
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        args: &[Arg<'_>],
        params: &[u8],
        groups: u32,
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
            gridDimX: groups,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: kernel.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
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
}

struct Uploaded {
    address: u64,
    filled: CudaEvent,
    compute: Arc<CudaStream>,
    /// Whether the compute stream has been told to wait for `filled`.
    ordered: AtomicBool,
}

impl Uploaded {
    fn order(&self) -> Result<()> {
        if !self.ordered.load(Ordering::Acquire) {
            self.compute.wait(&self.filled).w()?;
            self.ordered.store(true, Ordering::Release);
        }
        Ok(())
    }
}

impl Memory for Uploaded {
    fn address(&self) -> u64 {
        self.address
    }

    fn wait(&self) -> Result<()> {
        self.filled.synchronize().w()
    }
}

impl Drop for Uploaded {
    fn drop(&mut self) {
        if self.order().is_ok() && self.compute.context().bind_to_thread().is_ok() {
            // SAFETY: the memory is freed in the stream's order, after its upload and every use.
            let _ = unsafe { result::free_async(self.address, self.compute.cu_stream()) };
        }
    }
}

struct Pinned {
    address: Option<usize>,
    context: Arc<CudaContext>,
}

impl Memory for Pinned {}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(address) = self.address.filter(|_| self.context.bind_to_thread().is_ok()) {
            // SAFETY: this registered the address, and no upload from it is left.
            let _ = unsafe { sys::cuMemHostUnregister(address as *mut c_void) };
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernels_compile_for_turing_and_hopper() {
        for (major, minor) in [(7, 5), (9, 0)] {
            let ptx = super::compile(major, minor).unwrap();
            assert!(super::KERNELS.iter().all(|kernel| ptx.contains(kernel.name)));
            assert!(!ptx.contains("__local_depot"), "an array has left the registers");
        }
    }
}
