//! `deltafin run`: one prompt and its answer, for people and for scripts.

mod events;
mod output;
mod prediction;
mod prompt;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::Result;
use deltafin_model::{Model, StopReason};
use serde_json::{Value, json};

use self::events::Events;
use self::output::{Output, OutputFile};
use self::prediction::PredictionArgs;
use self::prompt::PromptArgs;
use crate::generate::{EndReason, GenerateArgs, Input, Responder, Task, Update};
use crate::interrupt::Catch;
use crate::terminal::Exit;
use crate::{engine, generate, interrupt, terminal};

pub(super) use self::prompt::{DEFAULT_PROMPT, parse_ids};

#[derive(clap::Args)]
#[command(args_override_self = true, mut_arg("system", |arg| arg.requires("turn")))]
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
    pub(super) shared: GenerateArgs,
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
    let shared = &mut args.shared;
    // Whatever can be refused quickly is refused before the model is fetched and loaded.
    let question = (args.prompt.read(shared.conversation.resumes())?, args.prompt.read_images()?);
    // The default prompt is nobody's conversation.
    let mut conversation = shared.open_conversation(!args.prompt.is_default)?;
    let prediction = args.prediction.read()?;
    if prediction.is_some() && !shared.engine.drafting.copies_from_context() {
        tracing::warn!("a prediction has no effect without --draft auto or --draft context");
    }
    let mut logits = args.logits_out.as_deref().map(OutputFile::create).transpose()?;
    let (mut driver, choice) = shared.choose(logits.is_some() || args.events_jsonl.is_some())?;
    // Its end is shown after the model has loaded, just above the answer.
    let earlier = conversation.transcript.clone();
    let dir = &choice.located.dir;
    let image_tokens = shared.engine.image_tokens();
    let prompt =
        args.prompt.encode(question, &mut conversation, dir, &shared.sampling, image_tokens)?;
    shared.engine.tokenizer = prompt.tokenizer.clone();
    if choice.is_local() {
        prompt.check(&shared.engine, dir)?;
    }

    events.loading();
    if driver.watches_layers() {
        shared.prefixes.turn_off();
    }
    let responder = choice.open(&shared.engine, &shared.prefixes)?;
    shared.view.show_end(&earlier)?;
    let input = match &prompt.chat {
        Some(chat) => Input::Chat(chat.clone(), conversation.transcript.clone()),
        None => Input::Raw(&prompt.ids),
    };
    let prediction = prediction::encode(prediction, &responder)?;
    let task = Task {
        input,
        sampling: &shared.sampling,
        prediction,
        watches_logits: Some(logits.is_some()),
    };
    // A raw prompt has no question, and so nothing of it is saved.
    conversation.set_model(&choice.located);
    conversation.save();

    let hears_enter =
        !args.json && prompt.chat.is_some() && terminal::is_screen() && io::stdin().is_terminal();
    let view = shared.view.open(hears_enter);
    let view = if shared.instruments.stats { view.plain() } else { view };
    let (mut output, stop) = (Output::new(&responder, &prompt, view, !args.json), Catch::start());
    if let Responder::Engine(engine) = &responder {
        events.started(&prompt, shared.sampling.max_new, config(shared, engine.model(), dir))?;
    }
    let mut totals = None;
    let outcome = driver.generate(&responder, task, (&stop, hears_enter), |update| match update {
        Update::Token(token) => {
            events.token(token)?;
            if let Some(file) = &mut logits {
                file.write(&token.logits.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>())?;
            }
            if shared.instruments.stats && token.ends_pass {
                totals = Some(generate::totals(&token.stats));
            }
            output.push(token.id)
        }
        Update::Text(text) => {
            conversation.hear(&text);
            output.show(text)?;
            if let Some(totals) = totals.take() {
                say!("\n{totals}");
            }
            Ok(())
        }
        Update::Enter => {
            output.enter();
            Ok(())
        }
    });
    conversation.end_answer(outcome.as_ref().is_ok_and(|done| done.ending.is_whole()));
    outcome.iter().flat_map(|done| &done.ids).try_for_each(|&id| output.push(id))?;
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

fn config(args: &GenerateArgs, model: &Model, dir: &Path) -> Value {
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
