//! Telling apart the releases that have K3's names for their files and tensors.

use std::path::Path;

use serde_json::Value;

use crate::files::read_bounded;
use crate::spec::MAX_CONFIG_BYTES;
use crate::{Error, Result, meta_dir};

/// Whether the model in `dir` is a Kimi K3.1, if its `config.json` can be read. Its `dsa_config` decides,
/// since people change its `model_type` to get it into engines for K3.
pub fn is_kimi_k31(dir: &Path) -> Option<bool> {
    Some(!config_in(&meta_dir(dir).ok()?)?["text_config"]["dsa_config"].is_null())
}

pub(crate) fn config_in(meta_dir: &Path) -> Option<Value> {
    let bytes = read_bounded(&meta_dir.join("config.json"), MAX_CONFIG_BYTES).ok()?;
    serde_json::from_str(&deltafin_sys::text::decode(&bytes).ok()?).ok()
}

/// Whether a tensor is part of an indexer, which is all that K3.1 has and K3 lacks.
pub(crate) fn is_indexers(name: &str) -> bool {
    name.contains(".self_attn.indexer.")
}

/// Refuses NVIDIA's NVFP4 copies. `path` names the configuration in the error.
pub(crate) fn refuse_nvfp4(path: &Path, config: &Value) -> Result<()> {
    for section in [config, &config["text_config"]] {
        let method = &section["quantization_config"]["quant_method"];
        if method.as_str().is_some_and(|method| method.starts_with("modelopt")) {
            return Err(Error::Invalid(format!(
                "{} has the quant_method {method} of an NVFP4 copy, which Deltafin does not run; \
                 use the weights as they were released",
                path.display()
            )));
        }
    }
    Ok(())
}
