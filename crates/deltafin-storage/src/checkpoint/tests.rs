use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use deltafin_cache::{CacheOptions, ExpertCache};
use deltafin_tests::full_size;
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use safetensors::SafeTensors;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::blob::Warned;
use crate::expert_reader::ExpertReader;
use crate::testing::{
    copy_of, fixture, open, overwrite, refused, spec_of, through_cache, truncate,
};
use crate::{Encoding, ExpertSpec, Inventory, Result, Weights};

const HEAD: &str = "language_model.lm_head.weight";
const EMBEDDING: &str = "language_model.model.embed_tokens.weight";

fn shard(dir: impl AsRef<Path>, number: usize) -> PathBuf {
    dir.as_ref().join(format!("model-{number:05}-of-000013.safetensors"))
}

/// A tensor's bytes according to the `safetensors` crate.
fn reference(path: &Path, name: &str) -> Vec<u8> {
    let file = fs::read(path).unwrap();
    SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap().data().to_vec()
}

fn widened(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair).to_f32()).collect()
}

fn expert(weights: &Weights, layer: usize, expert: usize) -> Result<Vec<u8>> {
    let source = weights.experts(&spec_of(weights))?;
    Ok(ExpertReader::new(&*source, &Warned::default())?.read(layer, expert)?.unwrap().concat())
}

#[test]
fn spine_tensors_read_as_released_in_every_form() {
    let weights = open(fixture("tiny-k3")).unwrap();
    let file = shard(fixture("tiny-k3"), 11);
    let head = reference(&file, HEAD);
    let matrix = weights.matrix(HEAD, 1024, 128, Encoding::Bf16).unwrap();
    assert!(matrix.bytes.as_ref() == head && matrix.row_scales.is_none());
    let norm = "language_model.model.norm.weight";
    assert_eq!(weights.vector(norm, &[128]).unwrap(), widened(&reference(&file, norm)));

    let table = weights.table(EMBEDDING, 1024, 128).unwrap();
    let mut row = Vec::new();
    table.read_rows(&[1023], &mut row).unwrap();
    assert_eq!(row[..], widened(&reference(&file, EMBEDDING))[1023 * 128..]);
    refused(table.read_rows(&[1024], &mut row), &["no row 1024"]);
}

#[test]
fn a_matrix_of_many_reads_is_quantised_row_by_row() {
    let (rows, cols) = (1500, 3001);
    let value = |i: usize| bf16::from_f32(((i * 7919 % 1009) as f32 - 500.0) * (i / cols) as f32);
    let bytes: Vec<u8> = (0..rows * cols).flat_map(|i| value(i).to_le_bytes()).collect();
    let dir = TempDir::new().unwrap();
    let declared = vec![("w".into(), "BF16", vec![rows, cols])];
    let file = full_size::Shard::new("model.safetensors".into(), declared);
    file.write(dir.path()).unwrap();
    overwrite(&dir.path().join(&file.name), file.tensors[0].offset, &bytes);

    let weights = open(&dir).unwrap();
    let matrix = weights.matrix("w", rows, cols, Encoding::RowInt8).unwrap();
    let scales = matrix.row_scales.unwrap();
    for (index, row) in widened(&bytes).chunks(cols).enumerate() {
        let largest = row.iter().fold(0f32, |largest, w| largest.max(w.abs()));
        let scale = if index == 0 { 1.0 } else { largest / 127.0 };
        let expected = row.iter().map(|w| (w / scale).round_ties_even() as i8 as u8);
        assert!(expected.eq(matrix.bytes.as_ref()[index * cols..][..cols].iter().copied()));
        assert_eq!(scales[index], f16::from_f32(scale).to_f32());
    }
}

#[test]
fn k3_experts_are_found_despite_their_string_order() {
    let weights = open(fixture("tiny-k3")).unwrap();
    for id in [0, 2, 10, 47] {
        let prefix = format!("language_model.model.layers.3.block_sparse_moe.experts.{id}");
        let parts = ["w1", "w2", "w3"].into_iter().flat_map(|w| {
            ["packed", "scale"].map(|part| {
                reference(&shard(fixture("tiny-k3"), 4), &format!("{prefix}.{w}.weight_{part}"))
            })
        });
        assert_eq!(expert(&weights, 3, id).unwrap(), parts.flatten().collect::<Vec<_>>());
    }
}

