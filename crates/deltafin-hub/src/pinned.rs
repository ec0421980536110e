//! The models whose commits and hashes are built in, so that no hub or mirror can swap them.

use crate::{Digest, RemoteFile};

/// A file's name, length and SHA-256.
type Pin = (&'static str, u64, &'static str);

/// A repository at a fixed commit, with the hashes of the files that we need from it.
#[derive(Debug, Clone, Copy)]
pub struct Pinned {
    /// The repository's name.
    pub id: &'static str,
    /// The full commit id.
    pub commit: &'static str,
    files: &'static [Pin],
}

impl Pinned {
    /// Pins `files`, each a name, a length and a SHA-256 in hexadecimal.
    pub const fn new(id: &'static str, commit: &'static str, files: &'static [Pin]) -> Self {
        Self { id, commit, files }
    }

    /// The pinned files.
    ///
    /// # Panics
    /// If a name or hash given to [`new`](Self::new) is malformed.
    pub fn files(&self) -> Vec<RemoteFile> {
        let file = |&(name, size, hex): &Pin| RemoteFile::new(name, size, Digest::parse(hex)?).ok();
        self.files.iter().map(|pin| file(pin).expect("a well-formed pin")).collect()
    }

    /// The length of all the pinned files together.
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|&(_, size, _)| size).sum()
    }
}

/// The starter: a small mixture-of-experts chat model (2.7 GB, Apache-2.0).
pub const STARTER: Pinned = Pinned::new(
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    &[
        ("config.json", 889, "f1b64813debfabeb9cc20f1a13ed8248da6774fe54e532d19912d4b3f2ab335d"),
        (
            "generation_config.json",
            132,
            "df006c64ad35b18712527cb5130a7a13a4d8a7c5c23653feea59be88e2e2a4ca",
        ),
        (
            "tokenizer_config.json",
            8_072,
            "ab17e0d532ecf47e9d8451939dd81f25dd98c5fba4b6742584549bbf9c1f06b9",
        ),
        (
            "tokenizer.json",
            3_475_806,
            "ed944c0b3d71e2d651a5ba0f8e7b350faff30031c8e3353de70b12b9c1bf5654",
        ),
        (
            "model.safetensors",
            2_669_283_096,
            "ac02591061f1344027a7e7b11dbb4143f75f166c47dc09b742f5de3ab1dde1d1",
        ),
    ],
);

/// Kimi K3's small files. The hashes of its 96 shards come from the hub's list for this commit.
pub const KIMI_K3: Pinned = Pinned::new(
    "moonshotai/Kimi-K3",
    "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721",
    &[
        ("config.json", 7_006, "9710e121a58d03ac92c8d6da287a19541994319afbbe6d6202af001ffd379213"),
        (
            "generation_config.json",
            53,
            "c6648c25e9705af7fba8847e243840d21b5cc63ddeb6297f750a7ddbb6a02836",
        ),
        (
            "tokenizer_config.json",
            3_478,
            "5d0803c94db9cd78763499e0956c95fd5a225c14a727e5a6cf5db3f96f010a6e",
        ),
        (
            "tiktoken.model",
            2_795_286,
            "b6c497a7469b33ced9c38afb1ad6e47f03f5e5dc05f15930799210ec050c5103",
        ),
        ("LICENSE", 3_065, "20c797ce19af0c17de52c6afb144644768a591c521655f5ebf5712c9850f2887"),
    ],
);

/// Kimi K3.1 Pro's small files. The hashes of its shards and its licence come from the hub's list for
/// this commit.
pub const KIMI_K31: Pinned = Pinned::new(
    "moonshotai/Kimi-K3.1-Pro",
    "d9e99b0792a5e93b78ea9bea62a68167e36ddd9e",
    &[
        ("config.json", 7_303, "d95037631e3f23bf527a9f476f25209b231b46853a84877b9c56d5672b8d1202"),
        (
            "generation_config.json",
            53,
            "c6648c25e9705af7fba8847e243840d21b5cc63ddeb6297f750a7ddbb6a02836",
        ),
        (
            "preprocessor_config.json",
            1_011,
            "4be333605990c53a816e586dee9d5dd545afb7a59947c17f8f7ef26b4782668e",
        ),
        (
            "tokenizer_config.json",
            3_448,
            "9fc322181b8ec44236e148916aea4b6c2467b66ded7bfaff0efe623ad750b852",
        ),
        (
            "tiktoken.model",
            2_795_286,
            "b6c497a7469b33ced9c38afb1ad6e47f03f5e5dc05f15930799210ec050c5103",
        ),
    ],
);

