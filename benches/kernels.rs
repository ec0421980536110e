//! The kernels at K3's sizes, on each vector instruction set of this processor and all its cores.

use std::hint::black_box;
use std::time::Duration;

use candle_core::{Device, Tensor};
use criterion::{BenchmarkId, Criterion, Throughput};
use deltafin_kernels::{Backend, Isa, KdaInput, KdaState, KdaWeights, KvCache, Matrix};
use memmap2::MmapMut;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Matmuls walk through this many bytes of weights, so that no cache holds them.
const POOL_BYTES: usize = 512 << 20;

fn values(count: usize) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(0);
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn activations(rows: usize, width: usize) -> Tensor {
    Tensor::from_vec(values(rows * width), (rows, width), &Device::Cpu).expect("a valid shape")
}

/// Huge pages, as in production, of bytes that are ordinary numbers in every encoding.
fn weight_pool() -> MmapMut {
    let mut pool = MmapMut::map_anon(POOL_BYTES).expect("memory for the weights");
    #[cfg(target_os = "linux")]
    let _ = pool.advise(memmap2::Advice::HugePage);
    SmallRng::seed_from_u64(1).fill(&mut pool[..]);
    pool.iter_mut().for_each(|byte| *byte = *byte & 0x83 | 0x38);
    pool
}

/// One row is reported in bytes of weights a second, and many in arithmetic operations a second.
fn matmuls(criterion: &mut Criterion, backends: &[(Isa, Backend)]) {
    let (pool, row_scales, group_scales) = (weight_pool(), values(12288), vec![120; 3072 * 112]);
    let shapes = [("int8", 12288, 7168, 8), ("bf16", 1024, 1024, 16), ("mxfp4", 3072, 3584, 4)];
    for (name, rows, cols, bits) in shapes {
        let bytes = rows * cols * bits / 8;
        let matrices = pool.chunks_exact(bytes).map(|bytes| match bits {
            16 => Matrix::bf16(bytes, cols),
            8 => Matrix::int8(bytes, &row_scales, cols),
            _ => Matrix::mxfp4(bytes, &group_scales, cols),
        });
        let matrices: Vec<_> = matrices.map(|matrix| matrix.expect("a valid shape")).collect();
        let mut group = criterion.benchmark_group(name);
        for count in [1, 4, 8, 32, 256] {
            group.throughput(match count {
                1 => Throughput::BytesDecimal(bytes as u64),
                _ => Throughput::Elements((2 * count * rows * cols) as u64),
            });
            let x = activations(count, cols);
            for (isa, backend) in backends {
                let mut matrices = matrices.iter().cycle();
                group.bench_function(BenchmarkId::new(isa.name(), count), |bencher| {
                    bencher.iter(|| matrices.next().map(|&matrix| backend.linear(&x, matrix)));
                });
            }
        }
    }
}

fn kda(criterion: &mut Criterion, backends: &[(Isa, Backend)]) {
    let (conv, mut group) = (values(12288 * 4), criterion.benchmark_group("kda"));
    let weights =
        KdaWeights::new([&conv; 3], values(12288), &values(96), -5.0).expect("valid shapes");
    for rows in [1, 64] {
        let wide = || activations(rows, 12288);
        let input =
            KdaInput { qkv: [wide(), wide(), wide()], decay: wide(), beta: activations(rows, 96) };
        group.throughput(Throughput::Elements(rows as u64));
        for (isa, backend) in backends {
            let mut state = KdaState::default();
            group.bench_function(BenchmarkId::new(isa.name(), rows), |bencher| {
                bencher.iter(|| backend.kda(&input, &weights, black_box(&mut state)));
            });
        }
    }
}

/// Latent attention over 4,096 positions, in arithmetic operations a second.
fn attention(criterion: &mut Criterion, backends: &[(Isa, Backend)]) {
    let (mut cache, mut group) = (KvCache::latent(512, 64), criterion.benchmark_group("attention"));
    cache
        .append(&backends[0].1, &activations(4096, 512), &activations(4096, 64))
        .expect("valid shapes");
    for rows in [1, 16] {
        let q = activations(rows, 96 * 576);
        group.throughput(Throughput::Elements((2 * rows * 96 * 4096 * (576 + 512)) as u64));
        for (isa, backend) in backends {
            group.bench_function(BenchmarkId::new(isa.name(), rows), |bencher| {
                bencher.iter(|| backend.attention(&q, &cache, 0.07));
            });
        }
    }
}

fn main() {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let backend = |isa| (isa, Backend::cpu(isa, threads).expect("threads"));
    let backends: Vec<_> = Isa::available().into_iter().skip(1).map(backend).collect();
    let mut criterion = Criterion::default()
        .sample_size(10)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(500))
        .configure_from_args();
    matmuls(&mut criterion, &backends);
    kda(&mut criterion, &backends);
    attention(&mut criterion, &backends);
    criterion.final_summary();
}
