//! Images in a conversation, from the bytes of a file to the canvas that the vision tower reads.

mod canvas;
mod container;
mod file;
mod limits;
mod placed;
mod resample;

use std::fmt::{self, Display};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};

pub use self::canvas::{Canvas, ScaledImage};
pub use self::limits::ImageLimits;
pub(crate) use self::placed::Digests;
pub use self::placed::PromptImage;
use crate::{Error, Result};

/// A PNG, JPEG, WebP or GIF file, of which only the first frame counts. Clones are cheap.
#[derive(Clone, PartialEq, Eq)]
pub struct Image(Arc<File>);

#[derive(PartialEq, Eq)]
struct File {
    name: Box<str>,
    bytes: Box<[u8]>,
}

impl Image {
    /// The most bytes in a file.
    pub const MAX_BYTES: usize = 64 << 20;
    /// The most pixels in an image: 8,192 by 8,192.
    pub const MAX_PIXELS: usize = 1 << 26;
    /// The most pixels in all the images of one prompt, since small files can take long to decode.
    pub const MAX_PROMPT_PIXELS: usize = 1 << 32;
    /// The most pixels on one side.
    pub const MAX_SIDE: usize = 1 << 17;

    /// Takes the bytes of a file, which alone tell its format. They are checked when a prompt is made.
    /// Errors then start with `name`, which the model does not see.
    pub fn new(name: impl Into<String>, bytes: Vec<u8>) -> Self {
        Self(Arc::new(File { name: name.into().into(), bytes: bytes.into() }))
    }

    /// The same from a `data:` URL. Any other URL is refused, and nothing is opened or fetched.
    pub fn from_data_url(name: &str, url: &str) -> Result<Self> {
        let is_data = |head: &str| head.starts_with("data:") && head.ends_with(";base64");
        match url.split_once(',') {
            Some((head, data)) if is_data(&head.to_ascii_lowercase()) => {
                Self::from_base64(name, data)
            }
            _ => Err(Self::not_data(name)),
        }
    }

    /// The same from base64, which may be broken into lines.
    pub fn from_base64(name: &str, data: &str) -> Result<Self> {
        let mut symbols = data.as_bytes().to_vec();
        symbols.retain(|byte| !byte.is_ascii_whitespace());
        match STANDARD_PAD_INDIFFERENT.decode(symbols) {
            Ok(bytes) => Ok(Self::new(name, bytes)),
            Err(_) => Err(Error::request(format!(
                "{name} is an image whose data is not base64; encode the whole file again"
            ))),
        }
    }

    /// The error for an image that a request only points to.
    #[doc(hidden)]
    pub fn not_data(name: &str) -> Error {
        Error::request(format!(
            "{name} is an image that is not given as data, and no URL is fetched or file opened; \
             send its bytes in base64, in a URL as in data:image/png;base64,..."
        ))
    }

    /// The file as a `data:` URL.
    pub fn to_data_url(&self) -> String {
        format!("data:{};base64,{}", file::media_type(self.bytes()), STANDARD.encode(self.bytes()))
    }

    /// What errors call it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its width and height when upright. This checks the file's structure and the limits, and decodes
    /// no pixel.
    pub fn size(&self) -> Result<[usize; 2]> {
        Ok(file::header(self)?.size)
    }

    fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// `problem` continues a sentence that starts with its name.
    pub(crate) fn error(&self, problem: impl Display) -> Error {
        Error::request(format!("{} {problem}", self.name()))
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Image({:?}, {} bytes)", self.name(), self.bytes().len())
    }
}
