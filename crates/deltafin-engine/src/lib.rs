//! Many requests over one Deltafin model: queue, batching and prefix cache.
