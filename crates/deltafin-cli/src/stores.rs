//! The stores that this user has, wherever they are, and their names.
//!
//! One outside the data folder is known by a symbolic link there, which is made when it is written or run.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use deltafin_storage::store;

use crate::{location, terminal};

fn links_dir() -> Result<PathBuf> {
    Ok(location::data_dir()?.join("stores-v1"))
}

fn entries(dir: Result<PathBuf>) -> Vec<PathBuf> {
    let entries = dir.ok().and_then(|dir| dir.read_dir().ok()).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Where `setup` puts a repository unless it is told.
pub(crate) fn folder_for(repo: &str) -> Result<PathBuf> {
    Ok(location::data_dir()?.join(repo.replace('/', "--")))
}

/// The repository whose usual folder `dir` is.
fn repo_of(dir: &Path) -> Option<String> {
    let repo = dir.file_name()?.to_str()?.replacen("--", "/", 1);
    (repo.contains('/') && folder_for(&repo).is_ok_and(|usual| usual == dir)).then_some(repo)
}

/// What `--model` would be given for the store in `dir`.
pub(crate) fn name_of(dir: &Path) -> PathBuf {
    repo_of(dir).map_or_else(|| dir.to_owned(), PathBuf::from)
}

/// Notes where a store is. Without the note it only goes unlisted, so a failure is no error.
pub(crate) fn record(dir: &Path) {
    let link = || -> Result<()> {
        let (dir, links) = (dir.canonicalize()?, links_dir()?);
        if store::is_store(&dir)
            && dir.parent() != location::data_dir()?.canonicalize().ok().as_deref()
        {
            deltafin_sys::file::create_private_dir(&links)?;
            deltafin_sys::file::symlink(&dir, links.join(location::digest(&dir)))?;
        }
        Ok(())
    };
    _ = link();
}

/// The links in the data folder that lead to `dir`, which need not exist.
pub(crate) fn links_to(dir: &Path) -> Vec<PathBuf> {
    let mut links = [entries(links_dir()), entries(location::data_dir())].concat();
    links.retain(|link| {
        link.read_link()
            .is_ok_and(|target| target == dir || link.canonicalize().is_ok_and(|real| real == dir))
    });
    links
}

/// Those in the data folder, and then those that were recorded, which may be gone or unplugged.
pub(crate) fn all() -> Vec<PathBuf> {
    let mut dirs = entries(location::data_dir());
    dirs.retain(|dir| store::is_store(dir));
    dirs.extend(entries(links_dir()).iter().filter_map(|link| link.read_link().ok()));
    dirs
}

/// The folder that `name` stands for. Unless there is such a folder, `OWNER/NAME` and `NAME` stand for the
/// store that was installed from that repository.
pub(crate) fn resolve(name: &Path) -> Result<PathBuf> {
    let is_free = name.is_relative() && name.symlink_metadata().is_err();
    let Some(wanted) = name.to_str().filter(|_| is_free) else { return Ok(name.to_owned()) };
    let is_wanted = |repo: &str| {
        let short = repo.rsplit('/').next().unwrap_or(repo);
        repo.eq_ignore_ascii_case(wanted) || short.eq_ignore_ascii_case(wanted)
    };
    let (mut named, mut others) = (Vec::new(), Vec::new());
    for dir in all() {
        if repo_of(&dir).is_some_and(|repo| is_wanted(&repo)) {
            named.push(dir);
        } else if let Ok(Some(origin)) = store::origin(&dir)
            && is_wanted(&origin.repo)
        {
            others.push(dir);
        }
    }
    let mut found = if named.is_empty() { others } else { named };
    if found.len() > 1 {
        let names: Vec<_> = found.iter().map(|dir| terminal::quoted(&name_of(dir))).collect();
        bail!("several models are called {wanted}; name one of {}", names.join(", "));
    }
    Ok(found.pop().unwrap_or(name.to_owned()))
}
