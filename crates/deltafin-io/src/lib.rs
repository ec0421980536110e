//! Direct reads from several drives at once.
