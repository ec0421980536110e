//! Weighted sums of vectors, each element summed term by term in order.

use crate::op::Rows;
use crate::simd::{Simd, Vector};

/// `count` vectors that start `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub(crate) values: &'a [f32],
    pub(crate) stride: usize,
    pub(crate) count: usize,
}

/// `sums[i] += Σₜ factors[i][t] · terms[t]`, for sums that are `width` wide.
///
/// # Safety
/// `S` must be present.
#[inline(always)]
pub(crate) unsafe fn add<S: Simd>(
    sums: &mut [f32],
    width: usize,
    factors: Rows<'_>,
    terms: Terms<'_>,
) {
    assert!(sums.len() == factors.count * width && terms.count <= factors.width);
    assert!(terms.count > 0 && (terms.count - 1) * terms.stride + width <= terms.values.len());
    // SAFETY: the caller has checked `S`, and the assertions bound every access.
    unsafe {
        let done = match S::REGISTERS {
            32 => columns::<[S::Register; 4]>(sums, width, 0, factors, terms),
            _ => 0,
        };
        let done = columns::<[S::Register; 2]>(sums, width, done, factors, terms);
        let done = columns::<S::Register>(sums, width, done, factors, terms);
        columns::<f32>(sums, width, done, factors, terms);
    }
}

/// Takes as many columns from `start` on as fill a `V`, and returns the first that is left.
#[inline(always)]
unsafe fn columns<V: Vector>(
    sums: &mut [f32],
    width: usize,
    mut start: usize,
    factors: Rows<'_>,
    terms: Terms<'_>,
) -> usize {
    while start + V::WIDTH <= width {
        let mut row = 0;
        while row < factors.count {
            // SAFETY: the rows and columns are inside what `add` checked.
            row += unsafe {
                let sums = sums.as_mut_ptr().add(row * width + start);
                match factors.count - row {
                    1 => tile::<V, 1>(sums, width, factors, row, terms, start),
                    2 | 3 => tile::<V, 2>(sums, width, factors, row, terms, start),
                    _ => tile::<V, 4>(sums, width, factors, row, terms, start),
                }
            };
        }
        start += V::WIDTH;
    }
    start
}

#[inline(always)]
unsafe fn tile<V: Vector, const N: usize>(
    out: *mut f32,
    width: usize,
    factors: Rows<'_>,
    row: usize,
    terms: Terms<'_>,
    column: usize,
) -> usize {
    // SAFETY: `columns` passes `N` rows and `V::WIDTH` columns that exist.
    unsafe {
        let mut sums = [V::splat(0.0); N];
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = V::load(out.add(index * width));
        }
        for term in 0..terms.count {
            let values = V::load(terms.values.as_ptr().add(term * terms.stride + column));
            for (index, sum) in sums.iter_mut().enumerate() {
                let factor = *factors.values.get_unchecked((row + index) * factors.width + term);
                *sum = V::splat(factor).fma(values, *sum);
            }
        }
        for (index, sum) in sums.iter().enumerate() {
            sum.store(out.add(index * width));
        }
    }
    N
}
