//! The flags that go with the libraries' errors, which name none themselves.

use deltafin_model::Error as ModelError;

/// Which flags have to do with `error`, if any.
pub(crate) fn flags_for(error: &(dyn std::error::Error + 'static)) -> Option<&'static str> {
    if let Some(error) = error.downcast_ref::<ModelError>() {
        return for_model(error);
    }
    if let Some(error) = error.downcast_ref::<deltafin_storage::Error>() {
        return for_storage(error);
    }
    if let Some(error) = error.downcast_ref::<deltafin_engine::Error>() {
        return match error {
            deltafin_engine::Error::Model(error) => for_model(error),
            deltafin_engine::Error::ContextExceeded { by_memory: true, .. } => Some(CONTEXT),
            _ => None,
        };
    }
    match error.downcast_ref::<deltafin_server::Error>()? {
        deltafin_server::Error::Bind { .. } => Some("see `--host` and `--port`"),
        deltafin_server::Error::KeyRequired(_) => Some("see `--api-key` and `--no-api-key`"),
        _ => None,
    }
}

/// The plan, with the flag that turns its one lossy choice off.
pub(crate) fn with_spine_flag(plan: &deltafin_model::Plan) -> String {
    plan.to_string().replace("(lossy)", "(lossy; `--spine bf16` keeps the released weights)")
}

const CONTEXT: &str = "see `--ram` and `--vram`";

/// For the server's errors, by their codes.
pub(crate) const SERVER: [(&str, &str); 5] = [
    ("request_too_large", "see `--max-request-bytes`"),
    ("server_busy", "see `--queue`"),
    ("context_length_exceeded", CONTEXT),
    ("host_not_allowed", "see `--allow-host`"),
    ("origin_not_allowed", "see `--allow-origin`"),
];

fn for_model(error: &ModelError) -> Option<&'static str> {
    Some(match error {
        ModelError::NoDevice { .. } => "see `--device cpu`",
        ModelError::Vram { .. } => "see `--vram` and `--device cpu`",
        ModelError::GpuFull => "see `--vram`, or `--ram` on a Mac, and `--device cpu`",
        ModelError::ContextExceeded { by_memory: true, .. } => CONTEXT,
        ModelError::Memory { .. } | ModelError::Allocation(_) => "see `--ram`",
        ModelError::Thread(_) => "see `--threads`",
        ModelError::Experts(deltafin_cache::CacheError::Resources(_)) => "see `--expert-cache`",
        ModelError::Storage(error) => return for_storage(error),
        _ => return None,
    })
}

fn for_storage(error: &deltafin_storage::Error) -> Option<&'static str> {
    use deltafin_storage::Error;
    match error {
        Error::SameDisk(_) => Some("see `--allow-same-disk`"),
        Error::TooFewDrives(_) => Some("see `--drive` and `--copies`"),
        Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::OutOfMemory => {
            Some("see `--ram`")
        }
        _ => None,
    }
}
