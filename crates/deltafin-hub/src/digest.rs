use std::fmt;

use sha1::Sha1;
use sha2::{Digest as _, Sha256};

/// What a file must hash to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Digest {
    /// The SHA-256 of the content, which the hub publishes for large files.
    Sha256([u8; 32]),
    /// Git's object id, which is all that the hub publishes for small files.
    GitBlob([u8; 20]),
}

impl Digest {
    /// Reads 64 hexadecimal digits as a SHA-256, and 40 as a Git object id.
    pub fn parse(hex: &str) -> Option<Self> {
        from_hex(hex).map(Self::Sha256).or_else(|| from_hex(hex).map(Self::GitBlob))
    }

    /// Starts the same kind of hash over a file of `size` bytes.
    pub fn hasher(&self, size: u64) -> Hasher {
        Hasher(match self {
            Self::Sha256(_) => State::Sha256(Sha256::new()),
            Self::GitBlob(_) => State::GitBlob(Sha1::new_with_prefix(format!("blob {size}\0"))),
        })
    }

    /// Whether `content` is the file that this digest names.
    pub fn matches(&self, content: &[u8]) -> bool {
        let mut hasher = self.hasher(content.len() as u64);
        hasher.update(content);
        hasher.finish() == *self
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes: &[u8] = match self {
            Self::Sha256(bytes) => bytes,
            Self::GitBlob(bytes) => bytes,
        };
        f.write_str(&hex::encode(bytes))
    }
}

/// A [`Digest`] in the making.
#[derive(Debug, Clone)]
pub struct Hasher(State);

#[derive(Debug, Clone)]
enum State {
    Sha256(Sha256),
    GitBlob(Sha1),
}

impl Hasher {
    /// Adds the file's next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            State::Sha256(state) => state.update(bytes),
            State::GitBlob(state) => state.update(bytes),
        }
    }

    /// The digest of all the bytes added.
    pub fn finish(self) -> Digest {
        match self.0 {
            State::Sha256(state) => Digest::Sha256(state.finalize().into()),
            State::GitBlob(state) => Digest::GitBlob(state.finalize().into()),
        }
    }
}

fn from_hex<const N: usize>(digits: &str) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    hex::decode_to_slice(digits, &mut bytes).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_agree_with_git_and_sha256sum() {
        for hex in [
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
        ] {
            let digest = Digest::parse(hex).unwrap();
            assert!(digest.matches(b"hello\n") && !digest.matches(b"hello!"));
            assert_eq!(digest.to_string(), hex);
        }
        assert_eq!(Digest::parse(&"*".repeat(64)), None);
    }
}