/// DSpark, the drafter that reads Kimi K3's hidden states (7.1 GB).
pub const DSPARK: Pinned = Pinned::new(
    "Inferact/Kimi-K3-DSpark",
    "cf6b8244620e7ea4b0651d214f28e89eac75bed6",
    &[
        ("config.json", 1_251, "5a3c2f4f91c965ed93b14de5f12a4e9c17fd98d8c99916ed2deb26ce8702f970"),
        ("LICENSE", 3_065, "20c797ce19af0c17de52c6afb144644768a591c521655f5ebf5712c9850f2887"),
        (
            "model.safetensors",
            7_124_633_450,
            "f9972a636d92a11994cdcfc88fd4c5b5d50d6eb2a89af016031593b8c65c2053",
        ),
    ],
);

const QWEN3_TOKENIZER: Pin = (
    "tokenizer.json",
    7_031_645,
    "c0382117ea329cdf097041132f6d735924b697924d6f6fc3945713e96ce87539",
);
const QWEN3_TOKENIZER_CONFIG: Pin = (
    "tokenizer_config.json",
    9_678,
    "3c04ed3ca964ea2f6b2b5faf0dc4d31aec1cb1e8b4bcf63f402d295046b422b5",
);
const QWEN3_GENERATION_CONFIG: Pin = (
    "generation_config.json",
    138,
    "8c970692323e3ea0e9b8b0a4dca79388d31226e41f83c9fd6014804280ebf6e8",
);
const QWEN3_LICENSE: Pin =
    ("LICENSE", 11_343, "832dd9e00a68dd83b3c3fb9f5588dad7dcf337a0db50f7d9483f310cd292e92e");

/// Qwen3 0.6B Base, a drafter that works through text (1.2 GB).
pub const QWEN3_SMALL: Pinned = Pinned::new(
    "Qwen/Qwen3-0.6B-Base",
    "da87bfb608c14b7cf20ba1ce41287e8de496c0cd",
    &[
        ("config.json", 727, "504a6b58c4271583724e66584b6b7698aea18450209df6b2f7582df0e89cee59"),
        QWEN3_TOKENIZER,
        QWEN3_TOKENIZER_CONFIG,
        QWEN3_GENERATION_CONFIG,
        QWEN3_LICENSE,
        (
            "model.safetensors",
            1_192_135_096,
            "cd2a512003e2f9f3cd3c32a9c3573f820bb28c940f73c57b1ddaa983d9223eba",
        ),
    ],
);

/// Qwen3 1.7B Base, a drafter that works through text (3.4 GB).
pub const QWEN3_LARGE: Pinned = Pinned::new(
    "Qwen/Qwen3-1.7B-Base",
    "ea980cb0a6c2ae4b936e82123acc929f1cec04c1",
    &[
        ("config.json", 727, "1bb33a92c3548fbc68b889b490e810440435253598835bd71dff0396060c12db"),
        QWEN3_TOKENIZER,
        QWEN3_TOKENIZER_CONFIG,
        QWEN3_GENERATION_CONFIG,
        QWEN3_LICENSE,
        (
            "model.safetensors",
            3_441_185_608,
            "6df85b39330e5a425ee36253d0f894e4387e4f0a15b9c53cb467d668e6b3a841",
        ),
    ],
);

/// SmolLM2 135M Instruct, which drafts for the starter through text (270 MB, Apache-2.0).
pub const SMOLLM2: Pinned = Pinned::new(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    &[
        ("config.json", 861, "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a"),
        (
            "generation_config.json",
            132,
            "87b916edaaab66b3899b9d0dd0752727dff6666686da0504d89ae0a6e055a013",
        ),
        (
            "tokenizer_config.json",
            3_764,
            "4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df",
        ),
        (
            "tokenizer.json",
            2_104_556,
            "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
        ),
        (
            "model.safetensors",
            269_060_552,
            "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
        ),
    ],
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_pin_is_a_sha256_at_a_commit() {
        let hub = crate::Hub::builder().endpoint("http://127.0.0.1").build().unwrap();
        for model in [STARTER, KIMI_K3, KIMI_K31, DSPARK, QWEN3_SMALL, QWEN3_LARGE, SMOLLM2] {
            assert!(model.files().iter().all(|file| matches!(file.digest, Digest::Sha256(_))));
            assert!(matches!(Digest::parse(model.commit), Some(Digest::GitBlob(_))));
            assert_eq!(hub.repo(model.id, model.commit).unwrap().commit(), model.commit);
        }
    }
}
