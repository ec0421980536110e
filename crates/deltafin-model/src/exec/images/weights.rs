//! The tower's weights, which stay on disk and are read a layer at a time. They are always BF16.

use deltafin_kernels::{Matrix, Vector};
use deltafin_storage::{Encoding, SpineMatrix, Weights};

use crate::Result;
use crate::arch::vision::config::Config;
use crate::arch::vision::patches::{PADDED, VALUES};

const BF16_BYTES: usize = 2;

/// A name and a shape.
type Declared = (String, Vec<usize>);

/// One layer's tensors, as they are named on disk.
pub(super) struct LayerNames {
    vectors: [Declared; 2],
    matrices: Vec<Declared>,
}

/// The same in RAM.
pub(super) struct LayerWeights {
    pub(super) vectors: [Vector; 2],
    /// Each with its columns.
    matrices: Vec<(SpineMatrix, usize)>,
}

/// The patch embedding, each block, and the projector.
pub(super) fn layers(config: &Config) -> Vec<LayerNames> {
    let &Config { width, attention, inner, hidden, table: [across, down], .. } = config;
    let tensor = |name: &str, shape: &[usize]| (format!("{name}.weight"), shape.to_vec());
    let mut layers = vec![LayerNames {
        vectors: [
            tensor("vision_tower.patch_embed.proj", &[width, 3, 14, 14]),
            tensor("vision_tower.patch_embed.pos_emb", &[down, across, width]),
        ],
        matrices: Vec::new(),
    }];
    for block in 0..config.blocks {
        let part = |name: &str, shape: &[usize]| {
            tensor(&format!("vision_tower.encoder.blocks.{block}.{name}"), shape)
        };
        layers.push(LayerNames {
            vectors: [part("norm0", &[width]), part("norm1", &[width])],
            matrices: vec![
                part("wqkv", &[3 * attention, width]),
                part("wo", &[width, attention]),
                part("mlp.fc0", &[inner, width]),
                part("mlp.fc1", &[width, inner]),
            ],
        });
    }
    layers.push(LayerNames {
        vectors: [
            tensor("vision_tower.encoder.final_layernorm", &[width]),
            tensor("mm_projector.post_norm", &[hidden]),
        ],
        matrices: vec![
            tensor("mm_projector.proj.0", &[4 * width, 4 * width]),
            tensor("mm_projector.proj.2", &[hidden, 4 * width]),
        ],
    });
    layers
}

impl LayerNames {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.vectors.iter().chain(&self.matrices).map(|(name, _)| name.as_str())
    }

    /// Checks each tensor's type and shape, and reads none.
    pub(super) fn check(&self, weights: &Weights) -> Result<()> {
        for (name, shape) in self.vectors.iter().chain(&self.matrices) {
            weights.check_bf16(name, shape)?;
        }
        Ok(())
    }

    /// In RAM, where vectors are widened.
    pub(super) fn bytes(&self) -> u64 {
        let values = |(_, shape): &Declared| shape.iter().product::<usize>();
        let [vectors, matrices] =
            [&self.vectors[..], &self.matrices].map(|all| all.iter().map(values).sum::<usize>());
        (vectors * size_of::<f32>() + matrices * BF16_BYTES) as u64
    }

    pub(super) fn read(&self, weights: &Weights) -> Result<LayerWeights> {
        let [first, second] =
            self.vectors.each_ref().map(|(name, shape)| weights.vector(name, shape));
        let mut matrices = Vec::new();
        for (name, shape) in &self.matrices {
            matrices.push((weights.matrix(name, shape[0], shape[1], Encoding::Bf16)?, shape[1]));
        }
        Ok(LayerWeights { vectors: [first?.into(), second?.into()], matrices })
    }
}

impl LayerWeights {
    /// The bytes of the patch embedding's matrix, with [`PADDED`] columns.
    pub(super) fn patch_projection(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for row in self.vectors[0].chunks(VALUES) {
            // They were widened from BF16, so this loses nothing.
            bytes.extend(
                row.iter().flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()),
            );
            bytes.resize(bytes.len() + (PADDED - VALUES) * BF16_BYTES, 0);
        }
        bytes
    }

    /// Its matrices, of which the first is cut into `parts` of equal height.
    pub(super) fn matrices(&self, mut parts: usize) -> Result<Vec<Matrix<'_>>> {
        let mut matrices = Vec::new();
        for (matrix, cols) in &self.matrices {
            let bytes = matrix.bytes.as_ref();
            for part in bytes.chunks(bytes.len() / parts) {
                matrices.push(Matrix::bf16(part, *cols)?);
            }
            parts = 1;
        }
        Ok(matrices)
    }
}
