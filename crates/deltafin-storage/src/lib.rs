//! Where Deltafin's weights lie, and the expert cache.
//!
//! [`Weights`] opens a model in any layout. The *spine*, which every token needs, is loaded by
//! name. The routed experts are read on demand, through the [`cache`].
//!
//! Apart from the types that `deltafin-model` names, this crate is internal and may change.

mod blob;
mod borrowed;
pub mod cache;
mod checkpoint;
mod chores;
mod error;
mod fingerprint;
pub mod install;
mod int8;
mod inventory;
mod layout;
pub mod memory;
pub mod projection;
mod rates;
mod reader;
pub mod sidecar;
mod spec;
mod spine;
pub mod store;
mod tensor;
#[cfg(test)]
mod testing;
mod trace;
mod upstream;
mod weights;
mod zeros;

use checkpoint::header::MAX_HEADER_BYTES;
pub use checkpoint::snapshots::{complete_snapshot, model_folder};
pub use chores::free_space;
pub use error::{Error, Result};
use inventory::{Contents, Inventory, Shard};
pub use spec::ExpertSpec;
pub use spine::{Bytes, Encoding, SpineMatrix, Table};
use tensor::{Dtype, ShardRange, TensorInfo};
pub use upstream::Upstream;
pub use weights::{OpenOptions, Weights, meta_dir};
