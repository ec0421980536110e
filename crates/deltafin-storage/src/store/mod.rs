//! Deltafin's own layout: checksummed, and spread over any number of drives.
//!
//! | To | Use |
//! |---|---|
//! | make a store from weights on disk | [`Pack`] |
//! | make one from a download | the `deltafin-install` crate |
//! | run one | [`Weights::open`](crate::Weights::open) |
//! | check or repair one | [`verify`] |
//! | change its drives | [`status`], [`rebalance`], [`relocate`] |
//! | delete one | [`Footprint`] |

mod admin;
mod format;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub use admin::rebalance::{Changes, rebalance, relocate};
pub use admin::removal::{Footprint, Share};
pub use admin::verify::{Repair, Report, verify};
pub use format::drive::DriveOptions;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub use format::faults::failing_after;
pub use format::is_store;
pub use format::status::{DriveStatus, Status, status};
#[doc(hidden)]
pub use format::{DOWNLOAD_FOLDER, forget_checks};
pub use read::origin;
pub(crate) use read::{Store, meta_dir};
pub use write::options::StoreOptions;
#[doc(hidden)]
pub use write::pack::MODEL_FILES;
pub use write::pack::Pack;
pub(crate) use write::place::share;
pub use write::plan::StorePlan;
pub(crate) use write::sketch::Sketch;
pub use write::speed::measure_drive;
#[doc(hidden)]
pub use write::{tensor_writer::TensorWriter, writer::StoreWriter};
