//! Which tensors a checkpoint has, and where each lies in which shard.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::checkpoint::header;
use crate::spec::ExpertKind;
use crate::{Dtype, Error, ExpertSpec, Result, ShardRange, TensorInfo};

const K3_LAYERS: &str = "language_model.model.layers.";
const K3_EXPERTS: &str = ".block_sparse_moe.experts.";
const K3_PARTS: [&str; 6] = [
    "w1.weight_packed",
    "w1.weight_scale",
    "w2.weight_packed",
    "w2.weight_scale",
    "w3.weight_packed",
    "w3.weight_scale",
];

/// One file of a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// The file's name.
    pub name: String,
    /// The file's size.
    pub bytes: u64,
}

/// A tensor of a K3 expert. There are half a million, so it has neither name nor heap memory.
#[derive(Clone, Copy, Debug)]
struct Part {
    offset: u64,
    shape: [u32; 2],
    shard: u32,
    dtype: Dtype,
}

/// The contents of a checkpoint, gathered from its headers.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// What shard names are relative to in messages.
    dir: PathBuf,
    shards: Vec<Shard>,
    tensors: BTreeMap<String, TensorInfo>,
    k3_experts: BTreeMap<(usize, usize), Box<[Option<Part>; 6]>>,
}

impl Inventory {
    /// An empty inventory. `place`, a folder or a repository, names the checkpoint in messages.
    pub fn new(place: impl Into<PathBuf>) -> Self {
        Self { dir: place.into(), ..Self::default() }
    }

    /// Adds a shard of `file_bytes` bytes from its JSON header, padding included.
    pub fn add_header(&mut self, name: &str, file_bytes: u64, json: &[u8]) -> Result<()> {
        let tensors = header::parse(&self.dir.join(name), self.shards.len(), file_bytes, json)?;
        self.add_shard(name, file_bytes);
        tensors.into_iter().try_for_each(|(name, info)| self.add_tensor(&name, info))
    }

    /// Adds a shard without tensors, and returns its index.
    pub fn add_shard(&mut self, name: &str, bytes: u64) -> usize {
        self.shards.push(Shard { name: name.to_owned(), bytes });
        self.shards.len() - 1
    }

    /// Adds a tensor of a shard that is already listed. Its length must be that of its shape.
    pub fn add_tensor(&mut self, name: &str, info: TensorInfo) -> Result<()> {
        let ShardRange { shard, offset, .. } = info.range;
        let earlier = match (k3_part(name), &info.shape[..]) {
            (Some((id, index)), &[rows, cols]) if rows.max(cols) <= u32::MAX as usize => {
                let shape = [rows as u32, cols as u32];
                let part = Part { offset, shape, shard: shard as u32, dtype: info.dtype };
                self.k3_experts.entry(id).or_default()[index].replace(part).map(|p| p.shard as _)
            }
            _ => self.tensors.insert(name.to_owned(), info).map(|info| info.range.shard),
        };
        let Some(earlier) = earlier else { return Ok(()) };
        let problem = if earlier == shard {
            format!("lists {name:?} twice")
        } else {
            let other = &self.shards[earlier].name;
            format!("holds {name:?}, as {other} does, so one of the two is the wrong file")
        };
        Err(Error::bad_file(&self.path(shard), problem))
    }

    /// The shards, in the order in which they were added.
    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    /// Every tensor but those of K3's experts.
    pub fn tensors(&self) -> &BTreeMap<String, TensorInfo> {
        &self.tensors
    }

    pub fn path(&self, shard: usize) -> PathBuf {
        self.dir.join(&self.shards[shard].name)
    }

    /// Divides the tensors into spine and experts, checking each expert against `spec`.
    pub fn contents(&self, spec: &ExpertSpec) -> Result<Contents> {
        spec.check()?;
        let mut spine = self.tensors.clone();
        let mut starts = Vec::new();
        match spec.kind {
            ExpertKind::K3 => self.k3_starts(spec, &mut starts)?,
            ExpertKind::Granite => {
                for layer in spec.layers() {
                    let [input, output] = spec.granite_stacks(layer).map(|(name, shape)| {
                        let info = spine.remove(&name).ok_or_else(|| self.lacks(&name, None))?;
                        let found = (info.dtype, &info.shape[..]);
                        expect(&self.path(info.range.shard), &name, found, (Dtype::Bf16, &shape))?;
                        Ok::<_, Error>(info.range)
                    });
                    let stacks = [input?, output?];
                    let count = spec.experts as u64;
                    starts.extend((0..count).flat_map(|expert| {
                        stacks.map(|s| (s.shard as u32, s.offset + expert * (s.len / count)))
                    }));
                }
            }
        }
        Ok(Contents { spec: spec.clone(), shards: self.shards.clone(), spine, starts })
    }

