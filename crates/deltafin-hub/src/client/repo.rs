//! A repository at one commit, and the list of its files.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::address;
use super::retry::Failure;
use super::{describe, network, text};
use crate::{Digest, Error, Hub, RemoteFile, Result};

const MAX_ANSWER_BYTES: u64 = 32 << 20;
const MAX_PAGES: usize = 1000;

/// A model repository at one commit, so that its files cannot change between two requests.
#[derive(Debug, Clone)]
pub struct Repo {
    pub(super) hub: Hub,
    id: String,
    commit: String,
    files_url: String,
}

impl Hub {
    /// The repository `id` at `revision`. A branch or tag is resolved on the hub; a full commit id
    /// needs no request.
    pub fn repo(&self, id: &str, revision: &str) -> Result<Repo> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }

        check_id(id)?;
        if matches!(revision, "" | "." | "..") {
            return Err(Error::Invalid(format!(
                "{revision:?} is not a revision; give a branch, a tag or a commit"
            )));
        }
        let commit = if is_commit(revision) {
            revision.to_owned()
        } else {
            let what = format!("{id} at {}", revision.escape_debug());
            let repo = hf_hub::Repo::with_revision(
                id.into(),
                hf_hub::RepoType::Model,
                address::encode(revision),
            );
            let url = usable(&format!("{}/api/{}", self.endpoint(), repo.api_url()))?;
            let (Info { sha }, _) = self.json(&what, &url)?;
            if !is_commit(&sha) {
                return Err(Error::Answer { what, reason: "it names no commit".into() });
            }
            sha
        };
        let commit = commit.to_ascii_lowercase();
        let files_url = match self.mirror_of(id) {
            Some(url) => url.to_owned(),
            None => format!("{}/{id}/resolve/{commit}", self.endpoint()),
        };
        Ok(Repo { hub: self.clone(), id: id.into(), commit, files_url })
    }

    /// A mirror passes on the origin's links, and its users may be unable to reach the origin.
    fn next_page(&self, page: &Url, link: &str) -> Option<Url> {
        match link.find("/api/models/") {
            Some(start) => address::parse(&format!("{}{}", self.endpoint(), &link[start..])),
            None => address::follow(page, link).filter(|next| address::same_origin(next, page)),
        }
    }

    /// One page of JSON, and the address of the next.
    fn json<T: DeserializeOwned>(&self, what: &str, url: &Url) -> Result<(T, Option<Url>)> {
        let once = || {
            let mut response = self.get(what, url, None)?;
            let wrong = |reason| Failure::Wrong(Error::Answer { what: what.into(), reason });
            let next = text(&response, "link").and_then(next_link).map(|to| {
                self.next_page(url, to).ok_or_else(|| wrong("its next page is out of reach".into()))
            });
            let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
            let body = body.map_err(|error| match error {
                ureq::Error::BodyExceedsLimit(_) => wrong("it is larger than 32 MiB".into()),
                error => Failure::Passing(network(what, url, describe(&error)), None),
            })?;
            let value = serde_json::from_slice(&body)
                .map_err(|_| wrong("it is not the JSON that a hub sends".into()))?;
            Ok((value, next.transpose()?))
        };
        let mut backoff = self.backoff();
        loop {
            match once() {
                Ok(page) => return Ok(page),
                Err(failure) => self.wait(&mut backoff, failure)?,
            }
        }
    }
}

impl Repo {
    /// The repository's name, such as `moonshotai/Kimi-K3`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The full commit id.
    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// The files in the repository's top folder, sorted by name.
    pub fn files(&self) -> Result<Vec<RemoteFile>> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
            #[serde(default)]
            size: u64,
            oid: String,
            lfs: Option<Large>,
        }
        #[derive(Deserialize)]
        struct Large {
            oid: String,
        }

        let what = format!("{} at {}", self.id, self.commit);
        let tree = format!("{}/api/models/{}/tree/{}", self.hub.endpoint(), self.id, self.commit);
        let mut url = usable(&tree)?;
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let (entries, next) = self.hub.json::<Vec<Entry>>(&what, &url)?;
            for entry in entries.into_iter().filter(|entry| entry.r#type == "file") {
                // The hub masks a gated repository's hashes from those who may not read it.
                let digest = Digest::parse(&entry.lfs.map_or(entry.oid, |large| large.oid))
                    .ok_or_else(|| Error::Denied { what: what.clone(), status: 403 })?;
                files.push(RemoteFile::new(entry.path, entry.size, digest).map_err(|error| {
                    Error::Answer { what: what.clone(), reason: error.to_string() }
                })?);
            }
            let Some(next) = next else {
                files.sort_by(|a, b| a.name.cmp(&b.name));
                files.dedup();
                return Ok(files);
            };
            url = next;
        }
        Err(Error::Answer { what, reason: format!("its file list passes {MAX_PAGES} pages") })
    }

    pub(super) fn address_of(&self, name: &str) -> Result<Url> {
        usable(&format!("{}/{}", self.files_url, address::encode(name)))
    }

    pub(super) fn describe(&self, name: &str) -> String {
        format!("{name} of {}", self.id)
    }
}

fn usable(url: &str) -> Result<Url> {
    address::parse(url).ok_or_else(|| {
        Error::Invalid(
            "a download address is unusable; check the mirror, the repository and the revision"
                .into(),
        )
    })
}

fn next_link(header: &str) -> Option<&str> {
    let link = header.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('>')?.0)
}

fn is_commit(revision: &str) -> bool {
    matches!(revision.len(), 40 | 64) && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn check_id(id: &str) -> Result<()> {
    let plain = |part: &str| {
        (1..=96).contains(&part.len())
            && !part.starts_with(['.', '-'])
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    if id.split('/').count() <= 2 && id.split('/').all(plain) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{id:?} is not a repository's name; give one like moonshotai/Kimi-K3"
    )))
}
