//! Apple's GPU, on candle's command queue.
//!
//! Metal tracks no hazards here. candle places barriers by the buffers that a launch binds as
//! inputs and outputs, which is also what makes it safe to reuse a buffer that queued work reads.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Error, MetalDevice, MetalStorage, Result, Storage, Tensor, bail};
use candle_metal_kernels::RESOURCE_OPTIONS;
use candle_metal_kernels::metal::{self as mtl, ComputeCommandEncoder, MetalDeviceType};
use objc2::rc::autoreleasepool;
use objc2_metal::{
    MTLCompileOptions, MTLComputePipelineState, MTLDevice, MTLLanguageVersion,
    MTLMathFloatingPointFunctions, MTLMathMode, MTLSize,
};
use parking_lot::{Mutex, ReentrantMutex};

use super::Arithmetic;
use super::catalog::{Kernel, Role, kernels};
use super::driver::{Arg, Buffer, DeviceProperties, Driver, Fence, Memory, OUT_OF_MEMORY};
use super::recycler::Recycler;
use super::source;

/// Of every Mac with Apple Silicon.
const PAGE: usize = 16 << 10;

/// The unused tensors' memory that is kept for reuse.
const SPARE_BYTES: usize = 512 << 20;

pub(super) struct Metal {
    properties: DeviceProperties,
    device: Device,
    pipelines: Vec<mtl::ComputePipeline>,
    queue: Arc<Queue>,
}

struct Queue {
    device: MetalDevice,
    /// candle's own pool rounds to powers of two, hands any larger buffer to a small tensor that
    /// may live for long, and is emptied at every wait.
    tensors: Mutex<Recycler<mtl::Buffer>>,
    /// Held by the thread that is computing, and so may be inside one of candle's operations.
    turn: ReentrantMutex<()>,
    /// Host memory that is yet to enter the residency set, and that which is yet to leave it.
    arriving: Mutex<Vec<mtl::Buffer>>,
    leaving: Mutex<Vec<mtl::Buffer>>,
    /// Once work has been lost, any tensor may be wrong, so nothing more is computed.
    failure: OnceLock<String>,
}

impl Metal {
    pub(super) fn open() -> Result<Self> {
        // candle panics in both cases. Residency sets came with macOS 15.
        if !objc2::available!(macos = 15.0) {
            bail!("Metal needs macOS 15 or later");
        }
        if mtl::Device::all().is_empty() {
            bail!("macOS shows this process no GPU");
        }
        let device = Device::new_metal(0)?;
        let metal = device.as_metal_device()?.clone();
        let raw = metal.metal_device().as_ref();
        if !raw.hasUnifiedMemory() {
            bail!("{} does not share the machine's memory", raw.name());
        }
        // Two for each core of the largest GPU of its kind. Metal does not tell their number.
        let processors = match metal.device_type() {
            MetalDeviceType::Ultra => 160,
            MetalDeviceType::Max => 80,
            _ => 40,
        };
        let name = format!("{} (Metal)", raw.name());
        let properties = DeviceProperties {
            name,
            shares_memory: true,
            arithmetic: Arithmetic::Floats,
            alignment: 4,
            processors,
            granule: 1,
            margin: 0,
        };
        let pipelines = autoreleasepool(|_| compile(&metal))?;
        let queue = Queue {
            device: metal,
            tensors: Mutex::default(),
            turn: ReentrantMutex::new(()),
            arriving: Mutex::default(),
            leaving: Mutex::default(),
            failure: OnceLock::new(),
        };
        Ok(Self { properties, device, pipelines, queue: Arc::new(queue) })
    }

    fn allocate(&self, len: usize) -> Result<mtl::Buffer> {
        let buffer = self.queue.device.metal_device().new_buffer(len, RESOURCE_OPTIONS);
        buffer.map_err(|_| Error::msg(format!("{OUT_OF_MEMORY}: Metal refuses {len} bytes")))
    }
}

