//! A graph names its weights here. Small ones are read at once. Matrices are only checked and
//! listed, so that memory can be planned before any is loaded.

use std::collections::HashSet;

use deltafin_storage::{Table, Weights};

use super::config::ConfigFile;
use crate::Result;
use crate::memory::MatrixEntry;

/// A matrix of the spine, by its place in the catalog.
#[derive(Clone, Copy)]
pub(crate) struct Linear(pub(crate) usize);

pub(crate) struct Catalog {
    pub(crate) weights: Weights,
    /// In the order of their layers.
    pub(crate) entries: Vec<MatrixEntry>,
    pub(crate) vector_bytes: u64,
    /// The tensors that the graph has named.
    claimed: HashSet<String>,
    layer: usize,
}

impl Catalog {
    pub(crate) fn new(weights: Weights) -> Self {
        Self { weights, entries: Vec::new(), vector_bytes: 0, claimed: HashSet::new(), layer: 0 }
    }

    /// Builds each layer in turn. What is named afterwards belongs to the head.
    pub(crate) fn layers<T>(
        &mut self,
        count: usize,
        new: impl Fn(&mut Self, usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        let layer = |index| {
            let layer = new(self, index);
            self.layer += 1;
            layer
        };
        (0..count).map(layer).collect()
    }

    /// Refuses weights with a tensor that the graph has not named, since without it the text would
    /// be fluent and wrong. `is_unused` tells the tensors that take no part in the result.
    pub(crate) fn refuse_unclaimed(
        &self,
        config: &ConfigFile,
        is_unused: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let mut names = self.weights.names();
        names.retain(|name| !self.claimed.contains(*name) && !is_unused(name));
        let further_layer = format!("layers.{}.input_layernorm.weight", self.layer);
        if names.iter().any(|name| name.ends_with(&further_layer)) {
            return Err(
                config.refuse(format!("the weights have more layers than its {}", self.layer))
            );
        }
        match names.first() {
            None => Ok(()),
            Some(name) => Err(config.refuse(format!(
                "the weights have {} tensors that such a model does not have, such as {name:?}",
                names.len()
            ))),
        }
    }

    pub(crate) fn linear(&mut self, name: &str, rows: usize, cols: usize) -> Result<Linear> {
        let name = format!("{name}.weight");
        self.weights.check_matrix(&name, rows, cols)?;
        self.claimed.insert(name.clone());
        self.entries.push(MatrixEntry {
            name,
            rows,
            cols,
            layer: self.layer,
            pinned: false,
            by_head: false,
            as_released: false,
        });
        Ok(Linear(self.entries.len() - 1))
    }

    /// A matrix that stays in memory, so that a prefetch can use it ahead of its layer.
    pub(crate) fn router(&mut self, name: &str, rows: usize, cols: usize) -> Result<Linear> {
        let linear = self.linear(name, rows, cols)?;
        self.entries[linear.0].pinned = true;
        Ok(linear)
    }

    /// A matrix that stays in memory, and in BF16 even under an int8 spine.
    pub(crate) fn released(&mut self, name: &str, rows: usize, cols: usize) -> Result<Linear> {
        let linear = self.linear(name, rows, cols)?;
        let entry = &mut self.entries[linear.0];
        (entry.pinned, entry.as_released) = (true, true);
        Ok(linear)
    }

    /// A matrix in which each attention head has its own rows.
    pub(crate) fn by_head(&mut self, name: &str, rows: usize, cols: usize) -> Result<Linear> {
        let linear = self.linear(name, rows, cols)?;
        self.entries[linear.0].by_head = true;
        Ok(linear)
    }

    pub(crate) fn table(&mut self, name: &str, rows: usize, cols: usize) -> Result<Table> {
        let name = format!("{name}.weight");
        let table = self.weights.table(&name, rows, cols)?;
        self.claimed.insert(name);
        Ok(table)
    }

    pub(crate) fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let values = self.weights.vector(name, shape)?;
        self.claimed.insert(name.to_owned());
        self.vector_bytes += size_of_val(&values[..]) as u64;
        Ok(values)
    }

    /// The first `len` values of a vector that may be padded.
    pub(crate) fn vector_prefix(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let padded = self.weights.shape(name)?.first().map_or(len, |&stored| stored.max(len));
        Ok(self.vector(name, &[padded])?[..len].to_vec())
    }
}
