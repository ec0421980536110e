//! Writes a conversation in K3's format. A user's turn reads
//! `<|open|>message role="user"<|sep|>Hi<|close|>message<|sep|><|end_of_msg|>`.
//!
//! Where one segment ends and the next begins decides the ids, and follows Moonshot's encoder.

use std::borrow::Cow;

use super::{Markers, MediaMarkers, tags::escape, tools};
use crate::{
    ChatRequest, Image, ImageLimits, Message, Part, Result, ScaledImage,
    json::{JsonBuf, Style},
    request::{ResponseFormat, Role, ToolChoice},
    segments::{Encoding, Segment},
};

const TOOLS: &str = "# Tools\nHere are the available tools, described in JSONSchema.\n\n";
const MORE_TOOLS: &str = "## New Tools Available\n\
    The system dynamically extends the toolset via lazy-loading.\n\
    You have access to all existing and extended tools.\n\
    Here are the specs for the extended tools.\n\n";
const EFFORT: &str = "`thinking_effort` guides on how much to think in your thinking channel \
    (not including the response channel), supported values include `low`, `medium`, `high`, and \
    `max`.\nNow the system is invoked with ";
const MUST_CALL: &str = "The system is invoked with `tool_choice=required`.\n\
    You MUST call tools in the next message.";
const MUST_NOT_CALL: &str = "The system is invoked with `tool_choice=none`.\n\
    You MUST NOT call any tools in the next message.";
const RAW_JSON: &str = "Your response must be raw JSON data without markdown code blocks (```json) \
    or any additional formatting.";

pub(super) fn prompt<'a>(out: &mut Writer<'a>, request: &'a ChatRequest) -> Result<Vec<u32>> {
    let effort = request.effort.unwrap_or_default();
    let thinking = request.thinks();

    if let Some(tools) = &request.tools {
        out.note("tool-declare", fenced(TOOLS.into(), tools));
    }
    if thinking {
        out.note("thinking-effort", format!("{EFFORT}`thinking_effort={effort}`."));
    }

    let mut results = tools::Results::default();
    let (history, partial) = request.history_and_partial();
    for run in history.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
        let message = &run[0];
        match (message.role, &message.tools) {
            (Role::Tool, _) => results.write(out, run)?,
            (Role::Assistant, _) => {
                assistant(out, message, thinking);
                results.follow(&message.calls);
            }
            (_, Some(tools)) => out.note("tool-declare", fenced(MORE_TOOLS.into(), tools)),
            (_, None) => out.start(message).content(message).end(),
        }
    }

    match request.tool_choice {
        ToolChoice::Auto => {}
        // The format cannot name the function. A constraint does that.
        ToolChoice::Required | ToolChoice::Function(_) => out.note("tool-choice", MUST_CALL),
        ToolChoice::None => out.note("tool-choice", MUST_NOT_CALL),
    }
    let json = |kind| format!("The system is invoked with `response_format={kind}`.\n{RAW_JSON}");
    match &request.response_format {
        ResponseFormat::Text => {}
        ResponseFormat::JsonObject => out.note("response-format", json("json_object")),
        ResponseFormat::JsonSchema(schema) => {
            let rule = "The JSON data must match the following schema:";
            out.note(
                "response-format",
                fenced(format!("{}\n{rule}\n", json("json_schema")), schema),
            );
        }
    }

    match partial {
        Some(message) => out.start(message),
        None => out.open("message", &[("role", "assistant")]),
    };
    out.open(if thinking { "think" } else { "response" }, &[]);
    if let Some(message) = partial {
        if thinking {
            out.text(&message.reasoning);
        }
        // Without any of the answer, it is the thinking that goes on.
        if thinking && message.has_text() {
            out.close("think").open("response", &[]);
        }
        out.content(message);
    }
    out.finish()
}

fn assistant<'a>(out: &mut Writer<'a>, message: &'a Message, thinking: bool) {
    out.start(message);
    if thinking {
        out.open("think", &[]).text(&message.reasoning).close("think");
    }
    out.open("response", &[]).content(message).close("response");
    tools::write_calls(out, &message.calls);
    out.end();
}

/// `text`, and then `json` in a code block.
fn fenced(mut text: String, json: &JsonBuf) -> String {
    text.push_str("```json\n");
    json.json().write(Style::SORTED_COMPACT, 0, &mut text);
    text + "\n```"
}

pub(super) struct Writer<'a> {
    markers: Markers,
    encoding: Encoding<'a>,
    /// Present if the model reads images.
    pub(super) media: Option<(MediaMarkers, ImageLimits)>,
    /// Those that were written. After a failure, further ones are dropped.
    pub(super) images: Result<Vec<ScaledImage>>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(markers: Markers, encoding: Encoding<'a>) -> Self {
        Self { markers, encoding, media: None, images: Ok(Vec::new()) }
    }

    /// The ids of all that was written.
    pub(super) fn finish(&mut self) -> Result<Vec<u32>> {
        self.encoding.finish()
    }

    fn control(&mut self, id: u32) -> &mut Self {
        self.encoding.push(Segment::Control(id));
        self
    }

    pub(super) fn text(&mut self, text: impl Into<Cow<'a, str>>) -> &mut Self {
        self.encoding.push(Segment::Text(text.into()));
        self
    }

    pub(super) fn open(&mut self, tag: &'static str, attributes: &[(&str, &str)]) -> &mut Self {
        self.control(self.markers.open).text(tag);
        for (key, value) in attributes {
            self.text(format!(" {key}")).text("=\"").text(escape(value)).text("\"");
        }
        self.control(self.markers.sep)
    }

    pub(super) fn close(&mut self, tag: &'static str) -> &mut Self {
        let Markers { close, sep, .. } = self.markers;
        self.control(close).text(tag).control(sep)
    }

    fn start(&mut self, message: &Message) -> &mut Self {
        let role = ("role", message.role.name());
        match &message.name {
            Some(name) => self.open("message", &[role, ("name", name)]),
            None => self.open("message", &[role]),
        }
    }

    pub(super) fn content(&mut self, message: &'a Message) -> &mut Self {
        for part in &message.parts {
            match (part, self.media) {
                (Part::Image(image), Some((markers, limits))) => self.image(image, markers, limits),
                _ => _ = self.text(part.text()),
            }
        }
        self
    }

    /// The label has the size before scaling.
    fn image(&mut self, image: &Image, markers: MediaMarkers, limits: ImageLimits) {
        let Ok(images) = &mut self.images else { return };
        match limits.fit(image) {
            Ok(scaled) => {
                let [width, height] = scaled.original_size();
                images.push(scaled);
                self.control(markers.begin).text(format!("image {width}x{height}"));
                self.control(markers.content).control(markers.end);
            }
            Err(error) => self.images = Err(error),
        }
    }

    pub(super) fn end(&mut self) {
        self.close("message");
        self.control(self.markers.end_of_message);
    }

    fn note(&mut self, kind: &str, body: impl Into<Cow<'a, str>>) {
        self.open("message", &[("role", "system"), ("type", kind)]).text(body).end();
    }
}
