//! Lays a K3 checkpoint out as gavamedia/deltafin installs it, without any of our own code.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use serde_json::{Map, Value, json};

use crate::hub::sha256;

/// Writes an install of `checkpoint` into `root`: `k3-meta`, `k3-resident` and `k3-experts`.
pub fn install(checkpoint: &Path, root: &Path) {
    let [meta, resident, experts] = ["k3-meta", "k3-resident/tensors", "k3-experts"].map(|dir| {
        fs::create_dir_all(root.join(dir)).unwrap();
        root.join(dir)
    });
    for name in ["config.json", "generation_config.json", "tokenizer_config.json", "tiktoken.model"]
    {
        fs::write(meta.join(name), fs::read(checkpoint.join(name)).unwrap()).unwrap();
    }
    fs::write(experts.join(".metadata_never_index"), "").unwrap();
    fs::write(experts.join(".L1-E0.bin.part"), "unfinished").unwrap();

    let mut inventory = Map::new();
    // An expert's parts are in the order of their names.
    let mut parts = BTreeMap::<String, BTreeMap<String, Vec<u8>>>::new();
    for path in files(checkpoint) {
        let shard = path.file_name().unwrap().to_str().unwrap();
        if !(shard.starts_with("model-") && shard.ends_with(".safetensors")) {
            continue;
        }
        let bytes = fs::read(&path).unwrap();
        let hlen = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let header: Map<String, Value> = serde_json::from_slice(&bytes[8..8 + hlen]).unwrap();
        for (name, entry) in header.into_iter().filter(|(name, _)| name != "__metadata__") {
            let (dtype, shape, offsets) =
                (&entry["dtype"], &entry["shape"], &entry["data_offsets"]);
            let [begin, end] = [0, 1].map(|i| 8 + hlen + offsets[i].as_u64().unwrap() as usize);
            match name.split_once(".block_sparse_moe.experts.") {
                None => fs::write(resident.join(&name), &bytes[begin..end]).unwrap(),
                Some((before, after)) => {
                    let layer = before.rsplit('.').next().unwrap();
                    let (expert, part) = after.split_once('.').unwrap();
                    let file = parts.entry(format!("L{layer}-E{expert}.bin")).or_default();
                    file.insert(part.into(), bytes[begin..end].to_vec());
                }
            }
            let entry = json!({
                "dtype": dtype, "shape": shape, "offsets": offsets, "shard": shard, "hlen": hlen
            });
            inventory.insert(name, entry);
        }
    }
    for (name, parts) in parts {
        fs::write(experts.join(name), parts.into_values().flatten().collect::<Vec<_>>()).unwrap();
    }
    fs::write(meta.join(INVENTORY), Value::from(inventory).to_string()).unwrap();
}

const INVENTORY: &str = "tensor_inventory_offsets.json";

/// Adds `k3-resident-int8` to the install in `root`, with receipts.
pub fn add_int8(root: &Path) {
    let out = root.join("k3-resident-int8/tensors");
    fs::create_dir_all(&out).unwrap();
    let inventory = fs::read(root.join("k3-meta").join(INVENTORY)).unwrap();
    for (name, entry) in serde_json::from_slice::<Map<String, Value>>(&inventory).unwrap() {
        let skipped = ["conv1d", "norm", "res_proj", ".experts.", "vision", "mm_projector"];
        let [_, cols] = &entry["shape"].as_array().unwrap()[..] else { continue };
        if entry["dtype"] != "BF16" || skipped.iter().any(|word| name.contains(word)) {
            continue;
        }
        let bytes = fs::read(root.join("k3-resident/tensors").join(&name)).unwrap();
        let weights: Vec<_> =
            bytes.as_chunks().0.iter().map(|&w| bf16::from_le_bytes(w).to_f32()).collect();
        let (mut values, mut scales) = (Vec::new(), Vec::new());
        for row in weights.chunks(cols.as_u64().unwrap() as usize) {
            let largest = row.iter().fold(0f32, |largest, w| largest.max(w.abs()));
            let scale = if largest == 0.0 { 1.0 } else { largest / 127.0 };
            values.extend(row.iter().map(|w| (w / scale).round_ties_even() as i8 as u8));
            scales.extend(f16::from_f32(scale).to_le_bytes());
        }
        let receipt = json!({
            "schema": "deltafin-spine-row-i8-f16-v1",
            "quantized_sha256": sha256(&values),
            "scales_sha256": sha256(&scales),
        });
        fs::write(out.join(format!("{name}.i8")), values).unwrap();
        fs::write(out.join(format!("{name}.sc")), scales).unwrap();
        fs::write(out.join(format!("{name}.row-i8.json")), receipt.to_string()).unwrap();
    }
}

/// Every file under `dir`, sorted.
pub fn files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut all: Vec<_> =
        paths.flat_map(|p| if p.is_dir() { files(&p) } else { vec![p] }).collect();
    all.sort();
    all
}

/// The inode and change time of every file under `dir`, which any write, link or `chmod` alters.
pub fn fingerprint(dir: &Path) -> BTreeMap<PathBuf, (u64, i64, i64)> {
    let identity = |meta: fs::Metadata| (meta.ino(), meta.ctime(), meta.ctime_nsec());
    files(dir).into_iter().map(|path| (path.clone(), identity(path.metadata().unwrap()))).collect()
}
