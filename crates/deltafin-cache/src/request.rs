//! What a pass asks of the cache.

/// An expert among those of all layers: `layer * experts + expert`.
pub type Key = usize;

/// An expert that a pass needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertUse {
    /// Its id within the layer.
    pub expert: usize,
    /// The rows of the pass that are routed to it.
    pub rows: usize,
}

/// The order in which a fetch delivers its experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// Whichever are ready.
    AsReady,
    /// That of the request, and at most half the ring at a time, so that reads go on meanwhile.
    InOrder,
}

/// How far the drives may read ahead of a pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Depth {
    /// As far as the ring goes. An expert enters the cache only if it is worth keeping.
    #[default]
    Ring,
    /// Experts that wait to be computed also take the places of the weakest in the cache. That lets the
    /// drives work through a long pass's attention.
    Cache,
    /// The same, and this layer's experts stay until the depth is set again, for a pass that comes
    /// back to them.
    Keeping(usize),
}

impl Depth {
    /// The depth for a pass of `rows`. Fewer rows leave the drives little time to read ahead, and
    /// would only empty the cache.
    pub fn for_rows(rows: usize) -> Self {
        if rows > 32 { Self::Cache } else { Self::Ring }
    }

    /// How many layers' routes are worth predicting at the start of a layer. One row leaves the drives
    /// time for a first, rougher prediction of the next, and so does a layer that waits in the cache.
    pub fn layers_to_predict(self, rows: usize) -> usize {
        if rows == 1 || self != Self::Ring { 2 } else { 1 }
    }
}
