//! `deltafin run`: one prompt and its answer, for people and for scripts.

mod events;
mod output;
mod prediction;
mod prompt;

use std::path::PathBuf;

use anyhow::Result;
use deltafin_model::{Model, StopReason};
use serde_json::{Value, json};

pub(super) use self::prompt::{DEFAULT_PROMPT, parse_ids};
use self::{
    events::Events,
    output::{Output, OutputFile},
    prediction::PredictionArgs,
    prompt::PromptArgs,
};
use crate::{
    engine::{self, EngineArgs},
    generate::{self, Driver, Ending, InstrumentArgs, SamplingArgs},
    interrupt::{self, Catch},
    terminal::Exit,
};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Args {
    #[command(flatten)]
    prompt: PromptArgs,

    #[command(flatten)]
    prediction: PredictionArgs,

    /// Print one JSON object with the ids, the text and the statistics
    #[arg(long)]
    json: bool,

    /// Write each generated token's logits to this file, as little-endian f32
    #[arg(long, value_name = "FILE")]
    logits_out: Option<PathBuf>,

    /// Write timed events to this file, one JSON object a line
    #[arg(long, value_name = "FILE")]
    events_jsonl: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) sampling: SamplingArgs,

    #[command(flatten)]
    pub(crate) engine: EngineArgs,

    #[command(flatten)]
    pub(crate) instruments: InstrumentArgs,
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    let mut events = Events::create(args.events_jsonl.as_deref())?;
    let ending = answer(&mut args, &mut events).inspect_err(|error| events.failed(error))?;
    match ending {
        Ending::Interrupted => return Err(Exit(interrupt::EXIT_CODE).into()),
        Ending::Model(StopReason::ContextFull) => {
            tracing::warn!("the answer was cut short because the context is full; see --context")
        }
        Ending::Model(_) | Ending::StopString => {}
    }
    Ok(())
}

fn answer(args: &mut Args, events: &mut Events) -> Result<Ending> {
    // Whatever can be refused quickly is refused before the model is fetched and loaded.
    let source = args.prompt.read()?;
    let prediction = args.prediction.read()?;
    if prediction.is_some() && !args.engine.drafting.copies_from_context() {
        tracing::warn!("a prediction has no effect without --draft auto or --draft context");
    }
    let mut logits = args.logits_out.as_deref().map(OutputFile::create).transpose()?;
    let mut driver = Driver::new(&args.engine, &mut args.sampling, &args.instruments)?;
    let dir = args.engine.model.locate()?.dir;
    let prompt = args.prompt.encode(source, &dir, &args.sampling)?;
    args.engine.context = args.engine.context.max(Some(prompt.ids.len()));
    args.engine.tokenizer = prompt.tokenizer.clone();
    prompt.check_length(&args.engine, &dir)?;

    events.loading();
    let (model, drafters) = args.engine.open_with_drafters(&dir)?;
    let mut session = deltafin_spec::Session::new(&model, drafters);
    let prediction = prediction::encode(prediction, &model)?;
    if !args.sampling.stop.is_empty() {
        model.tokenizer()?;
    }
    let mut output = Output::new(&model, &prompt, driver.stops.clone(), !args.json);
    let stop = Catch::start();
    events.started(&prompt, args.sampling.max_new, config(args, &model, dir))?;

    let outcome = driver.generate(
        &model,
        &mut session,
        (&prompt.ids, &prediction),
        &stop,
        |id, generation| {
            events.token(id, generation)?;
            if let Some(file) = &mut logits {
                file.write(
                    &generation.logits().iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>(),
                )?;
            }
            output.push(id)?;
            let ends_a_pass = !generation.has_token_ready() || output.has_stopped();
            if args.instruments.stats && ends_a_pass {
                say!("\n{}", generate::totals(&generation.stats()));
            }
            Ok(output.has_stopped())
        },
    );
    // The line is ended even after an error, whose message would otherwise continue it.
    let (completion, outcome) = (output.finish(), outcome?);
    let completion = completion?;

    events.ended(&prompt, &completion, &outcome)?;
    if args.json {
        let mut object = json!({
            "prompt_ids": prompt.ids,
            "output_ids": completion.ids,
            "text": completion.text,
            "stop_reason": outcome.ending.name(),
            "stats": outcome.stats,
        });
        if let Some(reasoning) = completion.reasoning {
            object["reasoning"] = reasoning.into();
        }
        outln!("{object}")?;
    }
    driver.report(&outcome);
    Ok(outcome.ending)
}

fn config(args: &Args, model: &Model, dir: PathBuf) -> Value {
    let (plan, sampling) = (model.plan(), &args.sampling);
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "model": dir.to_string_lossy(),
        "family": format!("{:?}", model.family()),
        "spine": engine::spine_name(plan.spine),
        "threads": plan.threads,
        "ram": plan.budget,
        "expert_cache": plan.expert_cache,
        "draft": args.engine.drafting.choice().name(),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "seed": sampling.seed,
        "reasoning_effort": sampling.reasoning_effort.map(|effort| effort.to_string()),
        "thinking_budget": sampling.thinking_budget,
    })
}
