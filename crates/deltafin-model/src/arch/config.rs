//! Reading `config.json`, which is untrusted.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Error, Result};

const MAX_BYTES: u64 = 4 << 20;
/// No dimension is larger, so the product of two cannot overflow.
const MAX_DIMENSION: usize = 1 << 24;

/// A JSON file of settings. Keys are paths such as `linear_attn_config.head_dim`.
#[derive(Clone)]
pub(crate) struct ConfigFile {
    path: PathBuf,
    root: Value,
}

impl ConfigFile {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let refuse = |reason: String| Error::Config { path: path.to_owned(), reason };
        let text = deltafin_sys::text::read(path, MAX_BYTES)
            .map_err(|error| refuse(format!("it {error}")))?;
        let root = serde_json::from_str(&text)
            .map_err(|error| refuse(format!("it is not JSON ({error})")))?;
        Ok(Self { path: path.to_owned(), root })
    }

    /// The settings under `key`.
    pub(crate) fn section(&self, key: &str) -> Result<Self> {
        let root =
            self.typed(key, "an object", |value| value.is_object().then(|| value.clone()))?;
        Ok(Self { path: self.path.clone(), root })
    }

    pub(crate) fn refuse(&self, reason: impl Into<String>) -> Error {
        Error::Config { path: self.path.clone(), reason: reason.into() }
    }

    /// `None` where the key is absent or null.
    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        key.split('.')
            .try_fold(&self.root, |value, part| value.get(part))
            .filter(|value| !value.is_null())
    }

    pub(crate) fn within(&self, key: &str, min: usize, max: usize) -> Result<usize> {
        self.typed(key, &format!("a whole number from {min} to {max}"), |value| {
            usize::try_from(value.as_u64()?).ok().filter(|size| (min..=max).contains(size))
        })
    }

    pub(crate) fn size(&self, key: &str) -> Result<usize> {
        self.within(key, 1, MAX_DIMENSION)
    }

    pub(crate) fn number(&self, key: &str) -> Result<f32> {
        self.typed(key, "a number", |value| {
            Some(value.as_f64()? as f32).filter(|number| number.is_finite())
        })
    }

    pub(crate) fn positive(&self, key: &str) -> Result<f32> {
        self.typed(key, "a positive number", |_| {
            self.number(key).ok().filter(|&number| number > 0.0)
        })
    }

    /// A list of whole numbers. One number counts as a list, and an absent key as an empty one.
    pub(crate) fn list(&self, key: &str) -> Result<Vec<u32>> {
        let number = |value: &Value| u32::try_from(value.as_u64()?).ok();
        let Some(value) = self.get(key) else { return Ok(Vec::new()) };
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        self.typed(key, "a list of whole numbers", |_| items.iter().map(number).collect())
    }

    /// Refuses any other value than the one that we implement.
    pub(crate) fn require(&self, key: &str, only: impl Into<Value>) -> Result<()> {
        let only = only.into();
        self.typed(key, &only.to_string(), |value| (*value == only).then_some(()))
    }

    /// As [`Self::require`], for a key whose default is that value.
    pub(crate) fn allow(&self, key: &str, only: impl Into<Value>) -> Result<()> {
        self.get(key).map_or(Ok(()), |_| self.require(key, only))
    }

    /// Refuses a key that is set, and for which `announces_a_part` holds.
    pub(crate) fn refuse_parts(&self, announces_a_part: impl Fn(&str) -> bool) -> Result<()> {
        let mut settings = self.root.as_object().into_iter().flatten();
        match settings.find(|(key, value)| !value.is_null() && announces_a_part(key)) {
            Some((key, _)) => {
                Err(self
                    .refuse(format!("{key:?} announces a part of the model that Deltafin lacks")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn typed<T>(
        &self,
        key: &str,
        wanted: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<T> {
        let value = self.get(key);
        value.and_then(read).ok_or_else(|| {
            let found: String =
                value.map_or("missing".into(), Value::to_string).chars().take(60).collect();
            self.refuse(format!("`{key}` is {found}, and Deltafin supports only {wanted}"))
        })
    }
}
