//! The checkpoints of Kimi K3 and K3.1 at their real size, as sparse files.
//!
//! The 96 headers follow from the model's dimensions and the order in which safetensors lays out
//! tensors. The data are holes, so 1.56 TB take 76 MB of disk and every weight reads as zero.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

pub use deltafin_storage::synthetic::{Declared, Shape};
use serde_json::{Value, json};

/// Files in the checkpoint. The last two hold the vision tower.
pub const SHARDS: usize = 96;
/// Layers; all but the first have routed experts.
const LAYERS: usize = Shape::K3.layers;
/// Width of the residual stream.
pub const HIDDEN: usize = Shape::K3.hidden;
/// Token ids.
pub const VOCAB: usize = Shape::K3.vocab;

/// One tensor of a shard.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its full name.
    pub name: String,
    /// `F32`, `BF16` or `U8`.
    pub dtype: &'static str,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its offset from the start of the file.
    pub offset: u64,
    /// Its size.
    pub bytes: u64,
}

/// One safetensors file.
#[derive(Clone, Debug)]
pub struct Shard {
    /// The file's name.
    pub name: String,
    /// The padded JSON header, without the length that precedes it.
    pub header: String,
    /// The tensors in file order.
    pub tensors: Vec<Tensor>,
    /// The file's size.
    pub bytes: u64,
}

impl Shard {
    /// Lays out `tensors` as safetensors does: wider types first, then by name.
    pub fn new(name: String, mut tensors: Vec<Declared>) -> Self {
        let width = |dtype| match dtype {
            "F32" => 4,
            "BF16" => 2,
            _ => 1,
        };
        tensors.sort_by(|a, b| width(b.1).cmp(&width(a.1)).then_with(|| a.0.cmp(&b.0)));
        let mut header = String::from("{");
        let mut end = 0u64;
        let mut placed = Vec::new();
        for (name, dtype, shape) in tensors {
            let offset = end;
            end += width(dtype) * shape.iter().product::<usize>() as u64;
            let dims = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
            let comma = if placed.is_empty() { "" } else { "," };
            write!(header, r#"{comma}"{name}":{{"dtype":"{dtype}","shape":[{dims}],"#).unwrap();
            write!(header, r#""data_offsets":[{offset},{end}]}}"#).unwrap();
            placed.push(Tensor { name, dtype, shape, offset, bytes: end - offset });
        }
        header.push('}');
        header.push_str(&" ".repeat(header.len().next_multiple_of(8) - header.len()));
        let data = 8 + header.len() as u64;
        placed.iter_mut().for_each(|tensor| tensor.offset += data);
        Self { name, header, tensors: placed, bytes: data + end }
    }

    /// Writes the header into `dir`, followed by a hole, and returns the file.
    pub fn write(&self, dir: &Path) -> io::Result<File> {
        let mut file = File::create(dir.join(&self.name))?;
        file.write_all(&(self.header.len() as u64).to_le_bytes())?;
        file.write_all(self.header.as_bytes())?;
        file.set_len(self.bytes)?;
        Ok(file)
    }
}

/// Writes `config.json` and all shards into `dir`.
pub fn write(dir: &Path) -> io::Result<()> {
    write_as(&Shape::K3, dir)
}

/// The same for [`Shape::K3`] or [`Shape::K31`].
pub fn write_as(model: &Shape, dir: &Path) -> io::Result<()> {
    fs::write(dir.join("config.json"), config_of(model).to_string())?;
    (1..=SHARDS).try_for_each(|number| shard_of(model, number).write(dir).map(drop))
}

/// Shard `number`, counting from 1. Layer `l` is in shard `l + 1`.
pub fn shard(number: usize) -> Shard {
    shard_of(&Shape::K3, number)
}

/// The same for either model.
pub fn shard_of(model: &Shape, number: usize) -> Shard {
    let tensors = match number {
        1..=LAYERS => layer(model, number - 1),
        94 => Shape::K3.head(),
        95 => projector(),
        96 => vision_tower(),
        _ => panic!("there is no shard {number}"),
    };
    Shard::new(format!("model-{number:05}-of-{SHARDS:06}.safetensors"), tensors)
}

/// The six tensors of each of a layer's `experts`, named relative to the layer.
pub fn experts(experts: usize, latent: usize, inner: usize) -> Vec<Declared> {
    let mut tensors = Vec::new();
    for expert in 0..experts {
        for (w, rows, cols) in [(1, inner, latent), (2, latent, inner), (3, inner, latent)] {
            for (part, per_byte) in [("packed", 2), ("scale", 32)] {
                let name = format!("block_sparse_moe.experts.{expert}.w{w}.weight_{part}");
                tensors.push((name, "U8", vec![rows, cols / per_byte]));
            }
        }
    }
    tensors
}

fn layer(model: &Shape, layer: usize) -> Vec<Declared> {
    let mut tensors = model.layer(layer);
    if layer > 0 {
        for (name, dtype, shape) in experts(Shape::K3.experts, Shape::K3.latent, Shape::K3.inner) {
            tensors.push((format!("language_model.model.layers.{layer}.{name}"), dtype, shape));
        }
    }
    tensors
}

fn projector() -> Vec<Declared> {
    Shape::weights(
        "mm_projector.",
        &[("post_norm", &[HIDDEN]), ("proj.0", &[4096, 4096]), ("proj.2", &[HIDDEN, 4096])],
    )
}

fn vision_tower() -> Vec<Declared> {
    let mut tensors = Shape::weights(
        "vision_tower.",
        &[
            ("encoder.final_layernorm", &[1024]),
            ("patch_embed.pos_emb", &[64, 64, 1024]),
            ("patch_embed.proj", &[1024, 3, 14, 14]),
        ],
    );
    for block in 0..27 {
        tensors.extend(Shape::weights(
            &format!("vision_tower.encoder.blocks.{block}."),
            &[
                ("mlp.fc0", &[4096, 1024]),
                ("mlp.fc1", &[1024, 4096]),
                ("norm0", &[1024]),
                ("norm1", &[1024]),
                ("wo", &[1024, 1536]),
                ("wqkv", &[4608, 1024]),
            ],
        ));
    }
    tensors
}

/// The tiny fixture's `config.json` with the real model's dimensions and token ids.
pub fn config() -> Value {
    config_of(&Shape::K3)
}

fn config_of(model: &Shape) -> Value {
    let mut config: Value =
        serde_json::from_str(include_str!("../fixtures/tiny-k3/config.json")).unwrap();
    overlay(&mut config, model.config());
    let tower = json!({
        "vt_hidden_size": 1024, "mm_hidden_size": 1024, "vt_num_hidden_layers": 27,
        "vt_num_attention_heads": 12, "qkv_hidden_size": 1536, "vt_intermediate_size": 4096,
        "init_pos_emb_height": 64, "init_pos_emb_width": 64, "text_hidden_size": HIDDEN,
    });
    overlay(&mut config["vision_config"], tower);
    for (key, id) in [("bos", 163_584), ("eos", 163_586), ("pad", 163_839)] {
        config["text_config"][format!("{key}_token_id")] = json!(id);
        config[format!("{key}_token_id")] = json!(id);
    }
    config
}

fn overlay(base: &mut Value, changes: Value) {
    match changes {
        Value::Object(changes) => {
            changes.into_iter().for_each(|(key, value)| overlay(&mut base[key], value));
        }
        value => *base = value,
    }
}
