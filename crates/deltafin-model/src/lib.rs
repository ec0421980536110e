//! Run Kimi K3 with its experts streamed from disk.
