//! A session with drafters.

use std::ops::{Deref, DerefMut};

use deltafin_model::Model;

use crate::{Drafters, Speculation};

/// A [`deltafin_model::Session`] that decodes speculatively, and is used in just the same way. What it
/// learns about its drafters lasts from one answer to the next.
pub struct Session(deltafin_model::Session);

impl Session {
    /// Starts a conversation. With no drafters it decodes plainly.
    pub fn new(model: &Model, drafters: Drafters) -> Self {
        Self(model.session_with(Box::new(Speculation::new(drafters))))
    }
}

impl Deref for Session {
    type Target = deltafin_model::Session;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
