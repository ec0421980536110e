//! K3 at its real width and depth, from seeded random weights that fit in memory.
//!
//! Layers of one kind share the files of their large matrices, though each is loaded to a place of
//! its own. All experts map onto a pool. Emulated drives hold it, and the production readers ask them
//! for it and check it piece by piece.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use deltafin_cache::{ExpertRead, ExpertSource, MatrixPlace, SourceError};
use deltafin_io::{
    AlignedBuf, Check, EmulatedDrive, Emulation, Location, ReadError, ReadPlan, Readers, Topology,
    checksum,
};
use deltafin_storage::{OpenOptions, Weights};
use deltafin_tests::full_size::{self, EXPERTS, INNER, LATENT, LAYERS, Shard, Tensor};

use crate::Random;

const PACKED: usize = INNER * LATENT / 2;
const MATRIX: usize = PACKED + PACKED / 16;
pub(crate) const EXPERT_BYTES: usize = 3 * MATRIX;
/// A megabyte each, as in a store.
const PIECES: usize = 17;
/// Larger tensors are shared between layers. Routers are not.
const LARGEST_OWN: u64 = 13 << 20;

/// Writes the spine into `dir`, which should be in memory, and opens it.
pub(crate) fn weights(dir: &Path, pool: Arc<Pool>) -> Result<Weights> {
    let layers = pool.layers;
    let mut config = full_size::config();
    let text = &mut config["text_config"];
    text["num_hidden_layers"] = layers.into();
    for list in ["kda_layers", "full_attn_layers"] {
        let numbers = text["linear_attn_config"][list].as_array_mut().into_iter();
        numbers.for_each(|numbers| numbers.retain(|n| n.as_u64() <= Some(layers as u64)));
    }
    fs::write(dir.join("config.json"), config.to_string())?;

    let (mut declared, mut aliases, mut firsts) = (Vec::new(), HashMap::new(), HashMap::new());
    let tensors =
        (1..=layers).chain([LAYERS + 1]).flat_map(|number| full_size::shard(number).tensors);
    for Tensor { name, dtype, shape, bytes, .. } in tensors.filter(|tensor| tensor.dtype != "U8") {
        let role = name.replace(|c: char| c.is_ascii_digit(), "");
        match firsts.get(&role).filter(|_| bytes > LARGEST_OWN) {
            Some(first) => drop(aliases.insert(name, String::clone(first))),
            None => {
                firsts.insert(role, name.clone());
                declared.push((name, dtype, shape));
            }
        }
    }
    let shard = Shard::new("model.safetensors".into(), declared);
    let file = shard.write(dir)?;
    const CHUNK: u64 = 16 << 20;
    let chunks = shard
        .tensors
        .iter()
        .flat_map(|tensor| (0..tensor.bytes).step_by(CHUNK as usize).map(move |at| (tensor, at)));
    in_parallel(chunks, |(tensor, at)| {
        let bytes = fill(tensor, tensor.offset + at, CHUNK.min(tensor.bytes - at) as usize);
        Ok(file.write_all_at(&bytes, tensor.offset + at)?)
    })?;
    Ok(Weights::open(dir, &OpenOptions::default())?.lend(aliases, pool))
}

/// Matrices keep the variance of their input, and norms are ones.
fn fill(tensor: &Tensor, seed: u64, len: usize) -> Vec<u8> {
    let inputs = tensor.shape[tensor.shape.len() - 1] as f32;
    let (middle, reach) = match &tensor.name {
        name if name.ends_with("norm.weight") => (1.0, 0.0),
        name if name.contains("embed_tokens") => (0.0, 3f32.sqrt()),
        name if name.contains("correction_bias") => (1e-3, 0.0),
        _ => (0.0, (3.0 / inputs).sqrt()),
    };
    let (mut random, mut bytes) = (Random(Random(seed).next()), vec![0; len]);
    let mut value = || (middle + reach * random.unit()).to_bits();
    match tensor.dtype {
        "F32" => bytes.as_chunks_mut().0.iter_mut().for_each(|to| *to = value().to_le_bytes()),
        _ => (bytes.as_chunks_mut().0.iter_mut())
            .for_each(|to| *to = ((value() >> 16) as u16).to_le_bytes()),
    }
    bytes
}

