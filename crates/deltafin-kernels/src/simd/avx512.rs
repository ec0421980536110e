//! AVX-512: the 16 lanes are one register.

use std::arch::x86_64::*;

use super::avx2::{self, Avx2};
use super::{Kernel, Simd, Vector, forward};

struct Avx512;

pub(super) fn detected() -> bool {
    avx2::detected()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

#[target_feature(enable = "avx2,fma,avx512f,avx512dq,avx512vl")]
pub(super) fn run<K: Kernel>(kernel: K) -> K::Output {
    // SAFETY: this function can only be called where its features are present.
    unsafe { kernel.run::<Avx512>() }
}

impl Vector for __m512 {
    const WIDTH: usize = 16;

    forward! {
        fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
        fn load(from: *const f32) -> Self { _mm512_loadu_ps(from) }
        fn store(self, to: *mut f32) { _mm512_storeu_ps(to, self) }
        fn mul(self, other: Self) -> Self { _mm512_mul_ps(self, other) }
        fn fma(self, other: Self, sum: Self) -> Self { _mm512_fmadd_ps(self, other, sum) }
    }
}

impl Simd for Avx512 {
    type Register = __m512;
    type Lanes = __m512;
    const REGISTERS: usize = 32;

    forward! {
        fn fold(lanes: __m512) -> f32 {
            Avx2::fold([_mm512_castps512_ps256(lanes), _mm512_extractf32x8_ps::<1>(lanes)])
        }
        fn fold_four(from: *const f32) -> [f32; 4] { Avx2::fold_four(from) }
        fn unzip(from: *const f32) -> [__m512; 2] {
            let (a, b) = (_mm512_loadu_ps(from), _mm512_loadu_ps(from.add(16)));
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b)]
        }
        fn bf16(from: *const u8) -> [__m512; 2] {
            let words = _mm512_loadu_si512(from.cast());
            let odd = _mm512_and_si512(words, _mm512_set1_epi32(-0x1_0000));
            [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)), _mm512_castsi512_ps(odd)]
        }
        fn prefetch(address: *const u8) { Avx2::prefetch(address) }
    }
}
