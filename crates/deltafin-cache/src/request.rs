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
