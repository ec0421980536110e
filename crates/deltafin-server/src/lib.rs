//! An OpenAI-compatible server for Deltafin.
