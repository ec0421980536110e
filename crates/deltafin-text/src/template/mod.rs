//! Models that ship a `tokenizer.json` and a Jinja chat template.

pub(crate) mod calls;
mod escape;
mod jinja;
mod load;
mod values;

use std::path::Path;

use serde_json::Value;

pub(crate) use self::calls::Turn;
use self::values::Values;
use crate::{
    ChatRequest, Error, Part, ReasoningEffort, Result, files,
    request::{Arguments, ToolChoice},
    segments::{Encoder, Encoding, Segment},
    vocabulary::Vocabulary,
};

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";

pub(crate) struct Format {
    pub(crate) stop_ids: Vec<u32>,
    /// The id that opens tool calls, if the model writes them in a format that we read.
    pub(crate) call_id: Option<u32>,
    source: Option<String>,
    /// `bos_token` and its kin, which templates write by name.
    named_tokens: Vec<(&'static str, String)>,
}

pub(crate) fn open(dir: &Path) -> Result<(Vocabulary, Encoder, Format)> {
    let (vocabulary, encoder) = load::tokenizer(&dir.join(TOKENIZER_FILE))?;
    let config: Value = files::read_optional_json(&dir.join("tokenizer_config.json"))?;
    let token = |name: &str| config[name].as_str().or(config[name]["content"].as_str());

    let mut stop_ids = configured_stop_ids(dir)?;
    let eos = token("eos_token").and_then(|spelling| vocabulary.control_id(spelling));
    stop_ids.extend(eos.filter(|id| !stop_ids.contains(id)));

    let named_tokens = ["bos_token", "eos_token", "pad_token", "unk_token"]
        .into_iter()
        .filter_map(|name| Some((name, token(name)?.to_owned())))
        .collect();
    let call_id = calls::call_id(&vocabulary);
    let format = Format { stop_ids, call_id, source: source(dir, &config)?, named_tokens };
    Ok((vocabulary, encoder, format))
}

fn configured_stop_ids(dir: &Path) -> Result<Vec<u32>> {
    for path in ["generation_config.json", "config.json"].map(|name| dir.join(name)) {
        let ids = match &files::read_optional_json::<Value>(&path)?["eos_token_id"] {
            Value::Null => continue,
            list @ Value::Array(_) => list.clone(),
            one => Value::Array(vec![one.clone()]),
        };
        return serde_json::from_value(ids)
            .map_err(|_| Error::damaged(&path, "eos_token_id is not an id or a list of ids"));
    }
    Ok(Vec::new())
}

fn source(dir: &Path, config: &Value) -> Result<Option<String>> {
    let own_file = dir.join("chat_template.jinja");
    if own_file.exists() {
        return files::read_text(&own_file).map(Some);
    }
    let template = match &config["chat_template"] {
        Value::Array(named) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
        }
        single => Some(single),
    };
    Ok(template.and_then(Value::as_str).map(|source| source.replace("\r\n", "\n")))
}

impl Format {
    pub(crate) fn encode(
        &self,
        vocabulary: &Vocabulary,
        request: &ChatRequest,
        mut encoding: Encoding,
    ) -> Result<Vec<u32>> {
        let mut texts = Vec::new();
        for message in &request.messages {
            texts.extend(message.parts.iter().map(Part::text));
            texts.extend(message.calls.iter().map(|call| match &call.arguments {
                Arguments::Object(object) => object.json().source(),
                Arguments::Text(text) => text,
            }));
        }
        encoding.refuse_far_too_long(&texts)?;
        for segment in vocabulary.split_at_controls(&self.render(vocabulary, request)?) {
            encoding.push(match segment {
                Segment::Control(id) => Segment::Control(id),
                Segment::Text(text) => Segment::Text(escape::unescape(&text).into()),
            });
        }
        encoding.finish()
    }

    fn render(&self, vocabulary: &Vocabulary, request: &ChatRequest) -> Result<String> {
        let source = self.source.as_deref().ok_or(Error::NoChatTemplate)?;
        self.refuse_what_it_cannot_express(request)?;

        let mut values = Values::new(vocabulary);
        let (history, partial) = request.history_and_partial();
        let messages = history.iter().map(|m| values.message(m, self.call_id.is_some()));
        let mut variables: Vec<(&str, minijinja::Value)> = vec![
            ("messages", messages.collect::<Result<_>>()?),
            ("add_generation_prompt", true.into()),
        ];
        if let Some(tools) = &request.tools
            && request.tool_choice != ToolChoice::None
        {
            variables.push(("tools", values.json(tools.json())?));
        }
        if let Some(effort) = request.effort {
            variables.push(("enable_thinking", (effort != ReasoningEffort::None).into()));
        }
        variables
            .extend(self.named_tokens.iter().map(|(name, token)| (*name, token.as_str().into())));
        let mut text =
            jinja::render(source, minijinja::Value::from_pairs(variables), values.bytes)?;
        if let Some(partial) = partial {
            text += &escape::escape(vocabulary, &partial.text());
        }
        Ok(text)
    }

    /// A template would drop these without a word.
    fn refuse_what_it_cannot_express(&self, request: &ChatRequest) -> Result<()> {
        let feature = if request.tool_choice.forces_a_call() && self.call_id.is_none() {
            "a tool_choice that forces a call"
        } else if request.messages.iter().any(|message| message.tools.is_some()) {
            "tools in a system message"
        } else {
            return Ok(());
        };
        Err(Error::request(format!(
            "this model's chat format cannot express {feature}; leave it out, or use Kimi K3"
        )))
    }
}
