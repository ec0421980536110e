//! Kimi K3's checkpoint at its real size, as sparse files.
//!
//! The 96 headers follow from the model's dimensions and the order in which safetensors lays out
//! tensors. The data are holes, so 1.56 TB take 76 MB of disk and every weight reads as zero.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde_json::json;

/// Files in the checkpoint. The last two hold the vision tower.
pub const SHARDS: usize = 96;
/// Layers; all but the first have routed experts.
pub const LAYERS: usize = 93;
/// Routed experts in a layer.
pub const EXPERTS: usize = 896;
/// Width of the residual stream.
pub const HIDDEN: usize = 7168;
/// Width of an expert's input and output.
pub const LATENT: usize = 3584;
/// Width inside an expert.
pub const INNER: usize = 3072;
/// Token ids.
pub const VOCAB: usize = 163_840;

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

/// A tensor's name, type and shape.
pub type Declared = (String, &'static str, Vec<usize>);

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
    fs::write(dir.join("config.json"), config().to_string())?;
    (1..=SHARDS).try_for_each(|number| shard(number).write(dir).map(drop))
}

/// Shard `number`, counting from 1. Layer `l` is in shard `l + 1`.
pub fn shard(number: usize) -> Shard {
    let tensors = match number {
        1..=LAYERS => layer(number - 1),
        94 => head(),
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

fn is_mla(layer: usize) -> bool {
    layer % 4 == 3 || layer == LAYERS - 1
}

/// BF16 tensors named `{prefix}{name}.weight`.
fn weights(prefix: &str, list: &[(&str, &[usize])]) -> Vec<Declared> {
    let declare = |&(name, shape): &(&str, &[usize])| {
        (format!("{prefix}{name}.weight"), "BF16", shape.to_vec())
    };
    list.iter().map(declare).collect()
}

fn mlp(prefix: &str, width: usize) -> Vec<Declared> {
    let (into, out) = ([width, HIDDEN], [HIDDEN, width]);
    weights(prefix, &[("gate_proj", &into), ("up_proj", &into), ("down_proj", &out)])
}

fn layer(layer: usize) -> Vec<Declared> {
    const D: usize = HIDDEN;
    const HEADS: usize = 96 * 128;
    let f32 = |name: &str, shape: &[usize]| (name.to_owned(), "F32", shape.to_vec());
    let mut tensors = weights(
        "",
        &[
            ("input_layernorm", &[D]),
            ("post_attention_layernorm", &[D]),
            ("self_attention_res_norm", &[D]),
            ("mlp_res_norm", &[D]),
            ("self_attention_res_proj", &[1, D]),
            ("mlp_res_proj", &[1, D]),
            ("self_attn.g_proj", &[HEADS, D]),
            ("self_attn.o_proj", &[D, HEADS]),
        ],
    );
    if is_mla(layer) {
        tensors.extend(weights(
            "self_attn.",
            &[
                ("q_a_proj", &[1536, D]),
                ("q_a_layernorm", &[1536]),
                ("q_b_proj", &[96 * 192, 1536]),
                ("kv_a_proj_with_mqa", &[576, D]),
                ("kv_a_layernorm", &[512]),
                ("kv_b_proj", &[96 * 256, 512]),
            ],
        ));
    } else {
        for which in ["q", "k", "v"] {
            tensors.extend(weights("self_attn.", &[(&format!("{which}_proj"), &[HEADS, D])]));
            tensors.push(f32(&format!("self_attn.{which}_conv1d.weight"), &[HEADS, 1, 4]));
        }
        tensors.extend(weights(
            "self_attn.",
            &[("f_a_proj", &[128, D]), ("f_b_proj", &[HEADS, 128]), ("b_proj", &[96, D])],
        ));
        tensors.push(f32("self_attn.dt_bias", &[HEADS]));
        tensors.push(f32("self_attn.A_log", &[128]));
        tensors.push(f32("self_attn.o_norm.weight", &[128]));
    }
    if layer == 0 {
        tensors.extend(mlp("mlp.", 33_792));
    } else {
        tensors.extend(weights(
            "block_sparse_moe.",
            &[
                ("gate", &[EXPERTS, D]),
                ("routed_expert_down_proj", &[LATENT, D]),
                ("routed_expert_norm", &[LATENT]),
                ("routed_expert_up_proj", &[D, LATENT]),
            ],
        ));
        tensors.push(f32("block_sparse_moe.gate.e_score_correction_bias", &[EXPERTS]));
        tensors.extend(mlp("block_sparse_moe.shared_experts.", 2 * INNER));
        tensors.extend(experts(EXPERTS, LATENT, INNER));
    }
    for (name, ..) in &mut tensors {
        *name = format!("language_model.model.layers.{layer}.{name}");
    }
    tensors
}

fn head() -> Vec<Declared> {
    weights(
        "language_model.",
        &[
            ("lm_head", &[VOCAB, HIDDEN]),
            ("model.embed_tokens", &[VOCAB, HIDDEN]),
            ("model.norm", &[HIDDEN]),
            ("model.output_attn_res_norm", &[HIDDEN]),
            ("model.output_attn_res_proj", &[1, HIDDEN]),
        ],
    )
}

fn projector() -> Vec<Declared> {
    weights(
        "mm_projector.",
        &[("post_norm", &[HIDDEN]), ("proj.0", &[4096, 4096]), ("proj.2", &[HIDDEN, 4096])],
    )
}

fn vision_tower() -> Vec<Declared> {
    let mut tensors = weights(
        "vision_tower.",
        &[
            ("encoder.final_layernorm", &[1024]),
            ("patch_embed.pos_emb", &[64, 64, 1024]),
            ("patch_embed.proj", &[1024, 3, 14, 14]),
        ],
    );
    for block in 0..27 {
        tensors.extend(weights(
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
pub fn config() -> serde_json::Value {
    let mut config: serde_json::Value =
        serde_json::from_str(include_str!("../fixtures/tiny-k3/config.json")).unwrap();
    let (mla, kda): (Vec<usize>, Vec<usize>) = (1..=LAYERS).partition(|n| is_mla(n - 1));
    let text = &mut config["text_config"];
    for (key, value) in [
        ("vocab_size", VOCAB),
        ("hidden_size", HIDDEN),
        ("num_hidden_layers", LAYERS),
        ("attn_res_block_size", 12),
        ("num_attention_heads", 96),
        ("num_key_value_heads", 96),
        ("q_lora_rank", 1536),
        ("kv_lora_rank", 512),
        ("qk_nope_head_dim", 128),
        ("qk_rope_head_dim", 64),
        ("v_head_dim", 128),
        ("intermediate_size", 33_792),
        ("num_experts", EXPERTS),
        ("routed_expert_hidden_size", LATENT),
        ("moe_intermediate_size", INNER),
    ] {
        text[key] = json!(value);
    }
    let linear = &mut text["linear_attn_config"];
    linear["num_heads"] = json!(96);
    linear["head_dim"] = json!(128);
    linear["full_attn_layers"] = json!(mla);
    linear["kda_layers"] = json!(kda);
    for (key, id) in [("bos", 163_584), ("eos", 163_586), ("pad", 163_839)] {
        config["text_config"][format!("{key}_token_id")] = json!(id);
        config[format!("{key}_token_id")] = json!(id);
    }
    config
}
