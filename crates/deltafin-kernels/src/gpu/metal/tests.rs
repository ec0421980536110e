//! The host code on the simulated Metal, and that the simulation shows its mistakes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{Result, Tensor};
use memmap2::MmapMut;

use super::Metal;
use super::api::{MOST_SETS, PAGE};
use super::queue::MOST_WORK;
use super::simulator::{Fault, Simulator};
use crate::gpu::catalog::{
    BF16, INT8, JOIN, MIX_NORM, SCALE, SOFTMAX, STRIP_MXFP4, Scale, TILE_INT8, kernels,
    tuned_kernels,
};
use crate::gpu::check::{self, Check};
use crate::gpu::driver::{Arg, Grid};
use crate::gpu::{Arithmetic, Contents, Gpu, MetalCounts};
use crate::{Backend, Matrix};

/// Without a start-up check, and with the plain kernels.
fn unchecked(simulator: Simulator) -> Gpu {
    Gpu::new(Arc::new(Metal::open(simulator).unwrap()))
}

fn opened(fault: Fault) -> Result<Gpu> {
    check::start_up(unchecked(Simulator::with(fault)), check::small_shapes)
}

fn fresh() -> (Gpu, Backend) {
    let gpu = unchecked(Simulator::default());
    (gpu.clone(), Backend::on(gpu).unwrap())
}

fn counts(gpu: &Gpu) -> MetalCounts {
    gpu.simulator().unwrap().take_counts()
}

fn ones(ops: &Backend, rows: usize, width: usize) -> Tensor {
    ops.upload(vec![1.0; rows * width], width).unwrap()
}

#[test]
fn both_libraries_pass_the_start_up_check_at_k3s_shapes() {
    let gpu = check::start_up(unchecked(Simulator::default()), check::k3s_shapes).unwrap();
    assert!(check::further(gpu, check::k31s_indexer).unwrap().is_tuned);
}

#[test]
fn a_slot_that_is_refilled_too_early_gives_a_wrong_result() {
    let (gpu, ops) = fresh();
    let mut slot = MmapMut::map_anon(PAGE).unwrap();
    // SAFETY: the mapping is dropped last.
    let registered = unsafe { gpu.register(&slot[..], Contents::Experts) }.unwrap();
    let mut sum_of_ones = |waits: bool| {
        slot[..64].copy_from_slice(&[0x80, 0x3f].repeat(32));
        // SAFETY: the simulated GPU reads the bytes on this thread, so to change them early is no race.
        let placed = unsafe { gpu.place(&[Matrix::bf16(&slot[..64], 32)?], Some(&registered)) }?;
        let sum = ops.linear(&ones(&ops, 1, 32), placed.matrix(0))?;
        // Being committed is not enough.
        let fence = gpu.fence()?;
        if waits {
            fence.wait()?;
        }
        slot.fill(0);
        ops.download(&sum)
    };
    assert_eq!([true, false].map(|waits| sum_of_ones(waits).unwrap()), [[32.0], [0.0]]);
}

#[test]
fn a_missing_barrier_fails_the_start_up_check() {
    for kernel in [JOIN, SOFTMAX, MIX_NORM] {
        let error = opened(Fault::NoBarrier(kernel.index)).err().expect(kernel.name).to_string();
        assert!(error.contains("do not give the CPU's results"), "{error}");
    }
}

#[test]
fn a_temporary_is_overwritten_only_after_the_launch_that_reads_it() {
    let (_, ops) = fresh();
    let x = ones(&ops, 1, 64);
    let twos = ops.scale(&x, 2.0).unwrap();
    let (address, sixes) = (twos.layout().start_offset(), ops.scale(&twos, 3.0).unwrap());
    drop(twos);
    let fives = ops.scale(&x, 5.0).unwrap();
    assert_eq!(fives.layout().start_offset(), address);
    assert_eq!([sixes, fives].map(|it| ops.download(&it).unwrap()), [[6.0; 64], [5.0; 64]]);
}

#[test]
fn the_host_writes_only_where_no_queued_launch_reads() {
    let (_, ops) = fresh();
    let twos = ops.scale(&ones(&ops, 1, 64), 2.0).unwrap();
    let _sevens = ops.upload(vec![7.0; 64], 64).unwrap();
    assert_eq!(ops.download(&twos).unwrap(), [2.0; 64]);
}

#[test]
fn the_start_up_check_refuses_a_plain_kernel_that_does_nothing() {
    // The simulated card tries those that it has too.
    for kernel in kernels(Arithmetic::Floats).filter(|kernel| kernel.arithmetics.len() == 1) {
        assert!(opened(Fault::Skipped(kernel.index)).is_err(), "{}", kernel.name);
    }
}

#[test]
fn tuned_kernels_that_fail_leave_the_plain_ones_on_the_gpu() {
    let skipped = tuned_kernels().map(|kernel| Fault::Skipped(kernel.index));
    let inexact = [TILE_INT8, STRIP_MXFP4].map(|kernel| Fault::OneBit(kernel.index));
    for (number, fault) in skipped.chain(inexact).chain([Fault::RefusesTunedLibrary]).enumerate() {
        let gpu = opened(fault).unwrap();
        assert!(!gpu.is_tuned, "fault {number}");
        Check::new(&gpu, 2).unwrap().linear(INT8, 70, 64, 20).unwrap();
    }
}

