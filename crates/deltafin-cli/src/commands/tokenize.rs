//! `deltafin tokenize`: prints ids, and needs only the tokenizer's files.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail};
use deltafin_text::{ChatRequest, Controls, Tokenizer};
use serde_json::value::RawValue;

use crate::{input::Lines, location::ModelArgs};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The text [default: all of standard input]
    #[arg(conflicts_with = "jsonl")]
    text: Option<String>,

    /// Read one JSON object a line, with `text` or an OpenAI chat `request`
    #[arg(long)]
    jsonl: bool,

    /// Turn spellings such as <|open|> in raw text into control tokens
    #[arg(long)]
    control_tokens: bool,

    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let tokenizer = Tokenizer::open(deltafin_storage::meta_dir(args.model.existing()?)?)?;
    let print = |ids: Vec<u32>| outln!("{}", serde_json::Value::from(ids));
    if !args.jsonl {
        let text = args.text.map_or_else(|| Lines::stdin().read_all(), Ok)?;
        return print(encode_raw(&tokenizer, &text, args.control_tokens)?);
    }
    for (number, line) in (1u64..).zip(Lines::stdin()) {
        let line = line?;
        if !line.trim().is_empty() {
            let ids = encode_line(&tokenizer, &line, args.control_tokens);
            print(ids.with_context(|| format!("line {number} of standard input"))?)?;
        }
    }
    Ok(())
}

pub(super) fn encode_raw(tokenizer: &Tokenizer, text: &str, controls: bool) -> Result<Vec<u32>> {
    Ok(if controls {
        tokenizer.encode_with(text, Controls::Recognised)?
    } else {
        tokenizer.encode(text)?
    })
}

fn encode_line(tokenizer: &Tokenizer, line: &str, controls: bool) -> Result<Vec<u32>> {
    const REMEDY: &str = "write one object a line, with `text` or `request`";
    // The request stays as source text, since the spelling of its numbers reaches the prompt.
    let fields: HashMap<String, Option<&RawValue>> = serde_json::from_str(line.trim_end())
        .map_err(|error| anyhow!("it is not a JSON object ({error}); {REMEDY}"))?;
    let field = |name| fields.get(name).copied().flatten();
    if let Some(request) = field("request") {
        return Ok(tokenizer.encode_chat(&ChatRequest::from_json(request.get())?)?.ids);
    }
    let Some(text) = field("text") else { bail!("there is nothing to encode; {REMEDY}") };
    let text: String = serde_json::from_str(text.get())
        .map_err(|error| anyhow!("`text` is not usable ({error}); make it a JSON string"))?;
    encode_raw(tokenizer, &text, controls)
}