#[test]
fn granite_experts_are_slices_of_two_tensors_behind_symbolic_links() {
    let dir = TempDir::new().unwrap();
    for name in ["config.json", "model.safetensors"] {
        deltafin_sys::file::symlink(fixture("tiny-granite-moe").join(name), dir.path().join(name))
            .unwrap();
    }
    let slice = |which: &str| {
        let name = format!("model.layers.2.block_sparse_moe.{which}_linear.weight");
        let all = reference(&dir.path().join("model.safetensors"), &name);
        all.chunks(all.len() / 16).nth(5).unwrap().to_vec()
    };
    let found = expert(&open(&dir).unwrap(), 2, 5).unwrap();
    assert_eq!(found, [slice("input"), slice("output")].concat());
}

#[test]
fn the_index_and_the_vision_shards_are_not_needed() {
    let dir = copy_of("tiny-k3");
    fs::remove_file(dir.path().join("model.safetensors.index.json")).unwrap();
    fs::remove_file(shard(&dir, 12)).unwrap();
    fs::write(shard(&dir, 13), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert!(expert(&open(&dir).unwrap(), 9, 47).is_ok());
}

#[test]
fn a_bad_shard_is_named_with_cause_and_remedy() {
    type Damage = fn(&Path);
    let cases: [(&str, Damage); 8] = [
        ("is missing", |path| fs::remove_file(path).unwrap()),
        ("is cut", |path| truncate(path, path.metadata().unwrap().len() - 1)),
        ("is cut", |path| truncate(path, 100)),
        ("is cut", |path| truncate(path, 0)),
        ("is too long", |path| truncate(path, 1 << 30)),
        ("Git LFS", |path| fs::write(path, "version https://git-lfs.github.com/spec/v1").unwrap()),
        ("not a safetensors file", |path| fs::write(path, "<!DOCTYPE html><html>").unwrap()),
        ("wrong file", |path| _ = fs::copy(shard(path.parent().unwrap(), 2), path).unwrap()),
    ];
    for (cause, damage) in cases {
        let dir = copy_of("tiny-k3");
        damage(&shard(&dir, 5));
        refused(open(&dir), &["model-00005-of-000013.safetensors", cause, "download this file"]);
    }
}

#[test]
fn what_is_not_a_model_is_refused() {
    let dir = TempDir::new().unwrap();
    refused(open(&dir), &["no model.safetensors", "deltafin setup"]);
    refused(open(dir.path().join("absent")), &["no such folder"]);
    refused(open(fixture("tiny-k3/config.json")), &["is a file"]);
    fs::write(dir.path().join("model-1-of-99999999999.safetensors"), "").unwrap();
    refused(open(&dir), &["claims 99999999999 shards"]);
    fs::write(dir.path().join("model-1-of-2.safetensors"), "").unwrap();
    refused(open(&dir), &["two checkpoints"]);
}

#[test]
fn weights_that_differ_from_the_config_are_refused() {
    let weights = open(fixture("tiny-k3")).unwrap();
    refused(weights.vector(HEAD, &[128]), &["model-00011", "BF16 [1024, 128] instead of"]);
    refused(weights.shape("absent"), &["no tensor absent"]);
    let experts = |layers, count, inner| weights.experts(&ExpertSpec::k3(layers, count, 96, inner));
    refused(experts(1..10, 49, 32), &["model-00002", "experts.48.w1.weight_packed"]);
    refused(experts(1..11, 48, 32), &["layers.10."]);
    refused(experts(1..10, 48, 64), &["model-00002", "U8 [32, 48] instead of U8 [64, 48]"]);
    refused(experts(1..10, usize::MAX, 32), &["not supported"]);
}

#[test]
fn invalid_values_are_refused_when_they_are_read() {
    let dir = copy_of("tiny-k3");
    let weights = open(&dir).unwrap();
    let contents = weights.layout.contents(&spec_of(&weights)).unwrap();
    let range = contents.expert_ranges(4, 17).unwrap()[0];
    overwrite(&shard(&dir, 5), range.offset + range.len - 1, &[255]);
    let cache = ExpertCache::new(weights.experts(&contents.spec).unwrap(), CacheOptions::new(0, 1));
    refused(through_cache(&cache.unwrap(), 4, 17), &["model-00005", "expert 17 of layer 4", "255"]);

    overwrite(&shard(&dir, 11), contents.spine[HEAD].range.offset, &bf16::NAN.to_le_bytes());
    refused(weights.matrix(HEAD, 1024, 128, Encoding::RowInt8), &[HEAD]);
    refused(weights.vector(HEAD, &[1024, 128]), &[HEAD, "model-00011"]);
    refused(weights.table(HEAD, 1024, 128).unwrap().read_rows(&[0], &mut Vec::new()), &[HEAD]);
}

fn header(tensors: &[(&str, &str, &str)], data: u64) -> Result<()> {
    let entry = |(name, shape, offsets): &(&str, &str, &str)| {
        format!(r#""{name}":{{"dtype":"F32","shape":[{shape}],"data_offsets":[{offsets}]}}"#)
    };
    let entries: Vec<_> = tensors.iter().map(entry).collect();
    let json = format!(r#"{{"__metadata__":{{"format":"pt"}},{}}}"#, entries.join(","));
    Inventory::new("").add_header("file", 8 + json.len() as u64 + data, json.as_bytes())
}

#[test]
fn a_header_must_describe_its_data_exactly() {
    header(&[("b", "1", "4,8"), (r"\u0061", "", "0,4"), ("empty", "0", "4,4")], 8).unwrap();
    refused(header(&[("a", "2", "0,8"), ("b", "1", "4,8")], 8), &["overlaps"]);
    refused(header(&[("a", "1", "4,8")], 8), &["gap"]);
    refused(header(&[("a", "1", "0,4"), ("a", "1", "4,8")], 8), &["twice"]);
    refused(header(&[("a", "1", "4,0")], 4), &["size of its shape"]);
    refused(header(&[("a", "4611686018427387904", "0,0")], 0), &["size of its shape"]);
    refused(header(&[("a", "4611686018427387903", "0,18446744073709551612")], 0), &["size"]);
    refused(header(&[("a", "-1", "0,4")], 4), &["malformed"]);
    refused(header(&[("a", "1,1,1,1,1,1,1,1,1", "0,4")], 4), &["dimensions"]);
}

#[test]
fn a_header_with_changed_digits_is_refused_or_stays_within_its_file() {
    let file = fs::read(fixture("tiny-granite-moe/model.safetensors")).unwrap();
    let json = &file[8..][..u64::from_le_bytes(file[..8].try_into().unwrap()) as usize];
    let config = Config { rng_seed: RngSeed::Fixed(1), ..Config::default() };
    proptest!(config, |(edits in prop::collection::vec((0..json.len(), b'0'..=b'9'), 1..3))| {
        let mut json = json.to_vec();
        edits.into_iter().for_each(|(at, digit)| json[at] = digit);
        let mut inventory = Inventory::new("");
        if inventory.add_header("file", file.len() as u64, &json).is_ok() {
            for info in inventory.tensors().values() {
                prop_assert!(info.range.offset + info.range.len <= file.len() as u64);
            }
        }
    });
}

#[test]
fn the_full_size_checkpoint_reads_at_offsets_past_four_gigabytes() {
    let dir = TempDir::new().unwrap();
    full_size::write(dir.path()).unwrap();
    let mark = |shard: &full_size::Shard, name: &str, value: u8| {
        let tensor = shard.tensors.iter().find(|tensor| tensor.name.ends_with(name)).unwrap();
        let end = tensor.offset + tensor.bytes;
        assert!(end > 1 << 32);
        overwrite(&dir.path().join(&shard.name), end - 1, &[value]);
    };
    // Expert 99 is the last in its file, so a read of whole blocks passes the file's end.
    let marked = [(1, 500), (92, 99), (92, 895)];
    for (layer, id) in marked {
        let shard = full_size::shard(layer + 1);
        for (value, w) in [(10, "w1"), (20, "w2"), (30, "w3")] {
            mark(&shard, &format!(".{id}.{w}.weight_packed"), value);
            mark(&shard, &format!(".{id}.{w}.weight_scale"), value + 1);
        }
    }
    mark(&full_size::shard(94), EMBEDDING, 0x40);

    refused(open(&dir), &["model-00001-of-000096.safetensors has a hole"]);
    let weights = crate::Weights::open(&dir, &crate::OpenOptions::default().allow_zeros()).unwrap();
    let mut row = Vec::new();
    let table = weights.table(EMBEDDING, full_size::VOCAB, full_size::HIDDEN).unwrap();
    table.read_rows(&[full_size::VOCAB as u32 - 1], &mut row).unwrap();
    assert_eq!(row[row.len() - 2..], [0.0, 2.0]);

    let source = weights.experts(&spec_of(&weights)).unwrap();
    assert_eq!(source.expert_bytes(), 17_547_264);
    let cache = ExpertCache::new(source, CacheOptions::new(0, 1)).unwrap();
    for (layer, id) in marked {
        let parts = through_cache(&cache, layer, id).unwrap();
        let ends: Vec<_> = parts.iter().map(|part| part[part.len() - 1]).collect();
        assert_eq!(ends, [10, 11, 20, 21, 30, 31]);
    }
}

#[test]
#[ignore = "needs the real checkpoint's tables under $DELTAFIN_TEST_DATA"]
fn reference_the_generated_headers_are_the_real_ones() {
    use full_size::Shape;

    let data = PathBuf::from(std::env::var("DELTAFIN_TEST_DATA").unwrap()).join("k3-real");
    let real = assert_real_headers(&Shape::K3, &data);
    assert_eq!(full_size::config()["text_config"], real["text_config"]);
    let real = assert_real_headers(&Shape::K31, &data.join("k3.1"));
    assert_eq!(Shape::K31.config()["text_config"]["dsa_config"], real["text_config"]["dsa_config"]);
}

/// Returns the real `config.json`.
fn assert_real_headers(model: &full_size::Shape, data: &Path) -> serde_json::Value {
    let mut inventory = Inventory::new("");
    let shards = fs::read_to_string(data.join("shards.tsv")).unwrap();
    let mut first_experts = Vec::new();
    assert_eq!(shards.lines().count(), 1 + full_size::SHARDS);
    for (line, number) in shards.lines().skip(1).zip(1..) {
        let full_size::Shard { name, header, tensors, bytes } = full_size::shard_of(model, number);
        let hash: String = Sha256::digest(&header).iter().map(|b| format!("{b:02x}")).collect();
        let first = line.split('\t').nth(4).unwrap();
        let (len, count) = (header.len(), tensors.len());
        assert_eq!(line, format!("{name}\t{bytes}\t{len}\t{count}\t{first}\t{hash}"));
        first_experts.extend(first.parse::<u64>());
        inventory.add_header(&name, bytes, header.as_bytes()).unwrap();
    }

    let config = fs::read(data.join("config.json")).unwrap();
    let spec = ExpertSpec::from_config(Path::new("config.json"), &config).unwrap();
    let contents = inventory.contents(&spec).unwrap();
    let found = spec.layers().map(|layer| contents.expert_ranges(layer, 0).unwrap()[0].offset);
    assert_eq!(found.collect::<Vec<_>>(), first_experts);

    let mut table = String::new();
    let file = fs::File::open(data.join("non-expert-tensors.tsv.gz")).unwrap();
    flate2::read::GzDecoder::new(file).read_to_string(&mut table).unwrap();
    assert_eq!(contents.spine.len(), table.lines().count() - 1);
    for line in table.lines().skip(1) {
        let name = line.split('\t').next().unwrap();
        let crate::TensorInfo { dtype, shape, range } = &contents.spine[name];
        let shape = shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let (shard, offset, len) = (range.shard + 1, range.offset, range.len);
        assert_eq!(line, format!("{name}\t{dtype}\t{shape}\t{shard}\t{offset}\t{len}"));
    }
    serde_json::from_slice(&config).unwrap()
}

#[test]
fn a_config_may_start_with_a_byte_order_mark_and_then_be_utf_16() {
    let path = fixture("tiny-k3").join("config.json");
    let text = fs::read_to_string(&path).unwrap();
    let (marked, read) = (format!("\u{feff}{text}"), |bytes| ExpertSpec::from_config(&path, bytes));
    let wide: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(marked.as_bytes()).unwrap(), read(text.as_bytes()).unwrap());
    assert_eq!(read(&wide).unwrap(), read(text.as_bytes()).unwrap());
    refused(read(&wide[2..]), &["UTF-16"]);
}