    fn k3_starts(&self, spec: &ExpertSpec, starts: &mut Vec<(u32, u64)>) -> Result<()> {
        let name = |(layer, expert), index: usize| {
            format!("{K3_LAYERS}{layer}{K3_EXPERTS}{expert}.{}", K3_PARTS[index])
        };
        for id in spec.ids() {
            let parts = self.k3_experts.get(&id).map_or([None; 6], |parts| **parts);
            for (index, (part, wanted)) in parts.into_iter().zip(spec.k3_shapes()).enumerate() {
                let part = part.ok_or_else(|| self.lacks(&name(id, index), Some(id.0)))?;
                let shape = part.shape.map(|n| n as usize);
                if (part.dtype, shape) != (Dtype::U8, wanted) {
                    let path = self.path(part.shard as usize);
                    expect(&path, &name(id, index), (part.dtype, &shape), (Dtype::U8, &wanted))?;
                }
                starts.push((part.shard, part.offset));
            }
        }
        match self.k3_experts.keys().find(|&&(layer, expert)| spec.index(layer, expert).is_err()) {
            Some((layer, expert)) => Err(Error::mismatch(
                &self.dir,
                format!("it also has expert {expert} of layer {layer}"),
            )),
            None => Ok(()),
        }
    }

    /// The error for a missing tensor, which blames the shard that has the rest of its layer.
    fn lacks(&self, name: &str, k3_layer: Option<usize>) -> Error {
        let shard = k3_layer.and_then(|layer| {
            let (_, parts) = self.k3_experts.range((layer, 0)..(layer + 1, 0)).next()?;
            parts.iter().flatten().next().map(|part| part.shard as usize)
        });
        let path = shard.map_or_else(|| self.dir.clone(), |shard| self.path(shard));
        Error::mismatch(&path, format!("it has no tensor {name}"))
    }
}

/// The (layer, expert) and part that a name stands for, if it is spelt exactly as K3 spells it.
fn k3_part(name: &str) -> Option<((usize, usize), usize)> {
    fn number(text: &str) -> Option<(usize, &str)> {
        let (digits, rest) = text.split_at(text.bytes().position(|b| !b.is_ascii_digit())?);
        (digits.len() == 1 || !digits.starts_with('0')).then_some((digits.parse().ok()?, rest))
    }
    let (layer, rest) = number(name.strip_prefix(K3_LAYERS)?)?;
    let (expert, rest) = number(rest.strip_prefix(K3_EXPERTS)?)?;
    let part = rest.strip_prefix('.')?;
    Some(((layer, expert), K3_PARTS.iter().position(|&known| known == part)?))
}

/// Checks a tensor's type and shape.
pub(crate) fn expect(
    path: &Path,
    name: &str,
    found: (Dtype, &[usize]),
    wanted: (Dtype, &[usize]),
) -> Result<()> {
    if found == wanted {
        return Ok(());
    }
    let problem =
        format!("{name} is {} {:?} instead of {} {:?}", found.0, found.1, wanted.0, wanted.1);
    Err(Error::mismatch(path, problem))
}

/// A model's spine tensors and experts, with their places in the released checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contents {
    pub spec: ExpertSpec,
    pub shards: Vec<Shard>,
    pub spine: BTreeMap<String, TensorInfo>,
    /// Shard and offset of each part of each expert.
    pub(crate) starts: Vec<(u32, u64)>,
}

impl Contents {
    /// The files that [`ShardRange::shard`] counts.
    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    /// The runs that make up an expert's released bytes, in order, with neighbours joined.
    pub fn expert_ranges(&self, layer: usize, expert: usize) -> Result<Vec<ShardRange>> {
        let sizes = self.spec.part_bytes();
        let starts = &self.starts[self.spec.index(layer, expert)? * sizes.len()..];
        let mut ranges: Vec<ShardRange> = Vec::new();
        for (&(shard, offset), len) in starts.iter().zip(sizes) {
            let (shard, len) = (shard as usize, len as u64);
            match ranges.last_mut() {
                Some(last) if (last.shard, last.offset + last.len) == (shard, offset) => {
                    last.len += len;
                }
                _ => ranges.push(ShardRange { shard, offset, len }),
            }
        }
        Ok(ranges)
    }
}
