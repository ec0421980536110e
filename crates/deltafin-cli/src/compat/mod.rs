//! The flags and variables of gavamedia/deltafin and its multi-drive fork, in our terms.
//!
//! `docs/guide/upstream.md` has the table. No other module knows a `K3_*` name.

mod flags;
mod variables;

pub(crate) use self::{
    flags::{EngineFlags, WarmFlags},
    variables::{
        dspark_max_context, keep_free, keeps_usage, open_options, turns_off, with_mirror,
        with_variables,
    },
};
