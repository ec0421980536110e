//! An arm is one named way of running: some variables, and some flags.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail};
use serde::Serialize;

#[derive(clap::Args)]
pub(super) struct ArmArgs {
    /// Settings to compare: variables, then flags of `run`, as in 'cold=--expert-cache 0'
    #[arg(long, value_name = "NAME=SETTINGS")]
    arm: Vec<String>,

    /// Arms without names, as in 'K3_GEMV_THREADS=4'
    #[arg(long, visible_alias = "config", value_name = "SETTINGS", num_args = 1..)]
    configs: Vec<String>,

    /// A name for each of --configs
    #[arg(long, visible_alias = "name", value_name = "NAME", num_args = 1..)]
    names: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Arm {
    pub(super) name: String,
    pub(super) variables: BTreeMap<String, String>,
    pub(super) flags: Vec<String>,
}

impl ArmArgs {
    pub(super) fn resolve(&self) -> Result<Vec<Arm>> {
        let mut arms = Vec::new();
        for arm in &self.arm {
            let named = arm.split_once('=').filter(|(name, _)| !name.is_empty());
            let (name, settings) = named
                .with_context(|| format!("the arm {arm:?} has no name; write NAME=SETTINGS"))?;
            arms.push(Arm::new(name.into(), settings)?);
        }
        if !self.names.is_empty() && self.names.len() != self.configs.len().max(1) {
            bail!(
                "there are {} --names for {} --configs; give one for each",
                self.names.len(),
                self.configs.len()
            );
        }
        for (index, settings) in self.configs.iter().enumerate() {
            let name =
                self.names.get(index).cloned().unwrap_or_else(|| format!("config{}", index + 1));
            arms.push(Arm::new(name, settings)?);
        }
        if arms.is_empty() {
            arms.push(Arm::new(self.names.first().map_or("default", |name| name).into(), "")?);
        }
        let mut seen = HashSet::new();
        if let Some(arm) = arms.iter().find(|arm| !seen.insert(&arm.name)) {
            bail!("two arms are called {:?}; give each its own name", arm.name);
        }
        Ok(arms)
    }
}

impl Arm {
    /// `settings` is split into words as a shell would, but no shell runs and nothing is expanded.
    fn new(name: String, settings: &str) -> Result<Self> {
        let mut words = shlex::split(settings)
            .with_context(|| format!("the arm {name:?} has an unfinished quotation; close it"))?;
        let flags = words
            .split_off(words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len()));
        let variable = |word: &String| match word.split_once('=') {
            Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
            _ => bail!(
                "{word:?} in the arm {name:?} is not a setting; write VARIABLE=value or --flag"
            ),
        };
        let variables = words.iter().map(variable).collect::<Result<_>>()?;
        Ok(Self { name, variables, flags })
    }

    pub(super) fn names_a_model(&self) -> bool {
        self.variables.contains_key("DELTAFIN_ROOT")
            || self.flags.iter().any(|flag| flag.starts_with("--model"))
    }
}
