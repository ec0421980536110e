//! AVX2 with FMA: the 16 lanes are two registers.

use std::arch::x86_64::*;

use super::{Kernel, Simd, Vector, forward};

pub(super) struct Avx2;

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
        fn bf16(from: *const u8) -> [Self::Lanes; 2] {
            let (a, b) = (_mm256_loadu_si256(from.cast()), _mm256_loadu_si256(from.add(32).cast()));
            [[Self::low_words(a), Self::low_words(b)], [Self::high_words(a), Self::high_words(b)]]
        }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
