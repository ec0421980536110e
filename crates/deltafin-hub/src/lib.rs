//! Checked, resumable downloads from a Hugging Face hub.
//!
//! A [`Hub`] resolves a revision to a [`Repo`] at one commit. A `Repo` lists its files, reads byte
//! ranges and downloads whole files. Cut connections, stalls and busy servers are retried from the
//! byte that was reached. This crate knows nothing of tensors.
//!
//! ```no_run
//! use deltafin_hub::{Cache, Hub, STARTER};
//!
//! let cache = Cache::new("/home/me/.cache/huggingface/hub");
//! let hub = Hub::builder().token(cache.token()).build()?;
//! let folder = cache.fetch(&hub, &STARTER, &mut |done, total| eprint!("\r{done} of {total}"))?;
//! # Ok::<(), deltafin_hub::Error>(())
//! ```
//!
//! The system's conventions for trusted certificates (`SSL_CERT_FILE`) and proxies (`HTTPS_PROXY`)
//! apply. Everything else is the caller's to pass in.

#[cfg(feature = "client")]
mod client;
mod digest;
mod error;
mod file;
mod pinned;
mod space;

#[cfg(feature = "client")]
pub use client::{Cache, Hub, HubBuilder, RangeReader, Repo};
pub use digest::{Digest, Hasher};
pub use error::{Error, Result};
pub use file::RemoteFile;
pub use pinned::{DSPARK, KIMI_K3, KIMI_K31, Pinned, QWEN3_LARGE, QWEN3_SMALL, SMOLLM2, STARTER};
pub use space::check_space;
