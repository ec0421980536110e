//! `vpmaddwd` on words and VNNI's `vpdpbusd` on bytes, each in registers of 256 and 512 bits.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use super::{Dots, IntegerKernel, Unit};
use crate::simd::forward;

#[target_feature(enable = "avx2,fma")]
pub(in crate::simd) fn run_avx2<K: IntegerKernel>(kernel: K) -> K::Output {
    // SAFETY: this function can only be called where its features are present.
    unsafe { kernel.run::<Dots<Words<__m256i>, 2, 3, 1792>>() }
}

#[target_feature(enable = "avx2,fma,avxvnni")]
pub(in crate::simd) fn run_avx_vnni<K: IntegerKernel>(kernel: K) -> K::Output {
    // SAFETY: as in `run_avx2`.
    unsafe { kernel.run::<Dots<Bytes<__m256i>, 2, 2, 3584>>() }
}

#[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
pub(in crate::simd) fn run_avx512<K: IntegerKernel>(kernel: K) -> K::Output {
    // SAFETY: as in `run_avx2`.
    unsafe { kernel.run::<Dots<Words<__m512i>, 3, 4, 1024>>() }
}

#[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub(in crate::simd) fn run_avx512_vnni<K: IntegerKernel>(kernel: K) -> K::Output {
    // SAFETY: as in `run_avx2`.
    unsafe { kernel.run::<Dots<Bytes<__m512i>, 4, 2, 3584>>() }
}

/// Every method needs its instruction to be present, and pointers to the bytes that it reads.
pub(in crate::simd) trait Register: Copy {
    const REGISTERS: usize;

    unsafe fn splat(value: u32) -> Self;
    /// The same four numbers in each 128 bits.
    unsafe fn repeat(values: [i32; 4]) -> Self;
    /// Byte `n` of `bytes` as each number of the `n`th 128 bits.
    unsafe fn spread(bytes: u32) -> Self;
    /// Signed bytes as words.
    unsafe fn widen(from: *const u8) -> Self;
    unsafe fn and(self, other: Self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    unsafe fn plus(self, other: Self) -> Self;
    unsafe fn shift_left(self, counts: Self) -> Self;
    unsafe fn words_down_4(self) -> Self;
    unsafe fn words_down_8(self) -> Self;
    unsafe fn look_up(self, indices: Self) -> Self;
    unsafe fn multiply_words(self, other: Self) -> Self;
    unsafe fn add_byte_products(self, unsigned: Self, signed: Self) -> Self;
    unsafe fn total(self) -> i32;
}

/// The weights of the low or the high nibbles, each plus 128. `R` must be present.
#[inline(always)]
unsafe fn biased_mxfp4<R: Register>(codes: *const u8, shifts: *const u8, high: bool) -> R {
    // Four doubled values to a number. None exceeds 96 after its shift, so no byte carries.
    const SMALL: i32 = 0x0302_0100;
    const LARGE: i32 = 0x0c08_0604;
    // SAFETY: the caller's promise, which is that of `Unit::mxfp4`.
    unsafe {
        let shifts = R::spread(shifts.cast::<u32>().read_unaligned());
        let table = R::repeat([SMALL, LARGE, -SMALL, -LARGE]).shift_left(shifts);
        let codes = codes.cast::<R>().read_unaligned();
        let codes = if high { codes.words_down_4() } else { codes };
        table.plus(R::splat(0x8080_8080)).look_up(codes.and(R::splat(0x0f0f_0f0f)))
    }
}

pub(in crate::simd) struct Words<R>(PhantomData<R>);
pub(in crate::simd) struct Bytes<R>(PhantomData<R>);

impl<R: Register> Unit for Words<R> {
    type Operand = R;
    type Sums = R;
    const DIGITS: usize = 2;
    const BIASES: [i64; 2] = [0, 128];
    const REGISTERS: usize = R::REGISTERS;

