//! AVX2 with FMA: the 16 lanes are two registers.

use std::arch::x86_64::*;

use super::{Kernel, Simd, Vector, e2m1, forward};

pub(super) struct Avx2;

/// Bytes i and i + 8 side by side, so that they end up as the two words of lane i. Each half holds
/// its eight bytes twice: for the low nibbles, then for the high.
// SAFETY: any 32 bytes are a valid vector.
static NIBBLE_ORDER: __m256i = unsafe {
    std::mem::transmute::<[[u8; 8]; 4], __m256i>([
        [0, 8, 1, 9, 2, 10, 3, 11],
        [0, 8, 1, 9, 2, 10, 3, 11],
        [4, 12, 5, 13, 6, 14, 7, 15],
        [4, 12, 5, 13, 6, 14, 7, 15],
    ])
};

pub(super) fn detected() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

#[target_feature(enable = "avx2,fma")]
pub(super) fn run<K: Kernel>(kernel: K) -> K::Output {
    // SAFETY: this function can only be called where its features are present.
    unsafe { kernel.run::<Avx2>() }
}

impl Vector for __m256 {
    const WIDTH: usize = 8;

    forward! {
        fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
        fn load(from: *const f32) -> Self { _mm256_loadu_ps(from) }
        fn store(self, to: *mut f32) { _mm256_storeu_ps(to, self) }
        fn mul(self, other: Self) -> Self { _mm256_mul_ps(self, other) }
        fn fma(self, other: Self, sum: Self) -> Self { _mm256_fmadd_ps(self, other, sum) }
    }
}

impl Avx2 {
    forward! {
        fn low_words(words: __m256i) -> __m256 { _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)) }
        fn high_words(words: __m256i) -> __m256 {
            _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(-0x1_0000)))
        }
        fn twice(from: *const u8) -> __m256i { _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())) }
        fn quarters(a: *const f32, b: *const f32) -> __m256 {
            let a = _mm256_add_ps(_mm256_loadu_ps(a), _mm256_loadu_ps(a.add(8)));
            let b = _mm256_add_ps(_mm256_loadu_ps(b), _mm256_loadu_ps(b.add(8)));
            _mm256_add_ps(_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b))
        }
        fn unzip_half(from: *const f32) -> [__m256; 2] {
            let a = _mm256_loadu2_m128(from.add(8), from);
            let b = _mm256_loadu2_m128(from.add(12), from.add(4));
            [_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xdd>(a, b)]
        }
        fn eight(from: *const u8) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
        }
    }
}

impl Simd for Avx2 {
    type Register = __m256;
    type Lanes = [__m256; 2];
    const REGISTERS: usize = 16;

    forward! {
        fn fold(lanes: Self::Lanes) -> f32 {
            let eight = _mm256_add_ps(lanes[0], lanes[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn fold_four(from: *const f32) -> [f32; 4] {
            let (a, b) = (Self::quarters(from, from.add(32)), Self::quarters(from.add(16), from.add(48)));
            let twos = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xee>(a, b));
            bytemuck::cast(_mm_hadd_ps(_mm256_castps256_ps128(twos), _mm256_extractf128_ps::<1>(twos)))
        }
        fn unzip(from: *const f32) -> [Self::Lanes; 2] {
            let ([even_a, odd_a], [even_b, odd_b]) = (Self::unzip_half(from), Self::unzip_half(from.add(16)));
            [[even_a, even_b], [odd_a, odd_b]]
        }
        fn int8(from: *const u8) -> Self::Lanes { [Self::eight(from), Self::eight(from.add(8))] }
        fn bf16(from: *const u8) -> [Self::Lanes; 2] {
            let (a, b) = (_mm256_loadu_si256(from.cast()), _mm256_loadu_si256(from.add(32).cast()));
            [[Self::low_words(a), Self::low_words(b)], [Self::high_words(a), Self::high_words(b)]]
        }
        fn mxfp4(from: *const u8, scale: u8) -> [Self::Lanes; 2] {
            // If the compiler saw the order, it would use a shuffle across halves, which is slow on AMD.
            let order = (&raw const NIBBLE_ORDER).read_volatile();
            let bytes = _mm256_shuffle_epi8(Self::twice(from), order);
            let shifted = _mm256_srlv_epi64(bytes, _mm256_setr_epi64x(0, 4, 0, 4));
            let codes = _mm256_and_si256(shifted, _mm256_set1_epi8(15));
            let [low, high] = &e2m1::BF16_BYTES.0[usize::from(scale)];
            let low = _mm256_shuffle_epi8(Self::twice(low.as_ptr()), codes);
            let high = _mm256_shuffle_epi8(Self::twice(high.as_ptr()), codes);
            let (even, odd) = (_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high));
            [[Self::low_words(even), Self::high_words(even)], [Self::low_words(odd), Self::high_words(odd)]]
        }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
