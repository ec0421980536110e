//! The folders of the drafters that lie beside Kimi K3, where upstream puts them too.

/// DSpark's.
pub const DSPARK: &str = "k3-draft-dspark";
/// Those of Qwen3 Base, the smaller first.
pub const QWEN: [&str; 2] = ["k3-draft-qwen3-0.6b-base", "k3-draft-qwen3-1.7b-base"];