fn compile(device: &mtl::Device) -> Result<Vec<mtl::ComputePipeline>> {
    // The defaults would reorder sums and approximate square roots.
    let options = MTLCompileOptions::new();
    options.setMathMode(MTLMathMode::Safe);
    options.setMathFloatingPointFunctions(MTLMathFloatingPointFunctions::Precise);
    options.setLanguageVersion(MTLLanguageVersion::Version3_2);
    let library = device.new_library_with_source(&source::metal(), Some(&options));
    let library = library.map_err(Error::wrap)?;
    let pipeline = |&Kernel { name, threads, .. }: &Kernel| {
        let function = library.get_function(name, None).map_err(Error::wrap)?;
        // This error's `Display` leaves out the reason.
        let pipeline = device
            .new_compute_pipeline_state_with_function(&function)
            .map_err(|error| Error::msg(format!("{name}: {error:?}")))?;
        let lanes = pipeline.as_ref().threadExecutionWidth();
        let most = pipeline.max_total_threads_per_threadgroup();
        if lanes != 32 || most < threads {
            bail!("{name} needs {threads} threads in 32 lanes, and may have {most} in {lanes}");
        }
        Ok(pipeline)
    };
    kernels(Arithmetic::Floats).map(pipeline).collect()
}

impl Queue {
    fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(reason) => bail!("the GPU has failed; restart, or use the CPU: {reason}"),
            None => Ok(()),
        }
    }

    /// A residency set is not thread-safe, and candle changes it whenever it allocates. So what
    /// other threads load or free meanwhile is left for the one whose turn it is.
    fn update_residency(&self) {
        let Some(_turn) = self.turn.try_lock() else { return };
        // In this order, no buffer can leave before it has arrived.
        let leaving = std::mem::take(&mut *self.leaving.lock());
        let arriving = std::mem::take(&mut *self.arriving.lock());
        autoreleasepool(|_| {
            self.device.register_buffers(&arriving);
            self.device.unregister_buffers(&leaving);
        });
    }

    /// Waits for all that is queued, even after a failure, since the caller may then refill memory.
    ///
    /// candle has two waits. The one behind `to_vec` sees only the last command buffer fail. The
    /// other sees them all, but then forgets what the next commands must wait for, which is safe
    /// only while no other thread is queueing any.
    fn wait(&self) -> Result<()> {
        let outcome = autoreleasepool(|_| match self.turn.try_lock() {
            Some(_turn) => self.device.wait_until_completed(),
            None => self.device.flush_and_wait_current(),
        });
        if let Err(error) = outcome {
            self.failure.get_or_init(|| error.to_string());
        }
        self.tensors.lock().trim(SPARE_BYTES);
        self.check()
    }
}

/// candle cannot mark a place in its queue, so this waits for later work too.
impl Fence for Arc<Queue> {
    fn wait(&self) -> Result<()> {
        Queue::wait(self)
    }
}

/// A command buffer retains what is bound in it, so a copy may be dropped at any time.
struct Bytes {
    buffer: mtl::Buffer,
    /// Present if the bytes are the host's, and kept resident.
    resident_in: Option<Arc<Queue>>,
}

impl Memory for Bytes {}

impl Drop for Bytes {
    fn drop(&mut self) {
        if let Some(queue) = &self.resident_in {
            queue.leaving.lock().push(self.buffer.clone());
            queue.update_residency();
        }
    }
}

impl Driver for Metal {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn free_memory(&self) -> Result<u64> {
        let device = &self.queue.device;
        let limit = device.recommended_max_working_set_size();
        Ok(limit.saturating_sub(device.current_allocated_size()) as u64)
    }

