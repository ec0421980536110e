//! Decoding with drafts.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use deltafin_io::Emulation;
use deltafin_model::text::{ChatRequest, Message};
use deltafin_model::{Device, Model, Settings, Spine};
use deltafin_spec::{
    ContextDrafter, DraftLength, DraftRequest, DraftToken, Drafter, Drafters, Session, TextDrafter,
};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub(crate) struct Paced {
    model: PathBuf,
    #[arg(long)]
    prompt: String,
    #[arg(long)]
    chat: bool,
    #[arg(long)]
    max_new: usize,
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// Rates in GB/s, with commas between them
    #[arg(long)]
    drives: Emulation,
    #[arg(long)]
    expert_cache: u64,
    /// Draft as `--draft auto` does: from the context, and with this text drafter
    #[arg(long)]
    auto: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Known {
    model: PathBuf,
    #[arg(long)]
    max_new: usize,
    #[arg(long, value_delimiter = ',')]
    acceptances: Vec<f64>,
    #[arg(long, value_delimiter = ',')]
    widths: Vec<usize>,
}

pub(crate) fn paced(args: Paced) -> Result<Value> {
    let model = Model::builder(&args.model)
        .device(Device::Cpu)
        .expert_cache(args.expert_cache)
        .storage(deltafin_model::OpenOptions::default().emulate(args.drives))
        .open()?;
    let prompt = if args.chat {
        // The template's own system message has today's date in it.
        let system = Message::system("You are a helpful assistant.");
        let request = ChatRequest::new(vec![system, Message::user(args.prompt)]);
        model.tokenizer()?.encode_chat(&request)?.ids
    } else {
        model.tokenizer()?.encode(&args.prompt)?
    };
    let mut drafters = Drafters::default();
    if let Some(dir) = &args.auto {
        drafters = drafters.with(ContextDrafter::default()).with(TextDrafter::open(&model, dir)?);
    }
    let settings = Settings::default().max_new(args.max_new).temperature(args.temperature).seed(1);
    let mut session = Session::new(&model, drafters);
    let mut generation = session.generate(&prompt, &settings)?;
    let ids = generation.by_ref().collect::<Result<Vec<_>, _>>()?;
    let text = model.tokenizer()?.decode(&ids)?;
    Ok(json!({ "output_ids": ids, "text": text, "stats": generation.stats() }))
}

/// Knows the answer, and spoils a share of its positions, the same ones at every width.
struct Rigged {
    tokens: Vec<u32>,
    acceptance: f64,
}

impl Drafter for Rigged {
    fn name(&self) -> &str {
        "rigged"
    }

    fn propose(&mut self, request: DraftRequest<'_>) -> deltafin_model::Result<Vec<DraftToken>> {
        let guess = |(position, &id): (usize, &u32)| {
            // Multiples of the golden ratio spread the misses, so that a short run has its share.
            let is_right = (position as f64 * 0.618_033_988_75).fract() < self.acceptance;
            DraftToken { id: id ^ u32::from(!is_right), confidence: self.acceptance as f32 }
        };
        Ok(self.tokens.iter().enumerate().skip(request.tokens.len()).map(guess).collect())
    }
}

/// Plain decoding runs before and after each acceptance's arms, and is their yardstick.
pub(crate) fn known(args: &Known) -> Result<Value> {
    let Known { model: ref dir, max_new, ref acceptances, ref widths } = *args;
    const PROMPT: [u32; 2] = [17, 4242];
    let model = Model::builder(dir).device(Device::Cpu).spine(Spine::Int8).open()?;
    let run = |prompt: &[u32], drafters, max_new| -> Result<(Vec<u32>, f64)> {
        let mut session = Session::new(&model, drafters);
        let mut generation = session.generate(prompt, &Settings::default().max_new(max_new))?;
        let ids = generation.by_ref().collect::<Result<Vec<_>, _>>()?;
        Ok(([prompt, &ids].concat(), generation.stats().decode_tok_s))
    };
    // This run also fills the cache, so it is not timed.
    let tokens = run(&PROMPT, Drafters::default(), max_new)?.0;
    let speed = |drafters| {
        let (found, speed) = run(&PROMPT, drafters, max_new)?;
        ensure!(found == tokens, "a drafted run gave other tokens than the plain run");
        Ok(speed)
    };
    let (mut plain, mut rows) = (vec![speed(Drafters::default())?], Vec::new());
    for &acceptance in acceptances {
        let rigged = |width| {
            speed(
                Drafters::default()
                    .with(Rigged { tokens: tokens.clone(), acceptance })
                    .draft_length(width),
            )
        };
        let auto = rigged(DraftLength::Auto)?;
        let fixed = widths.iter().map(|&width| rigged(DraftLength::Fixed(width)));
        rows.push(json!({ "auto": auto, "fixed": fixed.collect::<Result<Vec<_>>>()? }));
        plain.push(speed(Drafters::default())?);
    }
    Ok(json!({ "stats": { "plain": plain, "drafted": rows } }))
}
