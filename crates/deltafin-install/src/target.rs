//! What a setup has to do, judging by what its folder holds.

use std::path::{Path, PathBuf};

use deltafin_hub::{Hub, KIMI_K3, KIMI_K31, Repo};
use deltafin_storage::store::{self, Status, StoreOptions};
use deltafin_storage::{Error, Result, Upstream};

use crate::{DrafterFiles, Extent, Setup, SetupOptions};

/// What is to be installed where.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InstallRequest {
    /// The model's folder.
    pub dir: PathBuf,
    /// How a new store is to lie.
    pub store: StoreOptions,
    /// The connections to download over.
    pub workers: usize,
    /// By default the one that the store is from, or else Kimi K3's or K3.1's.
    pub repo: Option<String>,
    /// Whether that default is K3.1's.
    pub is_k31: bool,
    /// By default the store's, the pinned commit of Kimi K3 or K3.1, or else `main`.
    pub revision: Option<String>,
    /// The bytes that the experts of a streamed install may take.
    pub budget: Option<u64>,
    /// By default everything, if it fits.
    pub extent: Option<Extent>,
    /// Whether Kimi K3 is to have DSpark.
    pub dspark: bool,
    /// Whether the model is to have the Qwen3 drafters.
    pub qwen: bool,
}

/// What a folder needs.
#[derive(Debug)]
pub enum Target {
    /// It is an upstream install, which is completed in place.
    Upstream,
    /// It is a whole store that was packed from a checkpoint.
    Complete,
    /// It is a store, or is to become one.
    Store(Source),
}

/// Where a store's weights come from.
#[derive(Debug)]
pub struct Source {
    id: String,
    revision: String,
    /// The commit that the store was begun from.
    begun: Option<String>,
    is_done: bool,
}

impl Source {
    /// Whether the setup needs the hub. One that has been finished and checked does not.
    pub fn needs_hub(&self) -> bool {
        !self.is_done
    }

    /// Whether the model is Kimi K3.
    pub fn is_kimi_k3(&self) -> bool {
        self.id == KIMI_K3.id
    }
}

impl InstallRequest {
    /// Kimi K3 without drafters, or the rest of what `dir` has.
    pub fn new(dir: &Path, workers: usize) -> Self {
        Self {
            dir: dir.to_owned(),
            store: StoreOptions::new(dir),
            workers,
            repo: None,
            is_k31: deltafin_storage::is_kimi_k31(dir) == Some(true),
            revision: None,
            budget: None,
            extent: None,
            dspark: false,
            qwen: false,
        }
    }

    /// Looks at the folder. This uses no network.
    pub fn target(&self) -> Result<Target> {
        let (status, dir) = (store::status(&self.dir).ok(), self.dir.display());
        if status.is_none() && Upstream::is_at(&self.dir) {
            if self.revision.is_some() || self.repo.as_ref().is_some_and(|repo| repo != KIMI_K3.id)
            {
                return Err(Error::Invalid(format!(
                    "{dir} is an upstream install; name another folder for another model"
                )));
            }
            return Ok(Target::Upstream);
        }
        if !store::is_store(&self.dir) && self.dir.join("config.json").exists() {
            return Err(Error::Invalid(format!(
                "{dir} holds a checkpoint already; run it in place, make a store of it with \
                 `deltafin pack`, or name an empty folder"
            )));
        }
        let is_complete =
            |status: &Status| status.finished && status.experts_present == status.experts;
        let origin = status.as_ref().and_then(|status| status.origin.as_ref());
        // A store that was packed from a checkpoint does not say where it is from.
        let is_packed = origin.is_none() && status.as_ref().is_some_and(is_complete);
        if is_packed && self.repo.is_none() && self.revision.is_none() {
            return Ok(Target::Complete);
        }
        let default = if self.is_k31 { KIMI_K31.id } else { KIMI_K3.id };
        let id = self.repo.as_ref().or(origin.map(|origin| &origin.repo)).map_or(default, |id| id);
        let begun = origin.filter(|origin| origin.repo == id).map(|origin| origin.revision.clone());
        let pinned = [KIMI_K3, KIMI_K31].into_iter().find(|model| model.id == id);
        let usual = pinned.map_or("main", |model| model.commit);
        let revision = self.revision.clone().or(begun.clone()).unwrap_or(usual.into());
        let is_done = begun.as_ref() == Some(&revision)
            && status.as_ref().is_some_and(|status| is_complete(status) && status.checked);
        Ok(Target::Store(Source { id: id.into(), revision, begun, is_done }))
    }

    /// Finds the commit of `source`, which must be the one that the store was begun from.
    pub fn resolve(&self, hub: &Hub, source: &Source) -> Result<Repo> {
        let repo = hub.repo(&source.id, &source.revision)?;
        match &source.begun {
            Some(begun) if begun != repo.commit() => Err(Error::Invalid(format!(
                "{} holds {} at {begun}, not at {}; name no revision to go on with that, or name \
                 another folder",
                self.dir.display(),
                source.id,
                repo.commit()
            ))),
            _ => Ok(repo),
        }
    }

    /// Plans the download, with room left for the drafters.
    pub fn plan(&self, repo: &Repo) -> Result<Setup> {
        let drafters = self.drafters(repo.id() == KIMI_K3.id);
        let extra =
            drafters.iter().map(|drafter| drafter.missing_bytes(&drafter.dir(&self.dir))).sum();
        let mut options =
            SetupOptions::new(self.store.clone().reserve(extra)).workers(self.workers);
        if let Some(extent) = self.extent {
            options = options.extent(extent);
        }
        if let Some(budget) = self.budget {
            options = options.disk_budget(budget);
        }
        Setup::new(repo, &options)
    }

    /// The drafters to install. DSpark reads Kimi K3's hidden states, so no other model gets it.
    pub fn drafters(&self, is_kimi_k3: bool) -> Vec<DrafterFiles> {
        let mut drafters = Vec::new();
        if self.dspark && is_kimi_k3 {
            drafters.push(DrafterFiles::DSPARK);
        }
        if self.qwen {
            drafters.extend(DrafterFiles::QWEN);
        }
        drafters
    }

    /// Whether the folder holds the pinned revision of Kimi K3.
    pub fn holds_kimi_k3(&self) -> bool {
        let Ok(meta) = deltafin_storage::meta_dir(&self.dir) else { return false };
        let is_config = |file: &deltafin_hub::RemoteFile| {
            file.name == "config.json" && file.is_intact_at(&meta.join(&file.name))
        };
        KIMI_K3.files().iter().any(is_config)
    }
}
