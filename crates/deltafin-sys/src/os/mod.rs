//! The calls that differ between systems. A port provides the same names, which the modules above
//! document.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod linux_memory;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(any(target_os = "macos", test))]
mod macos_reports;
mod unix;

#[cfg(target_os = "macos")]
pub(crate) use self::macos::*;
pub(crate) use self::unix::*;
#[cfg(target_os = "linux")]
pub(crate) use self::{linux::*, linux_memory::*};
