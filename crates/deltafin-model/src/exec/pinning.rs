//! Opening the slots that drives read into to a GPU.

use std::sync::Once;

use deltafin_kernels::{Contents, Gpu, RegisteredMemory};

/// What opens a slot to `gpu`, as the slot's attachment. Without it, the slot's bytes are copied slowly.
///
/// # Safety
/// The result must be dropped before the slot's pages, as an attachment is.
pub(super) unsafe fn register(
    gpu: &Gpu,
    slot: *const [u8],
    contents: Contents,
) -> Option<RegisteredMemory> {
    static WARNING: Once = Once::new();
    let warn = |error: &candle_core::Error| {
        WARNING.call_once(|| {
            tracing::warn!(
                "the GPU cannot pin the RAM that weights are read into, so they reach it several \
                 times slower: {error}; plan for less RAM, or raise the limit on locked memory"
            );
        });
    };
    // SAFETY: the caller's promise.
    unsafe { gpu.register(slot, contents) }.inspect_err(warn).ok()
}
