//! Scratch memory for the kernels.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

/// Floats that start on a cache line, so that no vector load straddles two.
#[derive(Clone, Default)]
pub(crate) struct Aligned(Vec<Line>);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; 16]);

// SAFETY: 16 floats fill the 64 bytes without padding, and any bits are a valid float.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: as for `Zeroable`.
unsafe impl bytemuck::Pod for Line {}

impl Aligned {
    /// At least `len` zeros.
    pub(crate) fn zeros(len: usize) -> Self {
        Self(vec![Line([0.0; 16]); len.div_ceil(16)])
    }

    /// The first `len` floats, growing the buffer if need be. Their values are left over.
    pub(crate) fn first(&mut self, len: usize) -> &mut [f32] {
        if self.len() < len {
            *self = Self::zeros(len);
        }
        &mut self[..len]
    }
}

impl Deref for Aligned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// An output whose tasks each own scattered parts of it, such as some columns of every row.
#[derive(Clone, Copy)]
pub(crate) struct Scattered<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for a `&mut [f32]`, and the callers of `part` keep threads apart.
unsafe impl Send for Scattered<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Scattered<'_> {}

impl<'a> Scattered<'a> {
    pub(crate) fn new(out: &'a mut [f32]) -> Self {
        Self { start: out.as_mut_ptr(), len: out.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    pub(crate) unsafe fn part(self, offset: usize, len: usize) -> &'a mut [f32] {
        assert!(offset + len <= self.len);
        // SAFETY: the range is inside the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}
