//! Generated ids. The input is text in which control tokens are spelled out.
#![no_main]

use std::{cmp::Reverse, sync::LazyLock};

use deltafin_fuzz::TOKENIZERS;
use deltafin_model::text::{ChatRequest, Event, Message, Prompt, Tokenizer};
use serde_json::value::RawValue;

const REQUEST: &str = r#"{"messages": [{"role": "user"}], "tools": [{"function": {"name": "f"}}]}"#;

static MODELS: LazyLock<[Model; 2]> = LazyLock::new(|| TOKENIZERS.each_ref().map(Model::new));

struct Model {
    tokenizer: &'static Tokenizer,
    prompt: Prompt,
    /// Single bytes and named control tokens, sorted so that of two that fit the longer comes first.
    tokens: Vec<(u32, &'static [u8])>,
}

impl Model {
    fn new(tokenizer: &'static Tokenizer) -> Self {
        let prompt = tokenizer.encode_chat(&ChatRequest::from_json(REQUEST).unwrap()).unwrap();
        let mut tokens: Vec<_> = (0..tokenizer.vocab_size() as u32)
            .filter_map(|id| Some((id, tokenizer.token_bytes(id)?)))
            .filter(|(id, bytes)| bytes.len() == 1 || tokenizer.text_bytes(*id).is_none())
            .filter(|(_, bytes)| !bytes.starts_with(b"<|reserved"))
            .collect();
        tokens.sort_by_key(|(_, bytes)| (bytes[0], Reverse(bytes.len())));
        Self { tokenizer, prompt, tokens }
    }

    /// A token for each byte, which is quicker than the encoder and cuts characters apart.
    fn ids(&self, mut text: &[u8]) -> Vec<u32> {
        let mut ids = Vec::new();
        while let Some(&first) = text.first() {
            let tokens = &self.tokens[self.tokens.partition_point(|(_, bytes)| bytes[0] < first)..];
            let (id, bytes) = tokens.iter().find(|(_, bytes)| text.starts_with(bytes)).unwrap();
            ids.push(*id);
            text = &text[bytes.len()..];
        }
        ids
    }
}

fn is_object(text: &str) -> bool {
    serde_json::from_str::<&RawValue>(text).is_ok_and(|json| json.get().starts_with('{'))
}

libfuzzer_sys::fuzz_target!(|output: &[u8]| {
    let is_k3 = output.windows(7).any(|bytes| bytes == b"<|sep|>");
    let model = &MODELS[usize::from(!is_k3)];
    let tokenizer = model.tokenizer;

    let mut parser = tokenizer.parser(&model.prompt);
    let mut events: Vec<_> = model.ids(output).into_iter().flat_map(|id| parser.push(id)).collect();
    let (last, reply) = parser.finish();
    events.extend(last);
    let (mut content, mut open) = (String::new(), None);
    for event in events {
        match (event, open.take()) {
            (Event::Reasoning(_), None) => {}
            (Event::Content(text), None) => content += &text,
            (Event::CallStart(name), None) => open = Some((name, String::new())),
            (Event::CallArguments(more), Some((name, text))) => open = Some((name, text + &more)),
            (Event::ToolCall(call), Some(pieces)) => {
                // Only K3's raw block is passed on unchecked.
                assert!(
                    is_object(&call.arguments) || output.windows(4).any(|bytes| bytes == b"json")
                );
                assert_eq!((call.name, call.arguments), pieces);
            }
            (Event::CallDropped, Some((_, text))) => assert!(!text.is_empty() && !is_object(&text)),
            (event, _) => panic!("{event:?} is out of place"),
        }
    }
    assert_eq!(open, None);
    assert_eq!(content, reply.content);
    if !reply.tool_calls.is_empty() {
        tokenizer.encode_chat(&ChatRequest::new(vec![Message::from(reply)])).unwrap();
    }
});
