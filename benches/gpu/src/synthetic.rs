//! K3 at its real width and depth, from seeded random weights that fit in memory.
//!
//! Layers of one kind share the files of their large matrices, though each is loaded to a place of
//! its own. All experts map onto a pool. Emulated drives hold it, and the production readers ask them
//! for it and check it piece by piece.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use deltafin_cache::ExpertSource;
use deltafin_io::{AlignedBuf, EmulatedDrive, Emulation, Location, Readers, Topology};
use deltafin_storage::synthetic::{Pool, Shape, Spread};
use deltafin_storage::{OpenOptions, Weights};
use deltafin_tests::full_size::{self, Shard, Tensor};

/// Larger tensors are shared between layers. Routers are not.
const LARGEST_OWN: u64 = 13 << 20;

/// Writes the spine into `dir`, which should be in memory, and opens it.
pub(crate) fn weights(dir: &Path, pool: Arc<Pool>) -> Result<Weights> {
    let layers = pool.layers().end;
    let mut config = full_size::config();
    let text = &mut config["text_config"];
    text["num_hidden_layers"] = layers.into();
    for list in ["kda_layers", "full_attn_layers"] {
        let numbers = text["linear_attn_config"][list].as_array_mut().into_iter();
        numbers.for_each(|numbers| numbers.retain(|n| n.as_u64() <= Some(layers as u64)));
    }
    fs::write(dir.join("config.json"), config.to_string())?;

    let (mut declared, mut aliases, mut firsts) = (Vec::new(), HashMap::new(), HashMap::new());
    let tensors = (1..=layers)
        .chain([Shape::K3.layers + 1])
        .flat_map(|number| full_size::shard(number).tensors);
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
    write(&Shard::new("model.safetensors".into(), declared), dir)?;
    Ok(Weights::open(dir, &OpenOptions::default())?.lend(aliases, pool))
}

/// Writes `shard` into `dir`, with random values.
pub(crate) fn write(shard: &Shard, dir: &Path) -> Result<()> {
    let file = shard.write(dir)?;
    const CHUNK: u64 = 16 << 20;
    let chunks = shard
        .tensors
        .iter()
        .flat_map(|tensor| (0..tensor.bytes).step_by(CHUNK as usize).map(move |at| (tensor, at)));
    in_parallel(chunks, |(tensor, at)| {
        let mut bytes = vec![0; CHUNK.min(tensor.bytes - at) as usize];
        Spread::of(&tensor.name, tensor.dtype, &tensor.shape).fill(tensor.offset + at, &mut bytes);
        Ok(file.write_all_at(&bytes, tensor.offset + at)?)
    })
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

/// The experts of the first `layers`, mapped onto so many `experts`. Each of the drives, whose rates are
/// in GB/s, holds them all.
pub(crate) fn pool(layers: usize, experts: usize, drives: &[f64]) -> Result<Pool> {
    let mut shape = Shape::K3;
    shape.layers = layers;
    let (spec, path) = (shape.expert_spec(), PathBuf::from("pool"));
    let (mut all, mut members) =
        (AlignedBuf::new(experts * spec.expert_bytes())?, vec![Vec::new(); experts]);
    let each = all.chunks_mut(spec.expert_bytes()).zip(&mut members).enumerate();
    in_parallel(each, |(index, (bytes, pieces))| {
        let offsets = (index * spec.expert_bytes()..).step_by(Pool::piece_bytes(&spec));
        let place =
            |offset| Location { volume: 0, path: path.as_path().into(), offset: offset as u64 };
        pieces.extend(offsets.map(place).zip(Pool::fill(&spec, index, bytes)));
        Ok(())
    })?;
    let all = Arc::new(all);
    let drive = |gb_s: &f64| EmulatedDrive::new().paced(gb_s * 1e9).holding(all.clone());
    let drives = Emulation::new(drives.iter().map(drive))?;
    Ok(Pool::new(spec, Readers::new(&Topology::emulate(&[path], &drives)?), members))
}
