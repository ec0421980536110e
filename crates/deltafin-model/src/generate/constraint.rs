//! Constrained decoding, which needs the `constraints` feature.

#[cfg(feature = "constraints")]
pub use deltafin_text::Constraint;
use deltafin_text::{ChatRequest, Prompt, Tokenizer};

use crate::Result;

/// What holds the turn that `prompt` opens to the demands of `request`, if it has any.
#[cfg(feature = "constraints")]
pub(crate) fn of(
    tokenizer: &Tokenizer,
    request: &ChatRequest,
    prompt: &Prompt,
) -> Result<Option<Constraint>> {
    Ok(tokenizer.constraint(request, prompt)?)
}

#[cfg(not(feature = "constraints"))]
pub(crate) fn of(_: &Tokenizer, request: &ChatRequest, _: &Prompt) -> Result<Option<Constraint>> {
    if request.restricts_reply() {
        return Err(crate::Error::Invalid(
            "this build cannot guarantee a format or a choice of tool; turn on the `constraints` \
             feature of `deltafin-model`"
                .into(),
        ));
    }
    Ok(None)
}

/// Without the feature, there is no such value.
#[cfg(not(feature = "constraints"))]
pub enum Constraint {}

#[cfg(not(feature = "constraints"))]
impl Constraint {
    pub(crate) fn mask(&mut self, _: &mut [f32]) -> Result<()> {
        match *self {}
    }

    pub(crate) fn push(&mut self, _: u32) -> Result<()> {
        match *self {}
    }
}
