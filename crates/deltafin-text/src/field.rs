//! A value of a request and where it stands, so that every error names it, as in `messages[2].content`.

use std::borrow::Cow;
use std::fmt::Display;

use crate::json::{Json, Kind};
use crate::request::excerpt;
use crate::{Error, Image, Result};

/// K3's format repeats a call's name in each of its results.
const MAX_NAME_BYTES: usize = 256;

/// A value, and its path.
#[derive(Clone)]
pub struct Field<'a> {
    /// Empty for the request itself.
    path: String,
    /// The value.
    pub value: Json<'a>,
}

impl<'a> Field<'a> {
    /// `value`, which stands at `path`.
    pub fn new(path: impl Into<String>, value: Json<'a>) -> Self {
        Self { path: path.into(), value }
    }

    /// Where it stands.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The image of this part, whose `image_url` is a `data:` URL or an object with one as its `url`.
    pub fn image_url(&self) -> Result<Image> {
        let url = match self.get("image_url")? {
            Some(url) if url.value.kind() == Kind::Object => url.require("url")?,
            Some(url) => url,
            None => return Err(Image::not_data(&self.path)),
        };
        Image::from_data_url(&self.path, &url.text()?)
    }

    /// The error for this part, whose `type` is none of those that are `wanted`.
    pub fn unknown_part(&self, wanted: &str) -> Error {
        match self.require("type") {
            Ok(kind) if kind.text().is_ok_and(|name| name.contains("video")) => {
                self.error("is a video, which no model here can read; send stills as images")
            }
            Ok(kind) => kind.expected(wanted),
            Err(error) => error,
        }
    }

    /// `problem` continues a sentence that starts with the field's path.
    pub fn error(&self, problem: impl Display) -> Error {
        let subject = if self.path.is_empty() { "the request" } else { &self.path };
        Error::request(format!("{subject} {problem}"))
    }

    /// The error for a value that is not what is `wanted`.
    pub fn expected(&self, wanted: &str) -> Error {
        match self.value.text() {
            Some(text) => self.error(format!("is {}; it must be {wanted}", excerpt(&text))),
            None => {
                self.error(format!("is a JSON {}; it must be {wanted}", self.value.kind().name()))
            }
        }
    }

    /// Its value, which must be an object.
    pub fn object(&self) -> Result<Json<'a>> {
        match self.value.kind() {
            Kind::Object => Ok(self.value),
            _ => Err(self.expected("an object")),
        }
    }

    /// A member of this object. Null counts as absent.
    pub fn get(&self, key: &str) -> Result<Option<Self>> {
        let dot = if self.path.is_empty() { "" } else { "." };
        let field = |value| Self { path: format!("{}{dot}{key}", self.path), value };
        Ok(self.object()?.get(key).map(field))
    }

    /// A member that must be there.
    pub fn require(&self, key: &str) -> Result<Self> {
        self.get(key)?.ok_or_else(|| self.error(format!("has no `{key}`; add that field")))
    }

    /// Its value, which must be a string.
    pub fn text(&self) -> Result<Cow<'a, str>> {
        self.value.text().ok_or_else(|| self.expected("a string"))
    }

    /// Its text, which is the name of a tool.
    pub fn name(&self) -> Result<Cow<'a, str>> {
        match self.text()? {
            name if name.len() <= MAX_NAME_BYTES => Ok(name),
            _ => Err(self.error(format!("is longer than {MAX_NAME_BYTES} bytes; shorten it"))),
        }
    }

    /// The `name` of this declaration of a tool.
    pub fn declared_name(&self) -> Result<Cow<'a, str>> {
        let field = self.require("name")?;
        match field.name()? {
            name if name.is_empty() => Err(field.error("is empty; give the tool a name")),
            name => Ok(name),
        }
    }

    /// Its value, which must be true or false.
    pub fn flag(&self) -> Result<bool> {
        self.value.source().parse().map_err(|_| self.expected("true or false"))
    }

    /// Whether this object has the member `key`, and it is true.
    pub fn is_set(&self, key: &str) -> Result<bool> {
        self.get(key)?.map_or(Ok(false), |field| field.flag())
    }

    /// The items of its value, which must be an array.
    pub fn items(&self) -> Result<impl Iterator<Item = Self>> {
        if self.value.kind() != Kind::Array {
            return Err(self.expected("an array"));
        }
        let field = |(index, value)| Self { path: format!("{}[{index}]", self.path), value };
        Ok(self.value.items().enumerate().map(field))
    }

    /// The first of these members that is a string with something in it.
    pub fn first_text(&self, keys: &[&str]) -> Result<Option<String>> {
        for key in keys {
            if let Some(field) = self.get(key)?
                && let text = field.text()?
                && !text.is_empty()
            {
                return Ok(Some(text.into_owned()));
            }
        }
        Ok(None)
    }
}
