//! Integer dot products. Their sums are exact, so each instruction set takes the order that suits it.

#[cfg(target_arch = "x86_64")]
pub(super) mod amx;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
pub(super) mod portable;
#[cfg(target_arch = "x86_64")]
pub(super) mod x86;

use std::marker::PhantomData;

/// The shift that turns a block of MXFP4 weights into zeros.
pub(crate) const OUTSIDE: u8 = 64;

/// No 32-bit sum of this many columns overflows, on any [`Unit`].
pub(crate) const MOST_COLUMNS: usize = 4096;

/// Work that is compiled once for each [`Tile`]. Its hot loops must be `#[inline(always)]`.
pub(crate) trait IntegerKernel {
    type Output;

    /// # Safety
    /// The processor must have the instructions of `T`.
    unsafe fn run<T: Tile>(self) -> Self::Output;
}

/// One way to multiply weights by the digits of activations. A *step* is as many columns as one
/// register holds MXFP4 codes, and becomes [`PARTS`](Self::PARTS) operands.
///
/// Every method needs its instruction set to be present, and pointers to a whole step.
pub(crate) trait Unit {
    /// A register of weights or of digits.
    type Operand: Copy;
    type Sums: Copy;
    /// Three of 8 bits, or two of 12 that take a word each.
    const DIGITS: usize;
    /// What is added to each int8 weight, and to each MXFP4 weight, to make it unsigned.
    const BIASES: [i64; 2];
    const REGISTERS: usize;

    const BYTES: usize = size_of::<Self::Operand>();
    const STEP: usize = 2 * Self::BYTES;
    const PARTS: usize = if Self::DIGITS == 3 { 2 } else { 4 };

    unsafe fn zero() -> Self::Sums;
    /// The step's columns in order, cut into parts.
    unsafe fn int8(from: *const u8, part: usize) -> Self::Operand;
    /// Every `PARTS`th column from `part` on: twice the code's value, shifted by its block's shift of
    /// 0 to 3 or [`OUTSIDE`]. Four shifts may be read.
    unsafe fn mxfp4(codes: *const u8, shifts: *const u8, part: usize) -> Self::Operand;
    unsafe fn dot(sums: Self::Sums, weights: Self::Operand, digits: Self::Operand) -> Self::Sums;
    unsafe fn total(sums: Self::Sums) -> i32;
    /// As [`Simd::prefetch`](super::Simd::prefetch).
    unsafe fn prefetch(address: *const u8);
}

/// The innermost product of many rows: `ROWS` of weights by `HEIGHT` of activations.
///
/// The weights lie as `[operand][row]`. The digits lie as `[operand][slot]`, where slot
/// `digit · HEIGHT + row` is one digit of one row. Each `SIDE` slots in a row are cut into `SIDE`
/// pieces, and those lie as `[piece][slot]`.
pub(crate) trait Tile {
    type Unit: Unit;
    const ROWS: usize;
    const HEIGHT: usize;
    const SIDE: usize = 1;
    /// The most columns that it takes at once, and the weight rows that should share them.
    const CHUNK: usize;
    const BLOCK: usize = 96;

    const SLOTS: usize = (Self::Unit::DIGITS * Self::HEIGHT).next_multiple_of(Self::SIDE);

    /// Runs `work`, which may call [`add`](Self::add).
    ///
    /// # Safety
    /// Its instruction set must be present.
    #[inline(always)]
    unsafe fn in_use(work: impl FnOnce()) {
        work();
    }

    /// Adds to `totals`, which is `[ROWS][HEIGHT]`, and prefetches the bytes `ahead` meanwhile.
    ///
    /// # Safety
    /// It must be [in use](Self::in_use), and both sides must be aligned and have `operands`, which make at
    /// least one whole step.
    unsafe fn add(
        weights: *const u8,
        digits: *const u8,
        operands: usize,
        totals: &mut [i64],
        ahead: &[u8],
    );
}

/// A tile of plain dot products.
pub(super) struct Dots<U, const ROWS: usize, const HEIGHT: usize, const CHUNK: usize>(
    PhantomData<U>,
);

impl<U: Unit, const ROWS: usize, const HEIGHT: usize, const CHUNK: usize> Tile
    for Dots<U, ROWS, HEIGHT, CHUNK>
{
    type Unit = U;
    const ROWS: usize = ROWS;
    const HEIGHT: usize = HEIGHT;
    const CHUNK: usize = CHUNK;

    #[inline(always)]
    unsafe fn add(
        weights: *const u8,
        digits: *const u8,
        operands: usize,
        totals: &mut [i64],
        ahead: &[u8],
    ) {
        let (mut weights, mut digits) =
            (weights.cast::<[U::Operand; ROWS]>(), digits.cast::<U::Operand>());
        // SAFETY: the caller's promise.
        unsafe {
            for line in ahead.chunks(64) {
                U::prefetch(line.as_ptr());
            }
            let (mut sums, end) = ([[[U::zero(); 3]; HEIGHT]; ROWS], weights.add(operands));
            while weights < end {
                // Two at a time, since the loop's own instructions would crowd the decoder.
                for _ in 0..2 {
                    let rows = weights.read_unaligned();
                    for digit in 0..U::DIGITS {
                        for x_row in 0..HEIGHT {
                            let x = digits.add(digit * HEIGHT + x_row);
                            for (sums, row) in sums.iter_mut().zip(rows) {
                                // With few rows, a load within each multiplication saves an instruction.
                                let x = if U::DIGITS == 2 && ROWS == 2 {
                                    x.read_volatile()
                                } else {
                                    x.read()
                                };
                                sums[x_row][digit] = U::dot(sums[x_row][digit], row, x);
                            }
                        }
                    }
                    (weights, digits) = (weights.add(1), digits.add(Self::SLOTS));
                }
            }
            for (total, &sums) in totals[..ROWS * HEIGHT].iter_mut().zip(sums.as_flattened()) {
                *total += total_of::<U>(sums);
            }
        }
    }
}

/// The sum that each digit's sums make together. `U` must be present.
#[inline(always)]
pub(crate) unsafe fn total_of<U: Unit>(sums: [U::Sums; 3]) -> i64 {
    let mut total = 0;
    for (digit, &sums) in sums.iter().enumerate().take(U::DIGITS) {
        // SAFETY: the caller's promise.
        total += i64::from(unsafe { U::total(sums) }) << (24 / U::DIGITS * digit);
    }
    total
}

/// Twice the value of each MXFP4 code.
const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