    fn tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        let (queue, len) = (&self.queue, rows * width * size_of::<f32>());
        let reused = queue.tensors.lock().reuse(len);
        let buffer = match reused {
            Some(buffer) => buffer,
            None => {
                // Spare buffers are freed only once the work that used them has run.
                if queue.tensors.lock().spare_bytes() > SPARE_BYTES {
                    queue.wait()?;
                }
                queue.tensors.lock().add(len, |len| self.allocate(len))?
            }
        };
        let storage = MetalStorage::new(buffer, queue.device.clone(), rows * width, DType::F32);
        Ok(Tensor::from_storage(Storage::Metal(storage), (rows, width), BackpropOp::none(), false))
    }

    fn trim(&self) -> Result<()> {
        self.queue.wait()?;
        self.queue.tensors.lock().trim(0);
        Ok(())
    }

    fn reserve(&self, len: usize) -> Result<Buffer> {
        Ok(Arc::new(Bytes { buffer: self.allocate(len)?, resident_in: None }))
    }

    unsafe fn fill(&self, buffer: &Buffer, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        let (memory, _) = binding(&Arg::Buffer(buffer))?;
        for &(at, bytes) in parts {
            // SAFETY: the buffer is shared with the host, and the caller vouches for the parts.
            unsafe { memory.contents().add(at).copy_from(bytes.as_ptr(), bytes.len()) };
        }
        Ok(buffer.clone())
    }

    unsafe fn wrap(&self, bytes: &[u8]) -> Result<(Buffer, usize)> {
        let offset = bytes.as_ptr().addr() % PAGE;
        let len = (offset + bytes.len()).next_multiple_of(PAGE);
        let start = NonNull::new(bytes.as_ptr().wrapping_sub(offset).cast_mut().cast());
        let device = self.queue.device.metal_device().as_ref();
        let Some(start) = start.filter(|_| (1..=device.maxBufferLength()).contains(&len)) else {
            bail!(
                "a Metal buffer has 1 to {} bytes, not {}",
                device.maxBufferLength(),
                bytes.len()
            );
        };
        // SAFETY: these are the whole pages under `bytes`, which the caller keeps mapped. Without a
        // deallocator Metal never frees them, and kernels never write to weights.
        let raw = autoreleasepool(|_| unsafe {
            device.newBufferWithBytesNoCopy_length_options_deallocator(
                start,
                len,
                RESOURCE_OPTIONS,
                None,
            )
        });
        let Some(buffer) = raw.map(mtl::Buffer::new) else {
            bail!("Metal refuses to read {len} bytes in place; use the CPU");
        };
        self.queue.arriving.lock().push(buffer.clone());
        Ok((Arc::new(Bytes { buffer, resident_in: Some(self.queue.clone()) }), offset))
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        args: &[Arg<'_>],
        params: &[u8],
        groups: u32,
    ) -> Result<()> {
        let _turn = self.queue.turn.lock();
        self.queue.check()?;
        self.queue.update_residency();
        // Before the encoder, which holds a lock that candle takes after a tensor's.
        let bindings = args.iter().map(binding).collect::<Result<Vec<_>>>()?;
        autoreleasepool(|_| {
            let guard = self.queue.device.command_encoder()?;
            let encoder: &ComputeCommandEncoder = guard.as_ref();
            encoder.set_compute_pipeline_state(&self.pipelines[kernel.index]);
            for (index, ((buffer, offset), role)) in
                bindings.iter().zip(kernel.buffers()).enumerate()
            {
                match role {
                    Role::Out => encoder.set_output_buffer(index, Some(buffer), *offset),
                    _ => encoder.set_input_buffer(index, Some(buffer), *offset),
                }
            }
            encoder.set_bytes_directly(args.len(), params.len(), params.as_ptr().cast());
            let line = |width| MTLSize { width, height: 1, depth: 1 };
            encoder.dispatch_thread_groups(line(groups as usize), line(kernel.threads));
            Ok(())
        })
    }

    fn fence(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(self.queue.clone()))
    }

    fn check(&self) -> Result<()> {
        self.queue.wait()
    }

    fn take_turn(&self, work: &mut dyn FnMut()) {
        let _turn = self.queue.turn.lock();
        // candle's operations leave objects for a pool, and Rust's threads have none.
        autoreleasepool(|_| work());
        self.queue.update_residency();
    }
}

/// A buffer, and an offset in bytes. A clone is the same buffer to Metal and to candle's barriers.
fn binding(arg: &Arg<'_>) -> Result<(mtl::Buffer, usize)> {
    match arg {
        Arg::Tensor(tensor) => {
            let (storage, layout) = tensor.storage_and_layout();
            let Storage::Metal(storage) = &*storage else { bail!("a tensor is not on this GPU") };
            Ok((storage.buffer().clone(), layout.start_offset() * size_of::<f32>()))
        }
        Arg::Buffer(buffer) => match (&***buffer as &dyn Any).downcast_ref::<Bytes>() {
            Some(bytes) => Ok((bytes.buffer.clone(), 0)),
            None => bail!("a matrix is on another GPU"),
        },
    }
}
