//! Runs Kimi K3, with its experts streamed from disk, inside your program.
//!
//! ```
//! use deltafin_model::text::{ChatRequest, Message};
//! use deltafin_model::{Model, Settings};
//!
//! # let dir = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny-k3");
//! let model = Model::open(dir)?;
//! let request = ChatRequest::new(vec![Message::user("Why is the sea blue?")]);
//! for text in model.session().chat(&request, &Settings::default().max_new(512))? {
//!     print!("{}", text?);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Below that, a session takes and gives token ids:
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
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Session`] generates text and reuses what it has computed. Below it, a [`Pass`] runs any rows
//! of any [`Sequence`]s a layer at a time. The same request always gives the same bits.

// Each folder builds only on those before it: memory, state, arch, exec, generate, draft.
mod arch;
mod builder;
mod device;
mod draft;
mod error;
mod exec;
mod generate;
mod memory;
mod speed;
mod state;

pub use arch::Family;
pub use builder::Builder;
#[cfg(feature = "download")]
pub use deltafin_hub::Hub;
pub use deltafin_kernels::Saved;
pub use deltafin_storage::OpenOptions;
pub use deltafin_text as text;
pub use device::Device;
pub use draft::dspark::{DSpark, DSparkCache};
pub use draft::model::DraftModel;
pub use error::{Error, Result};
pub use exec::feed::Feed;
pub use exec::hidden_states::HiddenStates;
pub use exec::model::Model;
pub use exec::pass::{Output, Pass};
pub use exec::sequence::Sequence;
pub use generate::chat::Chat;
pub use generate::input::Input;
pub use generate::request::{LayerRoutes, StopReason};
pub use generate::sampling::Settings;
pub use generate::session::{Generation, Session, Step};
pub use generate::speculator::{DrafterStats, Round};
pub use generate::stats::{Counters, DriveStats, Stats, Times};
pub use memory::plan::{Plan, Spine};
pub use memory::vram::VramPlan;

/// For Deltafin's own crates. Like every item that the documentation hides, it may change in any
/// release.
#[doc(hidden)]
pub mod internal {
    pub use crate::exec::images::tower::{Tower, TowerPass};
    pub use crate::exec::snapshot::{PAGE, StateBytes};
    pub use crate::generate::constraint::Constraint;
    pub use crate::generate::request::{Chosen, Ending, RequestState};
    pub use crate::generate::speculator::Speculator;
    pub use crate::memory::budget::Lease;
    pub use crate::memory::prompt::{Need, PassSize, Room};
    pub use crate::memory::vram::Vram;
}
