//! The kinds of memory that CUDA's kernels read.
//!
//! Tensors come from two stream-ordered pools, so that freeing never waits: one for a pass's
//! temporaries, and one for what lasts longer. A pool cannot give back memory
//! in which anything still lies, so weights are allocated outside both.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Result;
use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, result, sys,
};

use crate::gpu::driver::Memory;

/// They are never destroyed, since a process opens a GPU once.
pub(super) struct Pools {
    temporaries: sys::CUmemoryPool,
    lasting: sys::CUmemoryPool,
}

impl Pools {
    pub(super) fn new(context: &CudaContext) -> Result<Self> {
        context.bind_to_thread().w()?;
        // SAFETY: the context is bound. Zeros are valid properties, and a location is its type and the
        // device's number under any of CUDA's names for them. The threshold is a 64-bit number.
        unsafe {
            let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
            let location = ptr::from_mut(&mut properties.location).cast::<[c_int; 2]>();
            location.write([on_device, context.cu_device()]);
            let temporaries = result::device::get_mem_pool(context.cu_device()).w()?;
            let lasting = result::mem_pool::create(&properties).w()?;
            for pool in [temporaries, lasting] {
                // By default a pool hands its free memory back at every wait.
                let keep = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
                let mut all = u64::MAX;
                result::mem_pool::set_attribute(pool, keep, ptr::from_mut(&mut all).cast()).w()?;
            }
            Ok(Self { temporaries, lasting })
        }
    }

    pub(super) fn lasting(&self, stream: &Arc<CudaStream>, len: usize) -> Result<CudaSlice<f32>> {
        stream.context().bind_to_thread().w()?;
        // SAFETY: the slice owns the `len` floats, any bits are a float, and it frees them on `stream`.
        unsafe {
            let bytes = len * size_of::<f32>();
            let address = result::mem_pool::alloc_async(self.lasting, bytes, stream.cu_stream());
            Ok(stream.upgrade_device_ptr(address.w()?, len))
        }
    }

    /// Hands their unused memory back to the driver.
    pub(super) fn trim(&self) -> Result<()> {
        for pool in [self.temporaries, self.lasting] {
            // SAFETY: the pools are never destroyed.
            unsafe { result::mem_pool::trim_to(pool, 0) }.w()?;
        }
        Ok(())
    }
}

/// Bytes of VRAM, which are freed after the work that is queued on `compute`.
pub(super) struct Allocation {
    address: u64,
    is_pooled: bool,
    compute: Arc<CudaStream>,
}

impl Allocation {
    /// Among the temporaries, for use on `stream` from now on.
    pub(super) fn pooled(
        len: usize,
        stream: &CudaStream,
        compute: &Arc<CudaStream>,
    ) -> Result<Self> {
        stream.context().bind_to_thread().w()?;
        // SAFETY: the context is bound.
        let address = unsafe { result::malloc_async(stream.cu_stream(), len) }.w()?;
        Ok(Self { address, is_pooled: true, compute: compute.clone() })
    }

    /// In pages of its own.
    pub(super) fn own(len: usize, compute: &Arc<CudaStream>) -> Result<Self> {
        compute.context().bind_to_thread().w()?;
        // SAFETY: the context is bound.
        let address = unsafe { result::malloc_sync(len) }.w()?;
        Ok(Self { address, is_pooled: false, compute: compute.clone() })
    }
}

impl Memory for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.compute.context().bind_to_thread().is_err() {
            return;
        }
        // SAFETY: every use of the memory is in the compute stream's order, its uploads included.
        let _ = unsafe {
            match self.is_pooled {
                true => result::free_async(self.address, self.compute.cu_stream()),
                false => self.compute.synchronize().and_then(|()| result::free_sync(self.address)),
            }
        };
    }
}

/// An allocation, and one upload into it.
pub(super) struct Filled {
    allocation: Arc<Allocation>,
    done: CudaEvent,
    /// Whether the compute stream has been told to wait for `done`.
    is_ordered: AtomicBool,
}

impl Filled {
    /// # Safety
    /// As for [`Driver::fill`](crate::gpu::driver::Driver::fill).
    pub(super) unsafe fn start(
        allocation: Arc<Allocation>,
        stream: &CudaStream,
        parts: &[(usize, &[u8])],
    ) -> Result<Self> {
        let is_ordered = AtomicBool::new(ptr::eq(stream, &*allocation.compute));
        let filled = Self { done: stream.context().new_event(None).w()?, allocation, is_ordered };
        let copied = parts.iter().try_for_each(|&(at, bytes)| {
            let address = filled.allocation.address + at as u64;
            // SAFETY: making the event has bound the context. The caller keeps the parts unchanged
            // until the event, which follows even a failed copy.
            unsafe { result::memcpy_htod_async(address, bytes, stream.cu_stream()) }
        });
        #[cfg(feature = "emulation")]
        if !ptr::eq(stream, &*filled.allocation.compute) {
            // A stream that has failed says so below.
            _ = super::pacing::hold(stream, parts.iter().map(|(_, bytes)| bytes.len()).sum());
        }
        filled.done.record(stream).w()?;
        copied.inspect_err(|_| drop(filled.wait())).w()?;
        Ok(filled)
    }

    pub(super) fn is_for(&self, compute: &Arc<CudaStream>) -> bool {
        Arc::ptr_eq(&self.allocation.compute, compute)
    }

    /// Where the allocation starts, for work that is queued from now on.
    pub(super) fn address(&self) -> Result<u64> {
        if !self.is_ordered.load(Ordering::Acquire) {
            self.allocation.compute.wait(&self.done).w()?;
            self.is_ordered.store(true, Ordering::Release);
        }
        Ok(self.allocation.address)
    }
}

impl Memory for Filled {
    fn wait(&self) -> Result<()> {
        self.done.synchronize().w()
    }
}

impl Drop for Filled {
    fn drop(&mut self) {
        // The allocation must not be freed before the upload has ended.
        let _ = self.address();
    }
}

/// Host memory that the GPU can reach directly.
pub(super) struct Pinned {
    on_host: usize,
    on_device: u64,
    context: Arc<CudaContext>,
}

impl Pinned {
    /// # Safety
    /// The pages must stay mapped until the result is dropped.
    pub(super) unsafe fn new(bytes: *const [u8], context: &Arc<CudaContext>) -> Result<Self> {
        context.bind_to_thread().w()?;
        let start = bytes.cast_mut().cast::<c_void>();
        // SAFETY: the caller's promise, and the second call writes one address.
        unsafe {
            let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
            sys::cuMemHostRegister_v2(start, bytes.len(), flags).result().w()?;
            let mut pinned =
                Self { on_host: start as usize, on_device: 0, context: context.clone() };
            sys::cuMemHostGetDevicePointer_v2(&raw mut pinned.on_device, start, 0).result().w()?;
            Ok(pinned)
        }
    }

    pub(super) fn address(&self) -> u64 {
        self.on_device
    }
}

impl Memory for Pinned {}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.context.bind_to_thread().is_ok() {
            // SAFETY: this registered the address, and no work that reads it is left.
            let _ = unsafe { sys::cuMemHostUnregister(self.on_host as *mut c_void) };
        }
    }
}
