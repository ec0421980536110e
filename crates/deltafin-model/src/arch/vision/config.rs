//! The `vision_config` of a model's `config.json`.

use deltafin_text::Canvas;
use serde_json::json;

use crate::Result;
use crate::arch::config::ConfigFile;

#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub(crate) width: usize,
    pub(crate) blocks: usize,
    pub(crate) heads: usize,
    /// Of all heads together. It is not `width`.
    pub(crate) attention: usize,
    pub(crate) inner: usize,
    /// The columns and the rows of the position table.
    pub(crate) table: [usize; 2],
    /// The width of the language model.
    pub(crate) hidden: usize,
}

impl Config {
    pub(crate) fn read(file: &ConfigFile) -> Result<Self> {
        let hidden = file.size("text_config.hidden_size")?;
        let file = file.section("vision_config")?;
        let config = Self {
            width: file.size("vt_hidden_size")?,
            blocks: file.within("vt_num_hidden_layers", 1, 1024)?,
            heads: file.size("vt_num_attention_heads")?,
            attention: file.size("qkv_hidden_size")?,
            inner: file.size("vt_intermediate_size")?,
            table: [file.size("init_pos_emb_width")?, file.size("init_pos_emb_height")?],
            hidden,
        };
        for (key, only) in [
            ("mm_hidden_size", json!(config.width)),
            ("text_hidden_size", json!(hidden)),
            ("patch_size", json!(Canvas::PATCH)),
            ("merge_kernel_size", json!([2, 2])),
            ("merge_type", json!("sd2_tpool")),
            ("norm_type", json!("rmsnorm")),
            ("mlp_type", json!("mlp2")),
            ("activation_func", json!("gelu_pytorch_tanh")),
            ("pos_emb_type", json!("divided_fixed")),
            ("pos_emb_interpolation_mode", json!("bilinear")),
            ("mm_projector_type", json!("patchmergerv2")),
            ("projector_hidden_act", json!("gelu")),
            ("projector_ln_eps", json!(1e-5)),
            ("attn_bias", json!(false)),
            ("linear_bias", json!(false)),
            ("patch_embed_proj_bias", json!(false)),
        ] {
            file.require(key, only)?;
        }
        if !config.attention.is_multiple_of(4 * config.heads) {
            return Err(file.refuse("`qkv_hidden_size` does not give each head a multiple of 4"));
        }
        Ok(config)
    }

    pub(crate) fn head_width(&self) -> usize {
        self.attention / self.heads
    }
}
