//! Runs Kimi K3, with its experts streamed from disk, inside your program.
//!
//! ```
//! use deltafin_model::text::{ChatRequest, Message};
//! use deltafin_model::{Model, Settings};
//!
//! # let dir = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny-k3");
//! let model = Model::open(dir)?;
//! let tokenizer = model.tokenizer()?;
//! let prompt = tokenizer.encode_chat(&ChatRequest::new(vec![Message::user("Why is the sea blue?")]))?;
//! let (mut session, mut parser) = (model.session(), tokenizer.parser(&prompt));
//! for token in session.generate(&prompt.ids, &Settings::default().max_new(64))? {
//!     parser.push(token?).iter().for_each(|event| println!("{event:?}"));
//! }
//! # assert!(!parser.finish().1.reasoning.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Session`] generates text and reuses what it has computed. Below it, a [`Pass`] runs any rows
//! of any [`Sequence`]s a layer at a time. The same request always gives the same bits.

mod answer;
mod batch;
mod builder;
mod card_cache;
mod catalog;
mod companion;
mod config;
mod conveyor;
mod costs;
mod device;
mod dspark;
mod error;
mod experts;
mod graph;
mod k3;
mod ledger;
mod model;
mod pass;
mod plan;
mod sampling;
mod sequence;
mod session;
mod snapshot;
mod spine;
mod stats;
mod taps;
mod transformer;

pub use answer::{LayerRoutes, StopReason};
pub use builder::{Builder, Spine};
pub use companion::Companion;
pub use deltafin_text as text;
pub use device::Device;
pub use dspark::{DSpark, DSparkCache};
pub use error::{Error, Result};
pub use model::{Family, Model};
pub use pass::{Feed, Output, Pass};
pub use plan::{CardPlan, Plan};
pub use sampling::Settings;
pub use sequence::Sequence;
pub use session::{Generation, Session, Step};
pub use stats::{DriveStats, Stats, Times};
pub use taps::Taps;

/// For Deltafin's own crates. Like every item that the documentation hides, it may change in any
/// release.
#[doc(hidden)]
pub mod internal {
    pub use deltafin_kernels::Saved;

    pub use crate::answer::Answer;
    pub use crate::ledger::Lease;
    pub use crate::snapshot::{PAGE, StateBytes};
}
