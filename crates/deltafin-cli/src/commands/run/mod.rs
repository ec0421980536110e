//! `deltafin run`: one prompt and its answer, for people and for scripts.

mod events;
mod output;
mod prediction;
mod prompt;

use std::path::PathBuf;

use anyhow::Result;
use deltafin_engine::Request;
use deltafin_model::{Model, StopReason};
use serde_json::{Value, json};

use self::events::Events;
use self::output::{Output, OutputFile};
use self::prediction::PredictionArgs;
use self::prompt::PromptArgs;
use crate::engine::EngineArgs;
use crate::generate::{Driver, EndReason, InstrumentArgs, SamplingArgs, Update};
use crate::interrupt::Catch;
use crate::serving::PrefixArgs;
use crate::terminal::Exit;
use crate::{engine, generate, interrupt};

pub(super) use self::prompt::{DEFAULT_PROMPT, parse_ids};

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
    prefixes: PrefixArgs,

    #[command(flatten)]
    pub(crate) instruments: InstrumentArgs,
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    let mut events = Events::create(args.events_jsonl.as_deref())?;
    let ending = answer(&mut args, &mut events).inspect_err(|error| events.failed(error))?;
    match ending {
        EndReason::Interrupted => return Err(Exit(interrupt::EXIT_CODE).into()),
        EndReason::Model(StopReason::ContextFull) => {
            tracing::warn!("the answer was cut short because the context is full; see --ram")
        }
        EndReason::Model(_) => {}
    }
    Ok(())
}

fn answer(args: &mut Args, events: &mut Events) -> Result<EndReason> {
    // Whatever can be refused quickly is refused before the model is fetched and loaded.
    let (source, images) = (args.prompt.read()?, args.prompt.read_images()?);
    let prediction = args.prediction.read()?;
    if prediction.is_some() && !args.engine.drafting.copies_from_context() {
        tracing::warn!("a prediction has no effect without --draft auto or --draft context");
    }
    let mut logits = args.logits_out.as_deref().map(OutputFile::create).transpose()?;
    let mut driver = Driver::new(&args.engine, &mut args.sampling, &args.instruments)?;
    let dir = args.engine.model.locate()?.dir;
    let prompt =
        args.prompt.encode(source, images, &dir, &args.sampling, args.engine.image_tokens())?;
    args.engine.tokenizer = prompt.tokenizer.clone();
    prompt.check(&args.engine, &dir)?;

    events.loading();
    if driver.watches_layers() {
        args.prefixes.turn_off();
    }
    let engine = args.engine.open_engine(&dir, &args.prefixes, 0)?;
    let model = engine.model();
    let request = match &prompt.chat {
        Some(chat) => Request::chat(chat.clone()),
        None => Request::raw(prompt.ids.clone()),
    };
    let request =
        request.prediction(prediction::encode(prediction, model)?).watch_tokens(logits.is_some());
    let mut output = Output::new(model, &prompt, !args.json);
    let stop = Catch::start();
    events.started(&prompt, args.sampling.max_new, config(args, model, dir))?;
    let mut totals = None;
    let outcome = driver.generate(&engine, request, &stop, |update| match update {
        Update::Token(token) => {
            events.token(token)?;
            if let Some(file) = &mut logits {
                file.write(&token.logits.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>())?;
            }
            if args.instruments.stats && token.ends_pass {
                totals = Some(generate::totals(&token.stats));
            }
            output.push(token.id)
        }
        Update::Text(text) => {
            output.show(text)?;
            if let Some(totals) = totals.take() {
                say!("\n{totals}");
            }
            Ok(())
        }
    });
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
