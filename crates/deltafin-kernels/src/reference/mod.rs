//! Each kernel's reference: the same sums in the same order, one scalar at a time. Property tests
//! hold every instruction set and thread count to the references' exact bits.

mod attention;
mod indexer;
mod kda;
pub(crate) mod matmul;
mod mixture;
mod rowwise;

use std::sync::LazyLock;

use candle_core::{Device, Tensor};
use proptest::test_runner::{Config, RngSeed};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{Backend, Isa};

/// Every instruction set of this processor, alone and threaded.
static BACKENDS: LazyLock<Vec<Backend>> = LazyLock::new(|| {
    let sets = Isa::available().into_iter();
    sets.flat_map(|isa| [1, 3].map(|threads| Backend::cpu(isa, threads).unwrap())).collect()
});

pub(crate) fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() }
}

pub(crate) struct Draw(StdRng);

impl Draw {
    pub(crate) fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.0.random_range(-2.0..2.0)).collect()
    }

    pub(crate) fn rows(&mut self, count: usize, width: usize) -> Vec<Vec<f32>> {
        (0..count).map(|_| self.values(width)).collect()
    }
}

fn tensor(rows: &[Vec<f32>]) -> Tensor {
    Tensor::from_vec(rows.concat(), (rows.len(), ()), &Device::Cpu).unwrap()
}

/// Element `i` feeds lane `i mod 16`.
fn lane_sum(terms: impl Iterator<Item = (f32, f32)>) -> f32 {
    let mut lanes = vec![0.0f32; 16];
    for (index, (a, b)) in terms.enumerate() {
        lanes[index % 16] = a.mul_add(b, lanes[index % 16]);
    }
    while lanes.len() > 1 {
        let upper = lanes.split_off(lanes.len() / 2);
        lanes.iter_mut().zip(upper).for_each(|(lane, upper)| *lane += upper);
    }
    lanes[0]
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    lane_sum(a.iter().copied().zip(b.iter().copied()))
}

/// Processors differ in which NaN they give, so all count as one.
pub(crate) fn bits(rows: &[Vec<f32>]) -> Vec<Option<u32>> {
    rows.concat().into_iter().map(|value| (!value.is_nan()).then_some(value.to_bits())).collect()
}

#[track_caller]
fn assert_same_bits(expected: &[Vec<f32>], run: impl Fn(&Backend) -> candle_core::Result<Tensor>) {
    for backend in BACKENDS.iter() {
        let found = run(backend).unwrap().to_vec2::<f32>().unwrap();
        let (isa, threads) = (backend.isa.name(), backend.pool.threads());
        assert!(
            bits(&found) == bits(expected),
            "{isa} on {threads} threads differs from the reference"
        );
    }
}

/// Guards against a processor on which the fast kernels are silently not tested.
#[test]
fn the_best_instruction_set_of_this_processor_is_tested() {
    let names: Vec<_> = BACKENDS.iter().map(|backend| backend.isa.name()).collect();
    println!("tested: {names:?}");
    let mut wanted = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        wanted.extend((has!("avx2") && has!("fma")).then_some("AVX2"));
        let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
        wanted.extend(has!("avxvnni").then_some("AVX-VNNI"));
        wanted.extend(avx512.then_some("AVX-512"));
        wanted.extend((avx512 && has!("avx512vnni")).then_some("AVX-512 VNNI"));
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::is_aarch64_feature_detected as has;
        wanted.push("NEON");
        wanted.extend(has!("dotprod").then_some("NEON with sdot"));
        wanted.extend(has!("i8mm").then_some("NEON with smmla"));
    }
    // CI names one, so that a machine or an emulator of another kind cannot pass in its place.
    let named = std::env::var("DELTAFIN_TEST_ISA").ok();
    for wanted in wanted.into_iter().chain(named.as_deref()) {
        assert!(names.contains(&wanted), "{wanted} is not among {names:?}");
    }
}
