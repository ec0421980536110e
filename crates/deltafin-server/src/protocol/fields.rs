//! The members of a JSON object, each read only when it is asked for. Errors name the member.

use std::ops::RangeInclusive;

use deltafin_model::text::internal::Field;
use deltafin_model::text::json::{Json, Kind, Members};
use serde::Deserialize;

use crate::core::error::{ApiError, excerpt};

pub(crate) struct Fields<'a> {
    /// Such as `stream_options.`, or nothing for the request itself.
    prefix: String,
    /// The whole request.
    root: Json<'a>,
    members: Members<'a>,
}

impl<'a> Fields<'a> {
    pub(crate) fn parse(text: &'a str) -> Result<Self, ApiError> {
        if !text.trim_start().starts_with('{') {
            return Err(ApiError::invalid("the body is not a JSON object; send one"));
        }
        let json = Json::parse(text).map_err(|error| {
            ApiError::invalid(format!("the body is not valid JSON ({error}); send one JSON object"))
        })?;
        Ok(Self { prefix: String::new(), root: json, members: json.members() })
    }

    /// Names and source texts, sorted by name.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.members.iter().map(|(name, value)| (name, value.source()))
    }

    /// A member. Null counts as absent.
    pub(crate) fn json(&self, name: &str) -> Option<Json<'a>> {
        self.members.get(name).filter(|value| value.kind() != Kind::Null)
    }

    /// The same with its path, for reading further into it.
    pub(crate) fn field(&self, name: &str) -> Option<Field<'a>> {
        Some(Field::new(format!("{}{name}", self.prefix), self.json(name)?))
    }

    pub(crate) fn root(&self) -> Field<'a> {
        Field::new("", self.root)
    }

    /// A member as source text.
    pub(crate) fn source(&self, name: &str) -> Option<&'a str> {
        self.json(name).map(Json::source)
    }

    pub(crate) fn refuse(&self, name: &str, problem: &str) -> ApiError {
        ApiError::field(&format!("{}{}", self.prefix, excerpt(name)), problem)
    }

    pub(crate) fn expected(&self, name: &str, wanted: &str) -> ApiError {
        let found = self.source(name).map_or("missing".into(), excerpt);
        self.refuse(name, &format!("is {found}; it must be {wanted}"))
    }

    pub(crate) fn get<T: Deserialize<'a>>(
        &self,
        name: &str,
        wanted: &str,
    ) -> Result<Option<T>, ApiError> {
        let value = self.source(name).map(serde_json::from_str).transpose();
        value.map_err(|_| self.expected(name, wanted))
    }

    /// An absent object has no members.
    pub(crate) fn object(&self, name: &str) -> Result<Self, ApiError> {
        let members = match self.json(name) {
            Some(json) if json.kind() != Kind::Object => {
                return Err(self.expected(name, "an object"));
            }
            json => json.map(Json::members).unwrap_or_default(),
        };
        Ok(Self { prefix: format!("{}{name}.", self.prefix), root: self.root, members })
    }

    pub(crate) fn flag(&self, name: &str) -> Result<bool, ApiError> {
        Ok(self.get(name, "true or false")?.unwrap_or(false))
    }

    pub(crate) fn number(
        &self,
        name: &str,
        range: RangeInclusive<f32>,
    ) -> Result<Option<f32>, ApiError> {
        let wanted = format!("a number from {} to {}", range.start(), range.end());
        match self.get(name, &wanted)? {
            Some(number) if !range.contains(&number) => Err(self.expected(name, &wanted)),
            number => Ok(number),
        }
    }

    /// A [count](Self::count) for which local servers' clients send -1 to mean no limit.
    pub(crate) fn limit(&self, name: &str, least: usize) -> Result<Option<usize>, ApiError> {
        match self.source(name) {
            Some("-1") => Ok(Some(usize::MAX)),
            _ => self.count(name, least..=usize::MAX),
        }
    }

    /// A whole number, however it is spelled. One that is too large for `usize` saturates.
    pub(crate) fn count(
        &self,
        name: &str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>, ApiError> {
        let wanted = match *range.end() {
            usize::MAX => format!("a whole number, {} or more", range.start()),
            end => format!("a whole number from {} to {end}", range.start()),
        };
        match self.get::<f64>(name, &wanted)? {
            None => Ok(None),
            Some(n) if n >= 0.0 && n.fract() == 0.0 && range.contains(&(n as usize)) => {
                Ok(Some(n as usize))
            }
            Some(_) => Err(self.expected(name, &wanted)),
        }
    }
}
