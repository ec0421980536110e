//! How many experts a model has, and what each consists of.

use std::ops::Range;
use std::path::Path;

use deltafin_cache::{ExpertRead, MatrixPlace};
use deltafin_io::ReadPlan;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::files::read_bounded;
use crate::zeros::ZeroRule;
use crate::{Error, Result};

pub(crate) const MAX_CONFIG_BYTES: u64 = 16 << 20;
/// Weights that share one MXFP4 scale.
const GROUP: usize = 32;
/// The most experts in a model, 50 times K3's. Tables have a row for each.
const MAX_EXPERTS: usize = 1 << 22;
/// The most weights in one of an expert's matrices.
const MAX_MATRIX: usize = 1 << 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ExpertKind {
    /// Six tensors an expert: packed weights, then scales, of gate, down and up.
    K3,
    /// Slices of two stacked BF16 tensors a layer: gate and up, then down.
    Granite,
}

/// The routed experts that a model expects to find.
///
/// An expert's *released bytes* are its parts back to back. For K3 those are the packed weights,
/// then the scales, of gate, down and up; for Granite, the gate, up and down matrices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertSpec {
    pub(crate) kind: ExpertKind,
    pub(crate) layers: Range<usize>,
    pub(crate) experts: usize,
    /// Width of an expert's input and output.
    pub(crate) width: usize,
    pub(crate) inner: usize,
}

impl ExpertSpec {
    /// Kimi K3's MXFP4 experts: `experts` in each of `layers`.
    pub fn k3(layers: Range<usize>, experts: usize, latent: usize, inner: usize) -> Self {
        Self { kind: ExpertKind::K3, layers, experts, width: latent, inner }
    }

    /// GraniteMoe's BF16 experts: `experts` in each of `layers`.
    pub fn granite(layers: Range<usize>, experts: usize, hidden: usize, inner: usize) -> Self {
        Self { kind: ExpertKind::Granite, layers, experts, width: hidden, inner }
    }

    /// The experts that the `config.json` in `meta_dir` describes.
    pub fn in_folder(meta_dir: &Path) -> Result<Self> {
        let path = meta_dir.join("config.json");
        Self::from_config(&path, &read_bounded(&path, MAX_CONFIG_BYTES)?)
    }

    /// The experts that the text of a `config.json` describes. `path` names it in errors.
    pub fn from_config(path: &Path, config: &[u8]) -> Result<Self> {
        let config =
            deltafin_sys::text::decode(config).map_err(|e| Error::bad_file(path, e.to_string()))?;
        let config: Value = serde_json::from_str(&config)
            .map_err(|e| Error::bad_file(path, format!("is not valid JSON ({e})")))?;
        crate::release::refuse_nvfp4(path, &config)?;
        let number = |object: &Value, key: &str| {
            let number = object[key].as_u64().and_then(|n| usize::try_from(n).ok());
            number.ok_or_else(|| Error::bad_file(path, format!("lacks a whole number for {key}")))
        };
        let spec = match config["model_type"].as_str() {
            Some("kimi_k3" | "kimi_k31") => {
                let get = |key| number(&config["text_config"], key);
                Self::k3(
                    get("first_k_dense_replace")?..get("num_hidden_layers")?,
                    get("num_experts")?,
                    get("routed_expert_hidden_size")?,
                    get("moe_intermediate_size")?,
                )
            }
            Some("granitemoe") => {
                let get = |key| number(&config, key);
                Self::granite(
                    0..get("num_hidden_layers")?,
                    get("num_local_experts")?,
                    get("hidden_size")?,
                    get("intermediate_size")?,
                )
            }
            _ => {
                return Err(Error::Invalid(format!(
                    "{} has model_type {}, whose experts Deltafin cannot stream; \
                     use a kimi_k3, kimi_k31 or granitemoe model",
                    path.display(),
                    config["model_type"]
                )));
            }
        };
        spec.check()?;
        Ok(spec)
    }

    /// The weights in one expert's three matrices.
    pub fn expert_weights(&self) -> usize {
        3 * self.width * self.inner
    }

