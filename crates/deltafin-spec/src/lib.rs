//! Speculative decoding: draft the next tokens cheaply, and verify them all in one pass over the model.
//!
//! A draft token is accepted only if it is the token that the model chooses anyway, so the ids and the logits
//! are those of plain decoding, bit for bit, greedy or sampled.
//!
//! ```
//! use deltafin_model::{Model, Settings};
//! use deltafin_spec::{ContextDrafter, Drafters, Session};
//!
//! # let dir = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny-k3");
//! let model = Model::open(dir)?;
//! let (prompt, settings) = ([1, 2, 3, 1, 2], Settings::default().max_new(8));
//! let mut session = Session::new(&model, Drafters::default().with(ContextDrafter::default()));
//! let drafted: Vec<u32> = session.generate(&prompt, &settings)?.collect::<Result<_, _>>()?;
//! let plain: Vec<u32> = model.session().generate(&prompt, &settings)?.collect::<Result<_, _>>()?;
//! assert_eq!(drafted, plain);
//! # Ok::<(), deltafin_model::Error>(())
//! ```
//!
//! Each extra row of a pass costs expert reads, so a poor draft loses time. [`Drafters`] picks the
//! [`Drafter`] and the length for each round, from how often each has been right and from the
//! [`PassCosts`] measured so far. [`Session`] runs that loop for one sequence, and
//! `deltafin-engine` for many.

mod acceptance;
mod context;
mod costs;
mod drafter;
mod drafters;
mod dspark;
mod installed;
mod length;
mod session;
mod speculation;
mod text;

pub use context::ContextDrafter;
pub use costs::PassCosts;
pub use drafter::{DraftRequest, DraftToken, Drafter, DrafterState, Effort};
pub use drafters::{Draft, Drafters, MAX_DRAFT};
pub use dspark::DSparkDrafter;
pub use installed::{DrafterKind, DrafterWeights};
pub use length::DraftLength;
pub use session::Session;
#[doc(hidden)]
pub use speculation::Speculation;
pub use text::TextDrafter;
