//! What a tier knows of a snapshot, and its file, as `docs/internals/storage-format.md` describes it.
//!
//! A manifest guides eviction alone. A wrong one cannot lead to a wrong part, whose name is its proof.

use serde::{Deserialize, Serialize};

use super::key::Key;
use super::snapshot::{Position, Reuse};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Manifest {
    pub(super) at: Position,
    /// The shorter snapshots of the same text, as far as they were known.
    pub(super) ancestors: Vec<Key>,
    pub(super) parts: Vec<Key>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    tokens: usize,
    reuse: Reuse,
    ancestors: Vec<String>,
    parts: Vec<String>,
}

impl Manifest {
    pub(super) fn encode(&self) -> Vec<u8> {
        let names = |keys: &[Key]| keys.iter().map(hex::encode).collect();
        let stored = Stored {
            version: VERSION,
            tokens: self.at.len,
            reuse: self.at.reuse,
            ancestors: names(&self.ancestors),
            parts: names(&self.parts),
        };
        serde_json::to_vec(&stored).expect("numbers and strings can be written")
    }

    /// `None` if it is damaged, or of another version.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let stored: Stored = serde_json::from_slice(bytes).ok()?;
        let keys = |names: &[String]| -> Option<Vec<Key>> {
            names.iter().map(|name| hex::FromHex::from_hex(name).ok()).collect()
        };
        let manifest = Self {
            at: Position { len: stored.tokens, reuse: stored.reuse },
            ancestors: keys(&stored.ancestors)?,
            parts: keys(&stored.parts)?,
        };
        (stored.version == VERSION && stored.tokens > 0).then_some(manifest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_is_what_is_written() {
        let sample = include_str!("../../tests/samples/manifest-v1.json");
        let at = Position { len: 70, reuse: Reuse::NearShared };
        let manifest = Manifest { at, ancestors: vec![[1; 32]], parts: vec![[2; 32], [0xab; 32]] };
        assert_eq!(manifest.encode(), sample.as_bytes());
        assert_eq!(Manifest::decode(sample.as_bytes()), Some(manifest));
        for (from, to) in [(":1,", ":2,"), (":70", ":0"), ("abab", "ab"), ("}", "")] {
            assert_eq!(Manifest::decode(sample.replacen(from, to, 1).as_bytes()), None);
        }
    }
}