    /// Refuses dimensions for which the other methods' arithmetic would not hold.
    pub(crate) fn check(&self) -> Result<()> {
        let within = |n: Option<usize>, max| n.is_some_and(|n| (1..=max).contains(&n));
        let grouped = self.width.is_multiple_of(GROUP) && self.inner.is_multiple_of(GROUP);
        let problem = if self.layers.end > MAX_EXPERTS
            || !within(self.layers.len().checked_mul(self.experts), MAX_EXPERTS)
        {
            format!("a model must have 1 to {MAX_EXPERTS} experts in all")
        } else if !within(self.width.checked_mul(self.inner), MAX_MATRIX) {
            format!("an expert's matrix must have 1 to {MAX_MATRIX} weights")
        } else if self.kind == ExpertKind::K3 && !grouped {
            format!("the widths of MXFP4 experts must be multiples of {GROUP}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!(
            "config.json is not supported: {problem}; use the file that came with the weights"
        )))
    }

    /// Whether these are K3's experts, which are not among the tensors of the spine's listing.
    pub fn is_k3(&self) -> bool {
        self.kind == ExpertKind::K3
    }

    /// The layers that have routed experts.
    pub fn layers(&self) -> Range<usize> {
        self.layers.clone()
    }

    /// Experts in each of those layers.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// The width of an expert's input and output.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The size of one expert as released.
    pub fn expert_bytes(&self) -> usize {
        self.part_bytes().iter().sum()
    }

    /// Every (layer, expert), ascending.
    pub fn ids(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let experts = self.experts;
        self.layers().flat_map(move |layer| (0..experts).map(move |expert| (layer, expert)))
    }

    /// Experts in all layers together.
    pub fn count(&self) -> usize {
        self.layers.len() * self.experts
    }

    /// An expert's position in [`ids`](Self::ids).
    pub(crate) fn index(&self, layer: usize, expert: usize) -> Result<usize> {
        if self.layers.contains(&layer) && expert < self.experts {
            Ok((layer - self.layers.start) * self.experts + expert)
        } else {
            Err(Error::Invalid(format!("the model has no expert {expert} in layer {layer}")))
        }
    }

    /// Bytes of one matrix's weights, without scales.
    pub(crate) fn weight_bytes(&self) -> usize {
        let weights = self.width * self.inner;
        match self.kind {
            ExpertKind::K3 => weights / 2,
            ExpertKind::Granite => weights * 2,
        }
    }

    /// Bytes of one matrix's scales.
    pub(crate) fn scale_bytes(&self) -> usize {
        match self.kind {
            ExpertKind::K3 => self.width * self.inner / GROUP,
            ExpertKind::Granite => 0,
        }
    }

    /// The sizes of an expert's parts.
    pub(crate) fn part_bytes(&self) -> Vec<usize> {
        let weights = self.weight_bytes();
        match self.kind {
            ExpertKind::K3 => [weights, self.scale_bytes()].repeat(3),
            ExpertKind::Granite => vec![2 * weights, weights],
        }
    }

    /// Names the matrices of an expert whose parts `plan` puts at `parts` of a slot.
    pub(crate) fn read(&self, plan: ReadPlan, parts: &[Range<usize>]) -> ExpertRead {
        let [gate, down, up] = match self.kind {
            ExpertKind::K3 => [0, 2, 4].map(|first| MatrixPlace::Mxfp4 {
                packed: parts[first].clone(),
                scales: parts[first + 1].clone(),
            }),
            ExpertKind::Granite => {
                let middle = parts[0].start + self.weight_bytes();
                [parts[0].start..middle, parts[1].clone(), middle..parts[0].end]
                    .map(MatrixPlace::Bf16)
            }
        };
        ExpertRead { plan, gate, up, down }
    }

    /// The rule for the zeros in `len` bytes of the down matrix, or of one of the other two.
    pub(crate) fn zero_rule(&self, is_down: bool, len: usize) -> ZeroRule {
        ZeroRule::matrix(len, if is_down { self.width } else { self.inner })
    }

    /// Refuses an expert in `slot` that has a run of zeros which no trained weight has.
    pub(crate) fn check_zeros(
        &self,
        (layer, expert): (usize, usize),
        read: &ExpertRead,
        slot: &[u8],
        remedy: impl FnOnce() -> String,
    ) -> Result<()> {
        for (matrix, is_down) in [(&read.gate, false), (&read.up, false), (&read.down, true)] {
            let is_broken = |part: &Range<usize>| {
                self.zero_rule(is_down, part.len()).is_broken_by(&slot[part.clone()], 0)
            };
            let has_zeros = match matrix {
                MatrixPlace::Mxfp4 { packed, scales } => is_broken(packed) || is_broken(scales),
                MatrixPlace::Bf16(values) => is_broken(values),
            };
            if has_zeros {
                let what = format!("expert {expert} of layer {layer}");
                return Err(Error::Zeros { what, place: read.source(), remedy: remedy() });
            }
        }
        Ok(())
    }

    /// The stored shapes of a K3 expert's six tensors.
    pub(crate) fn k3_shapes(&self) -> [[usize; 2]; 6] {
        let (z, i) = (self.width, self.inner);
        [[i, z / 2], [i, z / GROUP], [z, i / 2], [z, i / GROUP], [i, z / 2], [i, z / GROUP]]
    }

    /// The tensors of the spine's listing that hold experts. K3's experts are not in that listing.
    pub fn stack_names(&self) -> Vec<String> {
        let layers = self.layers().filter(|_| self.kind == ExpertKind::Granite);
        layers.flat_map(|layer| self.granite_stacks(layer)).map(|(name, _)| name).collect()
    }

    /// Names and shapes of the two tensors that stack a Granite layer's experts.
    pub(crate) fn granite_stacks(&self, layer: usize) -> [(String, [usize; 3]); 2] {
        let name = |which| format!("model.layers.{layer}.block_sparse_moe.{which}_linear.weight");
        [
            (name("input"), [self.experts, 2 * self.inner, self.width]),
            (name("output"), [self.experts, self.width, self.inner]),
        ]
    }
}