    forward! {
        fn zero() -> R { R::splat(0) }
        fn int8(from: *const u8, part: usize) -> R { R::widen(from.add(part * Self::BYTES / 2)) }
        fn mxfp4(codes: *const u8, shifts: *const u8, part: usize) -> R {
            let bytes = biased_mxfp4::<R>(codes, shifts, part % 2 == 1);
            if part < 2 { bytes.and(R::splat(0x00ff_00ff)) } else { bytes.words_down_8() }
        }
        fn dot(sums: R, weights: R, digits: R) -> R { sums.plus(weights.multiply_words(digits)) }
        fn total(sums: R) -> i32 { sums.total() }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

impl<R: Register> Unit for Bytes<R> {
    type Operand = R;
    type Sums = R;
    const DIGITS: usize = 3;
    const BIASES: [i64; 2] = [128, 128];
    const REGISTERS: usize = R::REGISTERS;

    forward! {
        fn zero() -> R { R::splat(0) }
        fn int8(from: *const u8, part: usize) -> R { from.cast::<R>().add(part).read_unaligned().xor(R::splat(0x8080_8080)) }
        fn mxfp4(codes: *const u8, shifts: *const u8, part: usize) -> R { biased_mxfp4(codes, shifts, part == 1) }
        fn dot(sums: R, weights: R, digits: R) -> R { sums.add_byte_products(weights, digits) }
        fn total(sums: R) -> i32 { sums.total() }
        fn prefetch(address: *const u8) { Words::<R>::prefetch(address) }
    }
}

/// What makes `vpshufb` take byte `n` as a whole number, twice.
const fn take_byte(n: i64) -> i64 {
    0x8080_8000_8080_8000_u64 as i64 | n << 32 | n
}

impl Register for __m256i {
    const REGISTERS: usize = 16;

    forward! {
        fn splat(value: u32) -> Self { _mm256_set1_epi32(value as i32) }
        fn repeat(values: [i32; 4]) -> Self { bytemuck::cast([values; 2]) }
        fn spread(bytes: u32) -> Self {
            Self::splat(bytes).look_up(bytemuck::cast(const { [[take_byte(0); 2], [take_byte(1); 2]] }))
        }
        fn widen(from: *const u8) -> Self { _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())) }
        fn and(self, other: Self) -> Self { _mm256_and_si256(self, other) }
        fn xor(self, other: Self) -> Self { _mm256_xor_si256(self, other) }
        fn plus(self, other: Self) -> Self { _mm256_add_epi32(self, other) }
        fn shift_left(self, counts: Self) -> Self { _mm256_sllv_epi32(self, counts) }
        fn words_down_4(self) -> Self { _mm256_srli_epi16::<4>(self) }
        fn words_down_8(self) -> Self { _mm256_srli_epi16::<8>(self) }
        fn look_up(self, indices: Self) -> Self { _mm256_shuffle_epi8(self, indices) }
        fn multiply_words(self, other: Self) -> Self { _mm256_madd_epi16(self, other) }
        fn add_byte_products(self, unsigned: Self, signed: Self) -> Self { _mm256_dpbusd_avx_epi32(self, unsigned, signed) }
        fn total(self) -> i32 {
            let four = _mm_add_epi32(_mm256_castsi256_si128(self), _mm256_extracti128_si256::<1>(self));
            let two = _mm_add_epi32(four, _mm_shuffle_epi32::<0xee>(four));
            _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32::<0x55>(two)))
        }
    }
}

impl Register for __m512i {
    const REGISTERS: usize = 32;

    forward! {
        fn splat(value: u32) -> Self { _mm512_set1_epi32(value as i32) }
        fn repeat(values: [i32; 4]) -> Self { _mm512_broadcast_i32x4(bytemuck::cast(values)) }
        fn spread(bytes: u32) -> Self {
            let [a, b, c, d] = const { [take_byte(0), take_byte(1), take_byte(2), take_byte(3)] };
            Self::splat(bytes).look_up(_mm512_setr_epi64(a, a, b, b, c, c, d, d))
        }
        fn widen(from: *const u8) -> Self { _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())) }
        fn and(self, other: Self) -> Self { _mm512_and_si512(self, other) }
        fn xor(self, other: Self) -> Self { _mm512_xor_si512(self, other) }
        fn plus(self, other: Self) -> Self { _mm512_add_epi32(self, other) }
        fn shift_left(self, counts: Self) -> Self { _mm512_sllv_epi32(self, counts) }
        fn words_down_4(self) -> Self { _mm512_srli_epi16::<4>(self) }
        fn words_down_8(self) -> Self { _mm512_srli_epi16::<8>(self) }
        fn look_up(self, indices: Self) -> Self { _mm512_shuffle_epi8(self, indices) }
        fn multiply_words(self, other: Self) -> Self { _mm512_madd_epi16(self, other) }
        fn add_byte_products(self, unsigned: Self, signed: Self) -> Self { _mm512_dpbusd_epi32(self, unsigned, signed) }
        fn total(self) -> i32 { _mm512_reduce_add_epi32(self) }
    }
}
