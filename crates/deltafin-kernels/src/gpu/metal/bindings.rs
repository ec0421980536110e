//! Metal itself. This is the only part of the back end that tests on other systems do not run.
//!
//! Each call has an autorelease pool of its own, since Rust's threads have none.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Once};

use candle_core::{Error, bail};
use deltafin_sys::memory::Locked;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSString;
use objc2_metal::{
    MTLBarrierScope, MTLBuffer, MTLCommandBuffer, MTLCommandBufferStatus, MTLCommandEncoder,
    MTLCommandQueue, MTLCompileOptions, MTLComputeCommandEncoder, MTLComputePipelineState,
    MTLCopyAllDevices, MTLDevice, MTLDispatchType, MTLLanguageVersion, MTLLibrary,
    MTLMathFloatingPointFunctions, MTLMathMode, MTLResidencySet, MTLResidencySetDescriptor,
    MTLResourceOptions, MTLSize,
};

use super::api::{Api, Description, Launch};
use crate::gpu::catalog::{KERNELS, Kernel};

type Object<P> = Retained<ProtocolObject<P>>;

pub(in crate::gpu) struct Bindings {
    device: Object<dyn MTLDevice>,
    /// By [`Kernel::index`].
    pipelines: Vec<Option<Object<dyn MTLComputePipelineState>>>,
}

pub(in crate::gpu) struct Buffer {
    raw: Object<dyn MTLBuffer>,
    /// Keeps macOS from compressing wrapped pages whenever it lets the GPU's hold on them lapse.
    _locked: Option<Locked>,
}

// SAFETY: a buffer never changes, and any thread may retain, bind or release it.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

pub(in crate::gpu) struct ResidencySet(Object<dyn MTLResidencySet>);

// SAFETY: a set belongs to no thread, though only one may use it at a time.
unsafe impl Send for ResidencySet {}

pub(in crate::gpu) struct CommandBuffer(Object<dyn MTLCommandBuffer>);

// SAFETY: it has been committed, after which any thread may wait for it and read its status.
unsafe impl Send for CommandBuffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for CommandBuffer {}

impl Bindings {
    pub(in crate::gpu) fn open() -> Result<Self, Error> {
        // Residency sets and the maths modes came with it.
        if !objc2::available!(macos = 15.0) {
            bail!("Metal needs macOS 15 or later");
        }
        // Unlike the call for the default device, this needs no window server, so it works over SSH.
        let devices = autoreleasepool(|_| MTLCopyAllDevices().to_vec());
        let Some(device) = devices.into_iter().find(|device| device.hasUnifiedMemory()) else {
            bail!("macOS shows this process no GPU that shares the machine's memory");
        };
        Ok(Self { device, pipelines: vec![None; KERNELS.len()] })
    }
}

impl Api for Bindings {
    type Buffer = Buffer;
    type Queue = Object<dyn MTLCommandQueue>;
    type ResidencySet = ResidencySet;
    type CommandBuffer = CommandBuffer;

    fn describe(&self) -> Description {
        let name = autoreleasepool(|_| self.device.name().to_string());
        Description {
            // For the largest GPU of each kind, since Metal does not tell the number of cores.
            processors: match name.rsplit(' ').next() {
                Some("Ultra") => 160,
                Some("Max") => 80,
                _ => 40,
            },
            name,
            working_set: self.device.recommendedMaxWorkingSetSize(),
            largest_buffer: self.device.maxBufferLength(),
        }
    }

    fn allocated(&self) -> u64 {
        self.device.currentAllocatedSize() as u64
    }

