//! The vision tower of an open model, and one image's way through it.

use std::collections::HashSet;

use deltafin_kernels::{Backend, Losses, Matrix};
use deltafin_storage::{Error as StorageError, Weights};
use deltafin_text::ScaledImage;

use super::weights::{self, LayerNames, LayerWeights};
use crate::arch::config::ConfigFile;
use crate::arch::vision::config::Config;
use crate::arch::vision::patches::PADDED;
use crate::arch::vision::{Block, Projector, Tile};
use crate::memory::prompt::Need;
use crate::{Error, Result};

/// How the names of its tensors start.
const PARTS: [&str; 2] = ["vision_tower.", "mm_projector."];

/// The patches in a tile. A GPU needs more to keep all its processors busy.
const TILE: usize = 1024;
const GPU_TILE: usize = 4096;

/// A vision tower. It holds no weights: each image reads them again, a layer at a time.
pub struct Tower {
    config: Config,
    weights: Weights,
    layers: Vec<LayerNames>,
    /// Of the largest layer.
    layer_bytes: u64,
}

/// An image on its way through a [`Tower`].
pub struct TowerPass {
    image: ScaledImage,
    layers_done: usize,
    /// The patches in a tile.
    tile: usize,
    tiles: Vec<Tile>,
    /// The next layer's weights, if they were read while a GPU ran the last one.
    ahead: Option<LayerWeights>,
    /// Those that a GPU had had when it began.
    losses: Losses,
}

impl Tower {
    /// Checks the configuration and the tensors' shapes, and reads no weight.
    pub fn open(weights: &Weights) -> Result<Self> {
        let file = ConfigFile::read(&weights.meta_dir().join("config.json"))?;
        let config = Config::read(&file)?;
        let layers = weights::layers(&config);
        let names = weights.names();
        let has_part = |part: &&str| names.iter().any(|name| name.starts_with(part));
        match layers.iter().try_for_each(|layer| layer.check(weights)) {
            Err(Error::Storage(StorageError::Mismatch { .. })) if !PARTS.iter().all(has_part) => {
                return Err(Error::Invalid(
                    "its vision tower is missing; download the checkpoint's last two files, and \
                     then make any store of it again"
                        .into(),
                ));
            }
            checked => checked?,
        }
        // Without such a tensor, the answer would be fluent and wrong.
        let known: HashSet<_> = layers.iter().flat_map(LayerNames::names).collect();
        let is_ours = |name: &str| PARTS.iter().any(|part| name.starts_with(part));
        if let Some(name) = names.iter().find(|name| is_ours(name) && !known.contains(*name)) {
            return Err(file.refuse(format!("such a vision tower has no tensor {name:?}")));
        }
        let layer_bytes = layers.iter().map(LayerNames::bytes).max().unwrap_or(0);
        Ok(Self { config, weights: weights.clone(), layers, layer_bytes })
    }

    /// The patch embedding and the projector count as a layer each.
    pub fn layers(&self) -> usize {
        self.layers.len()
    }

    /// About the arithmetic that `image` takes.
    pub(crate) fn flops(&self, image: &ScaledImage) -> f64 {
        self.config.flops(4 * image.tokens())
    }

    /// The memory that `image` takes while it is in the tower, without the rows that come out. A GPU's
    /// attention scores are in every plan already.
    pub fn need(&self, ops: &Backend, image: &ScaledImage) -> Need {
        let layer = self.layer_bytes;
        let tensors = (self.config.floats(4 * image.tokens(), tile(ops)) * size_of::<f32>()) as u64;
        let copy = if ops.gpu().is_some() { layer } else { 0 };
        // Allocators leave gaps between tensors. One layer's weights are read while the last one's are
        // in use, or not yet given back.
        Need { working: tensors + tensors / 4 + copy, ram: image.decoding_bytes() + 2 * layer }
    }

    /// Nothing is computed until the result advances.
    pub fn start(&self, ops: &Backend, image: &ScaledImage) -> TowerPass {
        let (image, losses) = (image.clone(), ops.losses());
        TowerPass { image, layers_done: 0, tile: tile(ops), tiles: Vec::new(), ahead: None, losses }
    }
}

impl TowerPass {
    pub(crate) fn layers_done(&self) -> usize {
        self.layers_done
    }

    /// Runs the next layer. The last one gives the image's rows, one after another. After that, or
    /// after an error, it must not advance again.
    pub fn advance(&mut self, tower: &Tower, ops: &Backend) -> Result<Option<Vec<f32>>> {
        let (Tower { config, weights, layers, .. }, index) = (tower, self.layers_done);
        let layer = self.ahead.take().map_or_else(|| layers[index].read(weights), Ok)?;
        let (is_first, is_last) = (index == 0, index + 1 == layers.len());
        let projection = is_first.then(|| layer.patch_projection());
        let mut matrices = match &projection {
            Some(bytes) => vec![Matrix::bf16(bytes, PADDED)?],
            None => layer.matrices(if is_last { 1 } else { 3 })?,
        };
        let on_gpu = ops.gpu().map(|gpu| gpu.copy(&matrices)).transpose()?;
        if let Some(on_gpu) = &on_gpu {
            matrices = (0..matrices.len()).map(|index| on_gpu.matrix(index)).collect();
        }

        let (norms, mut rows) = (layer.vectors.each_ref(), Vec::new());
        match matrices[..] {
            [projection] => {
                let (canvas, table) = (self.image.canvas()?, &layer.vectors[1][..]);
                self.tiles = config.embed(ops, (projection, table), &canvas, self.tile)?;
            }
            [query, key, value, out, up, down] => {
                let block = Block { norms, qkv: [query, key, value], out, mlp: [up, down] };
                config.block(ops, &block, &mut self.tiles)?;
            }
            _ => {
                let projector = Projector { norms, mlp: [matrices[0], matrices[1]] };
                rows.reserve_exact(self.image.tokens() * config.hidden);
                for tile in self.tiles.drain(..) {
                    rows.extend(ops.download(&config.project(ops, &projector, &tile)?)?);
                }
            }
        }
        if on_gpu.is_some() && !is_last {
            self.ahead = Some(layers[index + 1].read(weights)?);
        }
        // Nothing counts, and above all nothing is remembered, until it is known that the work was done.
        ops.confirm(self.losses)?;
        if !rows.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite);
        }
        self.layers_done += 1;
        Ok(is_last.then_some(rows))
    }
}

fn tile(ops: &Backend) -> usize {
    if ops.gpu().is_some() { GPU_TILE } else { TILE }
}

#[cfg(test)]
mod tests {
    use deltafin_kernels::Isa;
    use deltafin_storage::OpenOptions;
    use deltafin_tests::vision;
    use deltafin_text::{Image, ImageLimits};

    use super::*;

    #[test]
    fn tiles_and_threads_change_no_bit() {
        let dir = vision::checkpoint();
        let tower = Tower::open(&Weights::open(&dir, &OpenOptions::default()).unwrap()).unwrap();
        let image = Image::new("", vision::image_bytes("large.png"));
        let image = ImageLimits::default().fit(&image).unwrap();
        let bits = |tile, threads| -> Vec<u32> {
            let ops = Backend::cpu(Isa::best(), threads).unwrap();
            let mut pass = TowerPass { tile, ..tower.start(&ops, &image) };
            let rows = (0..tower.layers()).filter_map(|_| pass.advance(&tower, &ops).unwrap());
            rows.flatten().map(f32::to_bits).collect()
        };
        let whole = bits(TILE, 1);
        assert_eq!(whole.len(), 84 * 128);
        assert!(bits(4, 2) == whole && bits(100, 3) == whole);
    }
}
