//! The flags that shape an answer.

use deltafin_model::Settings;
use deltafin_server::internal::MOONSHOT_SAMPLING;
use deltafin_text::{ChatRequest, Message, ReasoningEffort};
use serde_json::{Value, json};

#[derive(clap::Args, Clone)]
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
    #[arg(long, visible_alias = "effort", value_name = "LEVEL")]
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
    pub(super) fn settle(&mut self) {
        if self.temperature > 0.0 && self.seed.is_none() {
            let seed = new_seed();
            say!("Sampling with --seed {seed}.");
            self.seed = Some(seed);
        } else if self.temperature == 0.0 && (self.top_p < 1.0 || self.top_k > 0) {
            tracing::warn!("--top-p and --top-k have no effect without a --temperature above 0");
        }
    }

    /// Flags that give another answer to the same prompt. If a seed was given, they follow from it.
    pub(crate) fn resampled(&self, attempt: u64) -> Self {
        let mut other = self.clone();
        if self.temperature == 0.0 {
            (other.temperature, other.top_p) = MOONSHOT_SAMPLING;
        }
        let Self { temperature, top_p, .. } = other;
        let seed = self.seed.map_or_else(new_seed, |seed| seed.wrapping_add(attempt));
        say!("Sampling with --temperature {temperature} --top-p {top_p} --seed {seed}.");
        Self { seed: Some(seed), ..other }
    }

    /// The same settings for a server, which leave nothing to its own defaults.
    pub(super) fn fields(&self) -> Value {
        json!({
            "max_tokens": self.max_new,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "stop": self.stop,
            "seed": self.seed.unwrap_or_default(),
            "reasoning_effort": self.reasoning_effort.unwrap_or_default().to_string(),
            "thinking_budget": self.thinking_budget.unwrap_or(usize::MAX),
        })
    }

    /// Whether a server would refuse them.
    pub(super) fn is_beyond_servers(&self) -> bool {
        self.max_new == Some(0) || self.temperature > 2.0
    }

    pub(super) fn settings(&self) -> Settings {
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

fn new_seed() -> u64 {
    deltafin_sys::random_u64() >> 32
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|t| (0.0..f32::INFINITY).contains(t)).ok_or("use a number, 0 or more")
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|p| (0.0..=1.0).contains(p)).ok_or("use a number from 0 to 1")
}
