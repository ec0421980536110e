//! Why a server could not start.

use std::{io, net::IpAddr};

/// Why a server could not start. Each message is complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("cannot listen on {host} port {port}: {cause}; choose another host or port")]
    Bind { host: String, port: u16, cause: io::Error },

    #[error(
        "other machines can reach {0}; set an API key, or waive it to let anyone use the model"
    )]
    KeyRequired(IpAddr),

    #[error("the API key cannot be sent in a header; use printable ASCII without spaces")]
    BadKey,

    #[error(transparent)]
    Model(#[from] deltafin_model::Error),

    #[error("cannot start the server: {0}; check the limits on threads and open files")]
    System(io::Error),
}
