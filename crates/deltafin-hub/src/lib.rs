//! Checked, resumable downloads from a Hugging Face hub.
