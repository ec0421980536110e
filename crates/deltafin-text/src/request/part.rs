//! What a message's content is made of.

use crate::Image;

/// A model can ask a tool for a picture itself, so refusing one would end its conversation.
const LEFT_OUT: &str = "[Left out: this model can read only text.]";

/// Text or an image, in its place among the others.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// K3 encodes each text on its own.
    Text(String),
    /// An image.
    Image(Image),
}

impl Part {
    /// What a model without a vision tower is shown.
    pub(crate) fn text(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Image(_) => LEFT_OUT,
        }
    }
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Part {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Image> for Part {
    fn from(image: Image) -> Self {
        Self::Image(image)
    }
}
