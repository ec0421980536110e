//! The flags that shape an answer.

use deltafin_model::Settings;
use deltafin_text::{ChatRequest, Message, ReasoningEffort};

#[derive(clap::Args)]
#[command(next_help_heading = "Answer")]
pub(crate) struct SamplingArgs {
    /// Stop after this many tokens, thinking included [default: when the model stops]
    #[arg(long, value_name = "N")]
    pub(crate) max_new: Option<usize>,

    /// Sample at this temperature; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true, value_parser = temperature)]
    pub(crate) temperature: f32,

    /// Sample from the likeliest tokens that add up to this probability
    #[arg(long, value_name = "P", default_value_t = 1.0, allow_negative_numbers = true, value_parser = probability)]
    pub(crate) top_p: f32,

    /// Sample from this many likeliest tokens; 0 means all
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub(crate) top_k: usize,

    /// Makes sampling repeatable [default: a random one, which is shown]
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,

    /// How much Kimi K3 thinks in a chat: none, low, high or max [default: max]
    #[arg(long, value_name = "LEVEL")]
    pub(crate) reasoning_effort: Option<ReasoningEffort>,

    /// Close the thinking after this many tokens, so that the model answers
    #[arg(long, value_name = "N")]
    pub(crate) thinking_budget: Option<usize>,

    /// End the answer just before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) stop: Vec<String>,
}

impl SamplingArgs {
    /// Picks a seed if one is needed, and says what the user would not expect.
    pub(super) fn settle(&mut self) -> Settings {
        if self.temperature > 0.0 && self.seed.is_none() {
            let seed = deltafin_sys::random_u64() >> 32;
            say!("Sampling with --seed {seed}.");
            self.seed = Some(seed);
        } else if self.temperature == 0.0 && (self.top_p < 1.0 || self.top_k > 0) {
            tracing::warn!("--top-p and --top-k have no effect without a --temperature above 0");
        }
        let settings = Settings::default()
            .max_new(self.max_new.unwrap_or(usize::MAX))
            .temperature(self.temperature)
            .top_p(self.top_p)
            .top_k(self.top_k)
            .stop(&self.stop)
            .seed(self.seed.unwrap_or_default());
        match self.thinking_budget {
            Some(tokens) => settings.thinking_budget(tokens),
            None => settings,
        }
    }

    pub(crate) fn request(&self, messages: Vec<Message>) -> ChatRequest {
        match self.reasoning_effort {
            Some(effort) => ChatRequest::new(messages).reasoning_effort(effort),
            None => ChatRequest::new(messages),
        }
    }
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|t| (0.0..f32::INFINITY).contains(t)).ok_or("use a number, 0 or more")
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|p| (0.0..=1.0).contains(p)).ok_or("use a number from 0 to 1")
}
