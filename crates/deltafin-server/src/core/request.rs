//! A request for a completion, whichever protocol it came in.

use deltafin_model::Settings;
use deltafin_model::text::ChatRequest;

pub(crate) enum Prompt {
    Chat(ChatRequest),
    Text(String),
    Ids(Vec<u32>),
}

pub(crate) struct CompletionRequest {
    pub(crate) prompt: Prompt,
    /// The field that held the prompt, for errors.
    pub(crate) prompt_field: &'static str,
    pub(crate) sampling: Sampling,
    pub(crate) choices: usize,
    /// How many alternatives go with each token, if log-probabilities are wanted.
    pub(crate) logprobs: Option<usize>,
    /// Text that the answer is expected to resemble.
    pub(crate) prediction: Option<String>,
    /// A digest of all that decides the answer besides the prompt's ids, if the same request always
    /// gets the same answer.
    pub(crate) identity: Option<[u8; 32]>,
}

pub(crate) struct Sampling {
    pub(crate) settings: Settings,
    pub(crate) max_tokens: Option<usize>,
    /// The largest id that has a bias.
    pub(crate) largest_biased: Option<u32>,
    /// Whether the same request gives the same answer.
    pub(crate) is_deterministic: bool,
}
