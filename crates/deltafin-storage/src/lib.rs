//! Where Deltafin's weights lie on disk.
//!
//! [`Weights`] opens a model in any layout: a Hugging Face checkpoint, an upstream install or a
//! [`store`]. The *spine*, which every token needs, is read by name. The routed experts are read on
//! demand by the expert cache. Every byte of either goes through the readers of `deltafin-io`.
//!
//! Apart from the types that `deltafin-model` names, and the [`projection`], this crate serves
//! Deltafin's own crates and may change in any release.

mod blob;
#[cfg(feature = "emulation")]
mod borrowed;
#[allow(missing_docs, reason = "public only to `deltafin-install`")]
mod checkpoint;
#[cfg(feature = "download")]
#[allow(missing_docs, reason = "public only to `deltafin-install`")]
mod download;
pub mod drafter_folders;
mod error;
#[allow(missing_docs, reason = "public only to `deltafin-install`")]
mod expert_reader;
#[allow(missing_docs, reason = "public only to `deltafin-install`")]
mod files;
#[allow(missing_docs, reason = "public only to `deltafin-install`")]
mod fingerprint;
mod int8;
#[allow(missing_docs, reason = "public only to `deltafin-install`")]
mod inventory;
mod layout;
mod options;
mod origin;
#[allow(missing_docs, reason = "public only to `deltafin-install`")]
mod parallel;
pub mod projection;
mod random;
mod rates;
mod release;
mod scale4;
pub mod sidecar;
mod spec;
mod spine;
pub mod store;
pub mod synthetic;
#[allow(missing_docs, reason = "public only to `deltafin-install`")]
mod tensor;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
#[allow(missing_docs, reason = "public only to `deltafin-install`")]
mod trace;
mod upstream;
mod weights;
mod zeros;

pub use checkpoint::snapshots::{complete_snapshot, model_folder};
pub use error::{Error, Result};
pub use files::free_space;
use inventory::{Contents, Inventory, Shard};
pub use options::OpenOptions;
use origin::Downloader;
pub use origin::Origin;
pub use parallel::Progress;
pub use release::{is_kimi_k31, model_config};
pub use spec::ExpertSpec;
pub use spine::{Bytes, Encoding, MatrixSet, SpineMatrix, Table};
use tensor::{Dtype, ShardRange, TensorInfo};
pub use upstream::Upstream;
pub use weights::{Weights, meta_dir};

/// What `deltafin-install` builds on.
#[doc(hidden)]
pub mod internal {
    pub use crate::blob::{Blob, CHUNK, Warned};
    pub use crate::checkpoint::header::MAX_HEADER_BYTES;
    pub use crate::checkpoint::{Checkpoint, shard_names_among};
    #[cfg(feature = "download")]
    pub use crate::download::remote::{Remote, Stream};
    pub use crate::expert_reader::ExpertReader;
    pub use crate::files::{NewFile, file_len, free_space, read_bounded};
    pub use crate::fingerprint::Fingerprint;
    pub use crate::int8::widen;
    pub use crate::inventory::{Contents, Inventory, Shard};
    pub use crate::layout::{InPlace, Int8Blobs, Layout};
    pub use crate::parallel::{Meter, in_parallel, in_parallel_with};
    pub use crate::release::download_note;
    pub use crate::sidecar::Scale4Sums;
    pub use crate::sidecar::int8::verify as verify_int8;
    pub use crate::tensor::{Dtype, ShardRange, TensorInfo};
    pub use crate::trace::Trace;
    pub use crate::weights::Kind;
}