    fn compile(&mut self, source: &str, kernels: &[&'static Kernel]) -> Result<(), Error> {
        autoreleasepool(|_| {
            // The defaults would reorder sums and approximate square roots.
            let options = MTLCompileOptions::new();
            options.setMathMode(MTLMathMode::Safe);
            options.setMathFloatingPointFunctions(MTLMathFloatingPointFunctions::Precise);
            options.setLanguageVersion(MTLLanguageVersion::Version3_2);
            let source = NSString::from_str(source);
            let library = self.device.newLibraryWithSource_options_error(&source, Some(&options));
            let library = library.map_err(Error::msg)?;
            for &&Kernel { index, name, threads, .. } in kernels {
                let Some(function) = library.newFunctionWithName(&NSString::from_str(name)) else {
                    bail!("the library lacks {name}");
                };
                let pipeline = self.device.newComputePipelineStateWithFunction_error(&function);
                let pipeline = pipeline.map_err(|error| Error::msg(format!("{name}: {error}")))?;
                let lanes = pipeline.threadExecutionWidth();
                let most = pipeline.maxTotalThreadsPerThreadgroup();
                if lanes != 32 || most < threads {
                    bail!("{name} needs {threads} threads in 32 lanes, not {most} in {lanes}");
                }
                self.pipelines[index] = Some(pipeline);
            }
            Ok(())
        })
    }

    fn allocate(&self, len: usize) -> Option<(Buffer, usize)> {
        // Metal tracks hazards by default, and that is what orders the command buffers.
        let options = MTLResourceOptions::StorageModeShared;
        let raw = autoreleasepool(|_| self.device.newBufferWithLength_options(len, options))?;
        let address = raw.contents().as_ptr() as usize;
        Some((Buffer { raw, _locked: None }, address))
    }

    unsafe fn wrap(&self, pages: Range<usize>) -> Option<Buffer> {
        let start = NonNull::new(pages.start as *mut _)?;
        let options =
            MTLResourceOptions::StorageModeShared | MTLResourceOptions::HazardTrackingModeUntracked;
        static WARNING: Once = Once::new();
        let warn = |error: &std::io::Error| {
            WARNING.call_once(|| {
                tracing::warn!(
                    "macOS does not lock all the weights in memory, so an answer may start slowly \
                     after a pause: {error}; plan for less RAM"
                );
            });
        };
        // SAFETY: the caller keeps the pages mapped, and without a deallocator Metal never frees them.
        autoreleasepool(|_| unsafe {
            let _locked = Locked::new(pages.clone()).inspect_err(warn).ok();
            let raw = self.device.newBufferWithBytesNoCopy_length_options_deallocator(
                start,
                pages.len(),
                options,
                None,
            )?;
            Some(Buffer { raw, _locked })
        })
    }

    fn new_queue(&self) -> Option<Self::Queue> {
        autoreleasepool(|_| self.device.newCommandQueue())
    }

    fn new_set(&self) -> Option<ResidencySet> {
        autoreleasepool(|_| {
            let descriptor = MTLResidencySetDescriptor::new();
            self.device.newResidencySetWithDescriptor_error(&descriptor).ok().map(ResidencySet)
        })
    }

    fn attach(&self, queue: &Self::Queue, set: &ResidencySet) {
        autoreleasepool(|_| queue.addResidencySet(&set.0));
    }

    fn change_set(&self, set: &ResidencySet, added: &[Arc<Buffer>], removed: &[Arc<Buffer>]) {
        autoreleasepool(|_| {
            for buffer in added {
                set.0.addAllocation(ProtocolObject::from_ref(&*buffer.raw));
            }
            for buffer in removed {
                set.0.removeAllocation(ProtocolObject::from_ref(&*buffer.raw));
            }
            set.0.commit();
        });
    }

    fn request_residency(&self, set: &ResidencySet) {
        autoreleasepool(|_| set.0.requestResidency());
    }

    unsafe fn commit(
        &self,
        queue: &Self::Queue,
        launches: Vec<Launch<Buffer>>,
    ) -> Option<CommandBuffer> {
        let pipelines = launches.iter().map(|launch| self.pipelines[launch.kernel.index].as_ref());
        let pipelines: Vec<_> = pipelines.collect::<Option<_>>()?;
        autoreleasepool(|_| {
            let commands = queue.commandBuffer()?;
            let encoder =
                commands.computeCommandEncoderWithDispatchType(MTLDispatchType::Concurrent)?;
            for (launch, pipeline) in launches.iter().zip(pipelines) {
                let Launch { kernel, buffers, params, groups, follows_barrier } = launch;
                if *follows_barrier {
                    encoder.memoryBarrierWithScope(MTLBarrierScope::Buffers);
                }
                encoder.setComputePipelineState(pipeline);
                for (index, (buffer, offset)) in buffers.iter().enumerate() {
                    // SAFETY: the caller vouches for what the kernel does with it.
                    unsafe { encoder.setBuffer_offset_atIndex(Some(&buffer.raw), *offset, index) };
                }
                for (index, bytes) in
                    (buffers.len()..).zip([params, &groups.start.to_ne_bytes()[..]])
                {
                    let start = NonNull::from(bytes).cast();
                    // SAFETY: the call copies these bytes.
                    unsafe { encoder.setBytes_length_atIndex(start, bytes.len(), index) };
                }
                let line = |width| MTLSize { width, height: 1, depth: 1 };
                encoder.dispatchThreadgroups_threadsPerThreadgroup(
                    line(groups.len()),
                    line(kernel.threads),
                );
            }
            encoder.endEncoding();
            commands.commit();
            Some(CommandBuffer(commands))
        })
    }

    fn outcome(&self, commands: &CommandBuffer) -> Option<Result<(), String>> {
        autoreleasepool(|_| match commands.0.status() {
            MTLCommandBufferStatus::Completed => Some(Ok(())),
            MTLCommandBufferStatus::Error => {
                Some(Err(commands.0.error().map(|error| error.to_string()).unwrap_or_default()))
            }
            _ => None,
        })
    }

    fn wait(&self, commands: &CommandBuffer) {
        autoreleasepool(|_| commands.0.waitUntilCompleted());
    }
}
