//! Models that are put together from another's tensors, for benchmarks too large for any disk.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use deltafin_cache::ExpertSource;
use deltafin_io::Readers;

use crate::blob::Blob;
use crate::fingerprint::Fingerprint;
use crate::layout::Layout;
use crate::{Contents, Error, ExpertSpec, Result, TensorInfo, Weights};

struct Borrowed {
    lender: Weights,
    aliases: HashMap<String, String>,
    experts: Arc<dyn ExpertSource>,
}

impl Weights {
    /// These weights with other `experts`, and with each key of `aliases` standing for the tensor
    /// that its value names.
    #[must_use]
    pub fn lend(self, aliases: HashMap<String, String>, experts: Arc<dyn ExpertSource>) -> Self {
        Self { layout: Arc::new(Borrowed { lender: self, aliases, experts }) }
    }
}

impl Borrowed {
    fn name<'a>(&'a self, name: &'a str) -> &'a str {
        self.aliases.get(name).map_or(name, String::as_str)
    }
}

impl Layout for Borrowed {
    fn meta_dir(&self) -> &Path {
        self.lender.meta_dir()
    }

    fn readers(&self) -> &Readers {
        self.lender.readers()
    }

    fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.lender.layout.tensor(self.name(name))
    }

    fn names(&self) -> Vec<&str> {
        self.lender.names().into_iter().chain(self.aliases.keys().map(String::as_str)).collect()
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        self.lender.layout.fingerprint(fingerprint)
    }

    fn released(&self, name: &str) -> Result<Blob> {
        self.lender.layout.released(self.name(name))
    }

    fn experts(&self, spec: &ExpertSpec) -> Result<Arc<dyn ExpertSource>> {
        let given = (self.experts.layers(), self.experts.experts(), self.experts.expert_bytes());
        if given != (spec.layers(), spec.experts(), spec.expert_bytes()) {
            return Err(Error::mismatch(
                self.meta_dir(),
                "its experts have another shape".to_owned(),
            ));
        }
        Ok(Arc::clone(&self.experts))
    }

    fn contents(&self, _: &ExpertSpec) -> Result<Contents> {
        Err(Error::Invalid(
            "borrowed weights cannot be packed; pack the model that lent them".into(),
        ))
    }
}
