//! Projects a model's speed on drives that are not at hand. Its figures are not measurements.
//!
//! The real placement, scheduler, cache policy and prefetch run in virtual time, on
//! [generated](Routes::generate) routes or on a [router trace](Routes::from_trace). Drives are
//! ideal, and compute takes the time that it is said to.
//!
//! ```
//! use deltafin_storage::ExpertSpec;
//! use deltafin_storage::projection::{Rig, Routes, project};
//!
//! let spec = ExpertSpec::k3(1..5, 896, 3584, 3072);
//! let routes = Routes::generate(&spec, 16, 128, 64)?;
//! let rig = Rig::new(&[13.6e9, 7.1e9]).cache_bytes(2 << 30);
//! println!("projected: {:.1} tokens a second", project(&routes, &rig)?.decode_tokens_per_second);
//! # Ok::<(), deltafin_storage::Error>(())
//! ```

mod generate;
mod machine;
mod prompt;
#[cfg(test)]
mod replay;
mod rig;
mod routes;
mod run;
#[cfg(test)]
mod tests;

pub use prompt::{PromptPass, project_prompt};
pub use rig::{Compute, Drafts, Rig};
pub use routes::Routes;
pub use run::Figures;

use self::machine::Virtual;
use crate::Result;

/// Projects the routes on a store that is spread over the rig's drives, from a cold cache.
pub fn project(routes: &Routes, rig: &Rig) -> Result<Figures> {
    rig.check()?;
    run::run(&mut Virtual::new(&routes.spec, rig)?, routes, rig)
}
