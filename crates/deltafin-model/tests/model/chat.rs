//! A conversation as text, and prompts with spans of embeddings.

use deltafin_model::text::{
    ChatRequest, FinishReason, Message, ReasoningEffort, ResponseFormat, Tool, ToolChoice,
};
use deltafin_model::{Input, Model, Session, Settings, StopReason};
use serde_json::{Value, json};

use crate::{assert_same_bits, fixture, generate};

fn k3() -> Model {
    Model::open(fixture("tiny-k3")).unwrap()
}

fn question() -> ChatRequest {
    ChatRequest::new(vec![Message::user("Why is the sea blue?")])
        .reasoning_effort(ReasoningEffort::None)
}

#[test]
fn a_chat_yields_the_text_of_its_tokens_up_to_a_stop_string() {
    let (model, settings) = (k3(), Settings::default().max_new(24));
    let (tokenizer, mut session) = (model.tokenizer().unwrap(), model.session());
    let prompt = tokenizer.encode_chat(&question()).unwrap();
    let mut parser = tokenizer.parser(&prompt);
    for token in session.generate(&prompt.ids, &settings).unwrap() {
        parser.push(token.unwrap());
    }
    let whole = parser.finish().1.content;

    let mut answer = |settings: &Settings| {
        let mut chat = session.chat(&question(), settings).unwrap();
        let text: String = chat.by_ref().map(Result::unwrap).collect();
        (text, chat.stop_reason().unwrap())
    };
    assert_eq!(answer(&settings), (whole.clone(), StopReason::MaxNew));
    let stop: String = whole.chars().skip(whole.chars().count() / 2).take(3).collect();
    let before = whole.split(&stop).next().unwrap().to_owned();
    assert_eq!(answer(&settings.stop([stop])), (before, StopReason::StopString));
}

#[test]
#[cfg(feature = "constraints")]
fn typed_tools_and_formats_are_guaranteed() {
    let (mut session, settings) = (k3().session(), Settings::default().max_new(400));
    let schema = json!({
        "type": "object", "properties": { "sea": { "enum": ["blue", "grey"] } },
        "required": ["sea"], "additionalProperties": false,
    });
    let assert_fits = |text: &str| {
        let value: Value = serde_json::from_str(text).unwrap();
        assert!(value == json!({ "sea": "blue" }) || value == json!({ "sea": "grey" }), "{text}");
    };
    let request = question().response_format(ResponseFormat::json_schema(&schema).unwrap());
    assert_fits(&session.chat(&request, &settings).unwrap().finish().unwrap().content);

    let request = question().tools([Tool::new("paint", "Paints the sea", schema)]).unwrap();
    let request = request.tool_choice(ToolChoice::Function("paint".into()));
    let reply = session.chat(&request, &settings).unwrap().finish().unwrap();
    assert_eq!((reply.finish_reason, reply.tool_calls.len()), (FinishReason::ToolCalls, 1));
    assert_eq!(reply.tool_calls[0].name, "paint");
    assert_fits(&reply.tool_calls[0].arguments);
}

#[test]
fn a_span_of_embeddings_is_reused_only_where_its_values_are_the_same() {
    let bytes = std::fs::read(fixture("tiny-k3/model-00011-of-000013.safetensors")).unwrap();
    let table = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let table = table.tensor("language_model.model.embed_tokens.weight").unwrap().data();
    let with_rows_from = |first: usize| {
        let rows = table.as_chunks().0[first * 128..][..2 * 128].iter();
        let values = rows.map(|&[a, b]| f32::from_le_bytes([0, 0, a, b])).collect();
        Input::default().tokens(&[1, 2]).embeddings(0, 2, values).tokens(&[3])
    };
    let (model, settings) = (k3(), Settings::default().max_new(1));
    let first_logits = |session: &mut Session, input| {
        let mut generation = session.generate_from(input, &settings).unwrap();
        generation.next().unwrap().unwrap();
        (vec![generation.logits().to_vec()], generation.stats().cached_tokens)
    };
    let mut session = model.session();
    for (first, cached) in [(5, 0), (5, 5), (8, 0)] {
        let found = first_logits(&mut session, with_rows_from(first as usize));
        let expected = generate(&mut model.session(), &[1, 2, first, first + 1, 3], &settings).1;
        assert_same_bits(&found.0, &expected);
        assert_eq!(found.1, cached);
    }
}