fn in_parallel<T>(
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let items = Mutex::new(items);
    let worker = || std::iter::from_fn(|| items.lock().ok()?.next()).try_for_each(&work);
    std::thread::scope(|scope| {
        let threads = std::thread::available_parallelism()?.get();
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a writer panicked"))
    })
}

/// The experts of the first `layers`.
pub(crate) struct Pool {
    readers: Readers,
    path: Arc<Path>,
    layers: usize,
    checksums: Vec<[u32; PIECES]>,
}

impl Pool {
    /// Each of the drives, whose rates are in GB/s, holds all `experts`.
    pub(crate) fn new(layers: usize, experts: usize, drives: &[f64]) -> Result<Self> {
        let (mut all, mut checksums) =
            (AlignedBuf::new(experts * EXPERT_BYTES)?, vec![[0; PIECES]; experts]);
        let each = all.chunks_mut(EXPERT_BYTES).zip(&mut checksums).enumerate();
        in_parallel(each, |(index, (bytes, sums))| {
            bytes.copy_from_slice(&Random(Random(index as u64).next()).bytes(EXPERT_BYTES));
            let scales = bytes.chunks_mut(MATRIX).flat_map(|matrix| &mut matrix[PACKED..]);
            scales.for_each(|scale| *scale = 119 + *scale % 2);
            let pieces = bytes.chunks(EXPERT_BYTES / PIECES);
            sums.iter_mut().zip(pieces).for_each(|(sum, piece)| *sum = checksum(piece));
            Ok(())
        })?;
        let (all, path) = (Arc::new(all), PathBuf::from("pool"));
        let drive = |gb_s: &f64| EmulatedDrive::new().paced(gb_s * 1e9).holding(all.clone());
        let drives = Emulation::new(drives.iter().map(drive))?;
        let readers = Readers::new(&Topology::emulate(std::slice::from_ref(&path), &drives)?);
        Ok(Self { readers, path: path.into(), layers, checksums })
    }
}

impl ExpertSource for Pool {
    fn layers(&self) -> Range<usize> {
        1..self.layers
    }

    fn experts(&self) -> usize {
        EXPERTS
    }

    fn expert_bytes(&self) -> usize {
        EXPERT_BYTES
    }

    fn slot_bytes(&self) -> usize {
        EXPERT_BYTES
    }

    fn readers(&self) -> &Readers {
        &self.readers
    }

    fn locate(&self, layer: usize, expert: usize) -> Result<Option<ExpertRead>, SourceError> {
        let (index, mut plan) =
            ((layer * EXPERTS + expert) % self.checksums.len(), ReadPlan::new());
        for (piece, &sum) in self.checksums[index].iter().enumerate() {
            let offset = ((index * PIECES + piece) * (EXPERT_BYTES / PIECES)) as u64;
            let copy = Location { volume: 0, path: self.path.clone(), offset };
            plan.push(EXPERT_BYTES / PIECES, Check::Whole(sum), vec![copy]);
        }
        let [gate, down, up] = [0, MATRIX, 2 * MATRIX].map(|at| MatrixPlace::Mxfp4 {
            packed: at..at + PACKED,
            scales: at + PACKED..at + MATRIX,
        });
        Ok(Some(ExpertRead { plan, gate, up, down }))
    }

    fn finish(
        &self,
        _: usize,
        _: usize,
        read: &ExpertRead,
        slot: &mut [u8],
    ) -> Result<(), SourceError> {
        if read.has_nan_scale(slot) { Err("the pool has a scale of 255".into()) } else { Ok(()) }
    }

    fn remedy(&self, _: &ReadError) -> String {
        "run the benchmark again".into()
    }
}
