//! Tokenizers, chat formats and the output parser for Kimi K3.
