//! One chat request and one answer, as each of the three routes for conversations spells them.

use deltafin_tests::client::{CHAT, Client, MESSAGES, RESPONSES, add_up};
use serde_json::{Value, json};

use crate::plus;

pub(crate) const ROUTES: [&str; 3] = [CHAT, MESSAGES, RESPONSES];

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// `chat` for another route. Members that have no other spelling there stay as they are.
pub(crate) fn translate(route: &str, chat: &Value) -> Value {
    let mut body = chat.clone();
    let mut take = |key: &str| body.as_object_mut().unwrap().remove(key).unwrap_or_default();
    let [messages, tools, choice, format] =
        ["messages", "tools", "tool_choice", "response_format"].map(&mut take);
    let format = match &format["json_schema"] {
        Value::Null => format.clone(),
        wrapper => plus(wrapper, json!({ "type": "json_schema" })),
    };
    let named = &choice["function"]["name"];
    let own = match route {
        MESSAGES => json!({
            "messages": Value::from_iter(list(&messages).iter().map(as_blocks)),
            "tools": Value::from_iter(list(&tools).iter().map(|tool| {
                plus(&tool["function"], json!({ "input_schema": tool["function"]["parameters"] }))
            })),
            "tool_choice": match text(&choice) {
                _ if named.is_string() => json!({ "type": "tool", "name": named }),
                "" => Value::Null,
                "required" => json!({ "type": "any" }),
                other => json!({ "type": other }),
            },
            "output_config": { "format": format },
        }),
        RESPONSES => json!({
            "input": Value::from_iter(list(&messages).iter().flat_map(as_items)),
            "tools": flat_tools(&tools),
            "tool_choice": if named.is_string() { json!({ "type": "function", "name": named }) } else { choice },
            "text": { "format": format },
        }),
        _ => return chat.clone(),
    };
    if route == MESSAGES
        && body["reasoning_effort"].is_null()
        && body["chat_template_kwargs"].is_null()
    {
        body = plus(&json!({ "thinking": { "type": "adaptive" } }), body);
    }
    plus(&body, own)
}

fn flat_tools(tools: &Value) -> Value {
    let flat = |tool: &Value| plus(&json!({ "type": tool["type"] }), tool["function"].clone());
    list(tools).iter().map(flat).collect()
}

fn as_blocks(message: &Value) -> Value {
    let content = &message["content"];
    match text(&message["role"]) {
        "tool" => json!({ "role": "user", "content": [
            { "type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content },
        ]}),
        "assistant" => {
            let thought = text(&message["reasoning_content"]);
            let mut blocks = vec![
                json!({ "type": "thinking", "thinking": thought, "signature": "" }),
                json!({ "type": "text", "text": text(content) }),
            ];
            blocks.extend(list(&message["tool_calls"]).iter().map(|call| {
                let input: Value = serde_json::from_str(text(&call["function"]["arguments"])).unwrap();
                json!({ "type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": input })
            }));
            json!({ "role": "assistant", "content": blocks })
        }
        _ => message.clone(),
    }
}

fn as_items(message: &Value) -> Vec<Value> {
    match text(&message["role"]) {
        "tool" => vec![json!({
            "type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"],
        })],
        "assistant" => {
            let summary =
                json!([{ "type": "summary_text", "text": text(&message["reasoning_content"]) }]);
            let mut items =
                vec![json!({ "type": "reasoning", "summary": summary, "content": null })];
            if message["content"].is_string() {
                items.push(plus(message, json!({ "tool_calls": null })));
            }
            items.extend(list(&message["tool_calls"]).iter().map(|call| {
                plus(&call["function"], json!({ "type": "function_call", "call_id": call["id"] }))
            }));
            items
        }
        "system" if message["tools"].is_array() => {
            vec![json!({ "type": "additional_tools", "tools": flat_tools(&message["tools"]) })]
        }
        _ => vec![message.clone()],
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Answer {
    pub(crate) reasoning: String,
    pub(crate) content: String,
    /// The name and the arguments of each.
    pub(crate) calls: Vec<(String, String)>,
}

impl Answer {
    /// What a whole reply says.
    pub(crate) fn of(route: &str, reply: &Value) -> Self {
        let mut answer = Self::default();
        if route == CHAT {
            let message = &reply["choices"][0]["message"];
            answer.reasoning += text(&message["reasoning_content"]);
            answer.content += text(&message["content"]);
            for call in list(&message["tool_calls"]) {
                answer.call(&call["function"]["name"], text(&call["function"]["arguments"]));
            }
        }
        for part in list(&reply["content"]).iter().chain(list(&reply["output"])) {
            match text(&part["type"]) {
                "thinking" => answer.reasoning += text(&part["thinking"]),
                "text" => answer.content += text(&part["text"]),
                "tool_use" => answer.call(&part["name"], &part["input"].to_string()),
                "reasoning" => answer.reasoning += text(&part["summary"][0]["text"]),
                "message" => answer.content += text(&part["content"][0]["text"]),
                _ => answer.call(&part["name"], text(&part["arguments"])),
            }
        }
        answer
    }

    /// What the deltas of a stream add up to, and how many of them carry some of a call's arguments.
    pub(crate) fn streamed(client: &Client, route: &str, body: &Value) -> (Self, usize) {
        let reply = client.post(route, &plus(body, json!({ "stream": true })));
        if route == CHAT {
            let chunks = reply.chunks();
            let calls =
                chunks.iter().flat_map(|chunk| list(&chunk["choices"][0]["delta"]["tool_calls"]));
            let pieces = calls.filter(|call| call["function"]["arguments"] != "").count();
            return (Self::of(CHAT, &add_up(&chunks)), pieces);
        }
        let (mut answer, mut pieces) = (Self::default(), 0);
        for event in reply.events() {
            let (delta, begun) =
                (&event["delta"], event.get("content_block").unwrap_or(&event["item"]));
            let arguments = match text(event["delta"].get("type").unwrap_or(&event["type"])) {
                "content_block_start" | "response.output_item.added"
                    if begun["name"].is_string() =>
                {
                    answer.call(&begun["name"], "");
                    continue;
                }
                "input_json_delta" => text(&delta["partial_json"]),
                "response.function_call_arguments.delta" => text(delta),
                kind => {
                    match kind {
                        "thinking_delta" => answer.reasoning += text(&delta["thinking"]),
                        "text_delta" => answer.content += text(&delta["text"]),
                        "response.reasoning_summary_text.delta" => answer.reasoning += text(delta),
                        "response.output_text.delta" => answer.content += text(delta),
                        _ => {}
                    }
                    continue;
                }
            };
            answer.calls.last_mut().unwrap().1 += arguments;
            pieces += usize::from(!arguments.is_empty());
        }
        (answer, pieces)
    }

    fn call(&mut self, name: &Value, arguments: &str) {
        self.calls.push((text(name).into(), arguments.into()));
    }
}