#[test]
fn it_works_where_there_are_no_residency_sets() {
    assert!(opened(Fault::NoResidencySets).unwrap().is_tuned);
}

#[test]
fn a_fence_does_not_wait_for_later_work_but_has_it_start() {
    let (gpu, ops) = fresh();
    let twos = ops.scale(&ones(&ops, 1, 64), 2.0).unwrap();
    let fence = gpu.fence().unwrap();
    let _later = ops.scale(&twos, 3.0).unwrap();
    assert!(!fence.has_passed());
    assert_eq!(gpu.fetch(&twos, &fence).unwrap(), [2.0; 64]);
    let MetalCounts { command_buffers, waits, .. } = counts(&gpu);
    assert_eq!((command_buffers, waits), (2, 1));
    assert!(fence.has_passed() && !gpu.fence().unwrap().has_passed());
}

#[test]
fn a_long_launch_is_cut_into_command_buffers_of_bounded_work() {
    let (gpu, ops) = fresh();
    gpu.simulator().unwrap().run_dry();
    let (side, weights) = (8192, vec![0; 2 << 26]);
    let x = gpu.tensor(side, side).unwrap();
    ops.linear(&x, Matrix::bf16(&weights, side).unwrap()).unwrap();
    gpu.fence().unwrap();
    assert_eq!(counts(&gpu).command_buffers, (side as u64).pow(3) / MOST_WORK);
}

#[test]
fn the_pieces_of_a_launch_give_the_result_of_the_whole() {
    let (gpu, ops) = fresh();
    let values: Vec<_> = (0..2000).map(|value| value as f32).collect();
    let (x, out) = (ops.upload(values.clone(), 2000).unwrap(), gpu.tensor(1, 2000).unwrap());
    let (params, grid) =
        (Scale { len: 2000, factor: 1.0 }, Grid { groups: 8, work: 3 * MOST_WORK });
    let args = [&x, &out].map(Arg::Tensor);
    // SAFETY: both tensors are that long.
    unsafe { gpu.driver.launch(SCALE, &args, bytemuck::bytes_of(&params), grid) }.unwrap();
    assert_eq!(ops.download(&out).unwrap(), values);
    assert_eq!(counts(&gpu).launches, 4);
}

#[test]
fn a_loss_fails_what_was_under_way_and_nothing_after_it() {
    let (gpu, ops) = fresh();
    let (x, before) = (ones(&ops, 1, 64), gpu.losses());
    gpu.simulator().unwrap().lose_after(0);
    let error = ops.download(&ops.scale(&x, 2.0).unwrap()).unwrap_err();
    assert_eq!(Gpu::reason_for_loss(&error).unwrap(), "Impacting Interactivity");
    assert!(gpu.check(before).is_err());

    let after = gpu.losses();
    Check::new(&gpu, 1).unwrap().linear(BF16, 9, 64, 2).unwrap();
    gpu.confirm(after).unwrap();
}

#[test]
fn weights_are_wired_in_small_sets_with_the_spine_apart_and_stay_so_while_idle() {
    let (gpu, _) = fresh();
    let (limit, unit) = (gpu.free_memory().unwrap() as usize, 16 << 20);
    // Never touched, so it takes no memory.
    let memory = memmap2::MmapOptions::new().len(2 * limit).no_reserve_swap().map_anon().unwrap();
    let memory = &memory[memory.as_ptr().align_offset(PAGE)..];
    let register = |count: usize| -> Vec<_> {
        let kinds = [(unit, Contents::Spine), (2 * unit, Contents::Experts)].into_iter().cycle();
        let each = |((len, contents), place): ((usize, _), usize)| {
            // SAFETY: the mapping is dropped last.
            unsafe { gpu.register(&memory[place * unit..][..len], contents) }.unwrap()
        };
        kinds.zip(0..count).map(each).collect()
    };

    let registered = register(limit / unit * 2 / 3);
    gpu.wire();
    let MetalCounts { sets, residency_commits, .. } = counts(&gpu);
    assert_eq!(sets.concat().len(), registered.len());
    assert_eq!(residency_commits, sets.len() as u64);
    for set in &sets {
        assert!(set.iter().sum::<usize>() <= limit / 20 && set.iter().all(|&len| len == set[0]));
    }
    let (began, mut requests) = (Instant::now(), 0);
    while requests < sets.len() as u64 {
        assert!(began.elapsed() < Duration::from_secs(60), "residency is never renewed");
        std::thread::sleep(Duration::from_millis(50));
        requests += counts(&gpu).residency_requests;
    }

    let more = register(limit / unit);
    gpu.wire();
    let sets = counts(&gpu).sets;
    assert_eq!((sets.len(), sets.concat().len()), (MOST_SETS, registered.len() + more.len()));
    drop((registered, more));
    assert!(counts(&gpu).sets.concat().is_empty());
    assert_eq!(gpu.free_memory().unwrap(), limit as u64);
}
