//! Whatever is sampled under a constraint parses to what the request demanded.

use deltafin_text::{ChatRequest, Constraint, Controls, FinishReason, Prompt, Reply, Tokenizer};
use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};
use serde_json::{Value, json};

use crate::{GRANITE, K3, assert_contains};

const SEEDS: u8 = 24;
const END_THINKING: &str = "<|close|>think<|sep|><|open|>response<|sep|>";
const END_RESPONSE: &str = "<|close|>response<|sep|>";
const END_MESSAGE: &str = "<|close|>message<|sep|><|end_of_msg|>";

fn both() -> [&'static Tokenizer; 2] {
    [&K3, &GRANITE]
}

fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

/// The first goes into K3's arguments, and the second needs its block of JSON.
fn tools() -> Value {
    let trip = json!({
        "type": "object",
        "$defs": {
            "Mode": {"enum": ["rail", "", 7, null]},
            "Stop": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "properties": {
            "mode": {"$ref": "#/$defs/Mode", "description": "How."},
            "ci\"ty&": {"type": "string", "minLength": 2, "maxLength": 5},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": null},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 3},
        },
        "required": ["stops", "ci\"ty&"],
    });
    let code = json!({"type": "string", "pattern": "^[A-Z]{3}$"});
    let airport = json!({"properties": {"code": code}, "required": ["code"]});
    json!([tool("plan \"trip\"", trip), tool("airport", airport), {"function": {"name": "now"}}])
}

fn assert_fits_its_tool(name: &str, arguments: &str) {
    let Ok(Value::Object(members)) = serde_json::from_str(arguments) else { panic!("{arguments}") };
    let required: &[&str] = match name {
        "plan \"trip\"" => &["stops", "ci\"ty&"],
        "airport" => &["code"],
        "now" => &[],
        _ => panic!("{name} is not a tool"),
    };
    assert!(required.iter().all(|key| members.contains_key(*key)), "{name} {arguments}");
    for (key, value) in &members {
        let is_stop = |stop: &Value| (1..=9).contains(&stop.as_i64().unwrap());
        let fits = match (&name[..3], key.as_str(), value) {
            ("pla", "mode", _) => json!(["rail", "", 7, null]).as_array().unwrap().contains(value),
            ("pla", "ci\"ty&", Value::String(city)) => (2..=5).contains(&city.chars().count()),
            ("pla", "note", Value::String(_) | Value::Null) => true,
            ("pla", "stops", Value::Array(stops)) => stops.len() <= 3 && stops.iter().all(is_stop),
            ("air", "code", Value::String(code)) => {
                code.len() == 3 && code.bytes().all(|byte| byte.is_ascii_uppercase())
            }
            _ => false,
        };
        assert!(fits, "{key} in {name} {arguments}");
    }
}

fn constrain(
    tokenizer: &Tokenizer,
    fields: &Value,
) -> Result<(Prompt, Option<Constraint>), String> {
    let mut body = fields.clone();
    body["messages"] = json!([{"role": "user", "content": "Hi"}]);
    let request = ChatRequest::from_json(&body.to_string()).unwrap();
    let prompt = tokenizer.encode_chat(&request).unwrap();
    let constraint = tokenizer.constraint(&request, &prompt).map_err(|error| error.to_string())?;
    Ok((prompt, constraint))
}

/// Replies of a model with random logits. By its seed it also favours the ids that end a turn, all
/// control ids, or broken characters. It tires, and then prefers whatever closes something.
fn replies(tokenizer: &Tokenizer, fields: &Value) -> Vec<Reply> {
    let (prompt, constraint) = constrain(tokenizer, fields).unwrap();
    let reply = |seed: u8| {
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let mut constraint = constraint.clone().unwrap();
        let mut parser = tokenizer.parser(&prompt);
        for step in 0..3000 {
            let logit = |id: u32| {
                let is_control = tokenizer.text_bytes(id).is_none();
                let bytes = tokenizer.token_bytes(id).unwrap_or_default();
                let favoured = match seed % 4 {
                    0 => false,
                    1 => tokenizer.stop_ids().contains(&id),
                    2 => is_control,
                    _ => step < 40 && str::from_utf8(bytes).is_err(),
                };
                let closes = step > 40 && (is_control || matches!(bytes, b"\"" | b"]" | b"}"));
                let noise = random.next_u32() as f32 / u32::MAX as f32;
                noise + f32::from(favoured) + if closes { 0.3 } else { 0.0 }
            };
            // A model's embedding may be wider than its vocabulary.
            let mut logits: Vec<f32> = (0..tokenizer.vocab_size() as u32 + 9).map(logit).collect();
            constraint.mask(&mut logits).unwrap();
            let (id, best) = (0..).zip(logits).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            assert!(best.is_finite(), "seed {seed} has no way on");
            constraint.push(id).unwrap();
            parser.push(id);
            if tokenizer.stop_ids().contains(&id) {
                return parser.finish().1;
            }
        }
        panic!("seed {seed} did not end: {:?}", parser.finish().1);
    };
    (0..SEEDS).map(reply).collect()
}

/// Whether the mask lets a model write `output`, cut into tokens as the encoder would.
fn allows(tokenizer: &Tokenizer, fields: &Value, output: &str) -> bool {
    let mut constraint = constrain(tokenizer, fields).unwrap().1.unwrap();
    tokenizer.encode_with(output, Controls::Recognised).unwrap().into_iter().all(|id| {
        let mut logits = vec![0.0; tokenizer.vocab_size()];
        constraint.mask(&mut logits).unwrap();
        let allowed = logits[id as usize] == 0.0;
        assert_eq!(constraint.push(id).is_ok(), allowed, "id {id} of {output}");
        allowed
    })
}

fn k3_turn(answer: &str, calls: &[(&str, &str)]) -> String {
    let call = |(name, body): &(&str, &str)| {
        format!("<|open|>call tool=\"{name}\" index=\"1\"<|sep|>{body}<|close|>call<|sep|>")
    };
    let mut tools: String = calls.iter().map(call).collect();
    if !calls.is_empty() {
        tools = format!("<|open|>tools<|sep|>{tools}<|close|>tools<|sep|>");
    }
    format!("Hm.{END_THINKING}{answer}{END_RESPONSE}{tools}{END_MESSAGE}")
}

fn argument(key: &str, kind: &str, value: &str) -> String {
    format!("<|open|>argument key=\"{key}\" type=\"{kind}\"<|sep|>{value}<|close|>argument<|sep|>")
}

fn with_schema(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
}

#[test]
fn a_request_that_demands_nothing_has_no_constraint() {
    for tokenizer in both() {
        for fields in [json!({"tool_choice": "none"}), json!({"tools": tools()})] {
            assert!(constrain(tokenizer, &fields).unwrap().1.is_none());
        }
    }
}

#[test]
fn any_character_may_be_written_as_an_escape() {
    let fields = with_schema(json!({"type": "string", "maxLength": 5}));
    assert!(allows(&GRANITE, &fields, r#""caf\u00e9\ud83d\ude00""#));
    assert!(!allows(&GRANITE, &fields, r#""caf\u00e9\u00e9\u00e9""#));
}

#[test]
fn json_object_gives_an_object() {
    for tokenizer in both() {
        for reply in replies(tokenizer, &json!({"response_format": {"type": "json_object"}})) {
            // Its numbers may be beyond any float.
            serde_json::from_str::<&serde_json::value::RawValue>(&reply.content).unwrap();
            assert!(reply.content.starts_with('{') && reply.finish_reason == FinishReason::Stop);
        }
    }
}

#[test]
fn json_schema_gives_a_value_that_fits_with_or_without_thinking() {
    let mut fields = with_schema(json!({
        "type": "object",
        "properties": {"why": {"type": "string"}, "ok": {"type": "boolean"}},
        "required": ["why", "ok"],
        "additionalProperties": false,
        "x-guidance": {"key_separator": "="},
    }));
    for (tokenizer, effort) in [(&*K3, "low"), (&*K3, "none"), (&*GRANITE, "none")] {
        fields["reasoning_effort"] = effort.into();
        let replies = replies(tokenizer, &fields);
        assert_eq!(replies.iter().any(|reply| !reply.reasoning.is_empty()), effort == "low");
        for reply in replies {
            let value: Value = serde_json::from_str(&reply.content).unwrap();
            assert!(value["why"].is_string() && value["ok"].is_boolean(), "{value}");
            assert_eq!(value.as_object().unwrap().len(), 2);
        }
    }
}

#[test]
fn forced_calls_come_and_fit_their_schemas() {
    let named = json!({"type": "function", "function": {"name": "plan \"trip\""}});
    for tokenizer in both() {
        for (choice, parallel) in
            [(json!("required"), true), (json!("required"), false), (named.clone(), true)]
        {
            let fields =
                json!({"tools": tools(), "tool_choice": choice, "parallel_tool_calls": parallel});
            let mut names = Vec::new();
            for reply in replies(tokenizer, &fields) {
                assert_eq!((&*reply.content, reply.finish_reason), ("", FinishReason::ToolCalls));
                assert!(reply.tool_calls.len() == 1 || (parallel && choice == "required"));
                for call in reply.tool_calls {
                    assert_fits_its_tool(&call.name, &call.arguments);
                    names.push(call.name);
                }
            }
            names.sort();
            names.dedup();
            assert_eq!(names.len(), if choice == named { 1 } else { 3 }, "{names:?}");
        }
    }
}

#[test]
fn k3_may_give_its_arguments_in_any_order_but_each_once() {
    let fields = json!({"tools": tools(), "tool_choice": "required"});
    let city = argument("ci&quot;ty&amp;", "string", "a\"\n\\é");
    let (stops, mode) = (argument("stops", "array", "[1, 2]"), argument("mode", "number", "7"));
    let wrong = argument("stops", "string", "[1]");
    for (arguments, allowed) in [
        (format!("{city}{stops}"), true),
        (format!("{stops}{mode}{city}"), true),
        (format!("{city}{mode}"), false),
        (format!("{city}{stops}{city}"), false),
        (format!("{city}{wrong}"), false),
    ] {
        let turn = k3_turn("", &[("plan &quot;trip&quot;", &arguments)]);
        assert_eq!(allows(&K3, &fields, &turn), allowed, "{arguments}");
    }
}

#[test]
fn the_thinking_is_free_but_only_leads_to_the_answer() {
    let fields = json!({"response_format": {"type": "json_object"}});
    for escape in ["<|end_of_msg|>", "[EOS]", "<|close|>message", "<|open|>", "<|sep|>"] {
        assert!(!allows(&K3, &fields, &format!("Hm.{escape}")), "{escape}");
    }
    // A thinking budget may end in the middle of a character.
    let mut constraint = constrain(&K3, &fields).unwrap().1.unwrap();
    let answer = K3.encode_with(&format!("{{}}{END_RESPONSE}{END_MESSAGE}"), Controls::Recognised);
    for id in [&K3.encode("🦀").unwrap()[..1], K3.end_thinking_ids(), &answer.unwrap()].concat() {
        constraint.push(id).unwrap();
    }
}

#[test]
fn limits_on_calls_leave_the_answer_free() {
    let free = argument("any", "string", "x") + &argument("n", "object", "{\"a\": [1]}");
    let call = r#"{"arguments": {"any": "x"}, "name": "now"}"#;
    let turns = |count: usize| match count {
        0 => [k3_turn("<tool> é", &[]), "<tool> é<|end_of_text|>".to_owned()],
        _ => [
            k3_turn("Well.", &vec![("now", &*free); count]),
            format!("<tool_call>[{}]<|end_of_text|>", vec![call; count].join(", ")),
        ],
    };
    let mut strict = tools();
    strict[2]["function"]["strict"] = true.into();
    for (fields, most) in [
        (json!({"tools": tools(), "tool_choice": "none"}), 0),
        (json!({"tools": tools(), "parallel_tool_calls": false}), 1),
        (json!({"tools": strict}), 0),
    ] {
        for count in 0..3 {
            for (tokenizer, turn) in both().into_iter().zip(turns(count)) {
                assert_eq!(allows(tokenizer, &fields, &turn), count <= most, "{turn} {fields}");
            }
        }
    }
}

#[test]
fn with_tools_and_a_format_the_reply_is_calls_or_json() {
    let mut fields = with_schema(json!({"enum": [1, "a"]}));
    fields["tools"] = tools();
    for tokenizer in both() {
        let replies = replies(tokenizer, &fields);
        let answers = replies.iter().filter(|reply| reply.tool_calls.is_empty());
        assert!((1..replies.len()).contains(&answers.count()));
        for Reply { content, tool_calls, .. } in replies {
            let expected: &[_] = if tool_calls.is_empty() { &["1", "\"a\""] } else { &[""] };
            assert!(expected.contains(&content.trim()), "{content}");
        }
    }
}

#[test]
fn a_recursive_schema_with_an_end_is_followed() {
    let next = json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]});
    let list =
        with_schema(json!({"type": "object", "properties": {"next": next}, "required": ["next"]}));
    assert!(allows(&GRANITE, &list, r#"{"next": {"next": null}}<|end_of_text|>"#));
    assert!(!allows(&GRANITE, &list, r#"{"next": {}}"#));
}

#[test]
fn hundreds_of_tools_and_of_properties_are_within_the_limits() {
    let property = |n: usize| (format!("p{n}"), json!({"type": "integer", "maximum": n}));
    let object =
        |range: std::ops::Range<_>| json!({"properties": Value::from_iter(range.map(property))});
    let mut tools: Vec<_> = (0..510).map(|n| tool(&format!("t{n}"), object(n..n + 2))).collect();
    tools.extend([tool("full", object(0..64)), tool("wide", object(0..500))]);
    let fields = json!({"tools": tools, "tool_choice": "required"});
    let block = "<|open|>json type=\"object\"<|sep|>{\"p499\": 3}<|close|>json<|sep|>";
    let last = argument("p63", "number", "63");
    assert!(allows(&K3, &fields, &k3_turn("", &[("full", &last), ("wide", block), ("t509", "")])));
    let call = r#"<tool_call>[{"arguments": {"p510": 510}, "name": "t509"}]<|end_of_text|>"#;
    assert!(allows(&GRANITE, &fields, call));
    assert!(!allows(&GRANITE, &fields, &call.replace("t509", "t508")));
}

#[test]
fn a_schema_that_cannot_be_guaranteed_is_refused_with_the_cause() {
    let definitions = |count: usize, of: &dyn Fn(Value) -> Value| {
        let link = |n| (format!("d{n}"), of(json!(format!("#/$defs/d{}", n + 1))));
        let mut all = Value::from_iter((0..count).map(link));
        all[format!("d{count}")] = json!({"not": {}});
        json!({"$ref": "#/$defs/d0", "$defs": all})
    };
    let named = |count: usize| Value::from_iter((0..count).map(|n| (n.to_string(), json!({}))));
    let doubling = definitions(40, &|to| {
        let half = json!({"$ref": to, "type": "object"});
        json!({"properties": {"a": half, "b": half}})
    });
    for (schema, cause) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"not": {}, "x-guidance": {"lenient": true}}), "\"not\""),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (json!({"type": "string", "pattern": "("}), "regex"),
        (json!({"$ref": "elsewhere.json"}), "elsewhere.json"),
        (json!({"$ref": "#"}), "refers to itself"),
        (
            json!({"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}),
            "refers to itself",
        ),
        (json!({"description": "x".repeat(300_000)}), "256 KiB"),
        (definitions(7_000, &|to| json!({"$ref": to})), "\"not\""),
        (doubling, "expand too far"),
        (json!({"properties": named(1_000)}), "expand too far"),
        (json!({"properties": named(400), "minProperties": 1}), "expand too far"),
        (json!({"patternProperties": named(10_000)}), "expand too far"),
        (json!({"oneOf": [{"minimum": 1}, {"maximum": 2}]}), "oneOf may overlap"),
        (
            json!({"allOf": vec![json!({"anyOf": [{"minimum": 1}, {"maximum": 2}]}); 40]}),
            "expand too far",
        ),
    ] {
        for tokenizer in both() {
            let error = constrain(tokenizer, &with_schema(schema.clone())).expect_err(cause);
            assert_contains(&error, "the schema of response_format");
            assert_contains(&error, cause);
        }
    }
    let odd = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
    for tokenizer in both() {
        let mut tools = json!([tool("fine", json!({})), tool("odd", odd.clone())]);
        tools[1]["function"]["strict"] = true.into();
        let fields = json!({"tools": tools, "tool_choice": "required"});
        assert_contains(&constrain(tokenizer, &fields).unwrap_err(), "the tool \"odd\"");
    }
}

#[test]
fn rules_that_forbid_nothing_are_accepted_and_names_like_them_are_kept() {
    let optional = json!({"anyOf": [{"not": {}}, {"type": "integer"}]});
    let map = json!({"type": "object", "propertyNames": {"type": "string"}});
    let properties = json!({
        "a": optional,
        "b": {"$ref": "#/properties/a/anyOf/1"},
        "format": {"type": "string", "format": "path"},
        "propertyNames": {"const": {"format": "path"}},
        "z": {"type": "array", "items": map, "uniqueItems": false},
    });
    let fields = with_schema(json!({"type": "object", "properties": properties}));
    let good =
        r#"{"a": 1, "b": 2, "format": "", "propertyNames": {"format": "path"}, "z": [{"k": 1}]}"#;
    assert!(allows(&GRANITE, &fields, good));
    for bad in [r#"{"a": "1""#, r#"{"b": "1""#, r#"{"format": 1"#, r#"{"propertyNames": {}"#] {
        assert!(!allows(&GRANITE, &fields, bad), "{bad}");
    }
}

#[test]
fn a_forced_call_leaves_to_the_model_only_what_cannot_be_enforced() {
    let odd = json!({"required": ["n"], "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]$"},
        "list": {"type": "array", "items": {"type": "integer"}, "uniqueItems": true},
        "n": {"oneOf": [{"type": "integer", "minimum": 1}, {"type": "integer", "maximum": 2}]},
        "slug": {"type": "string", "pattern": "^(?!-)[a-z]+$"},
        "x": {"$ref": "elsewhere.json"},
    }});
    let hopeless = json!({"properties": {"a": {"type": "colour"}}});
    let tools = json!([
        tool("odd", odd),
        tool("hopeless", hopeless),
        tool("endless", json!({"$ref": "#"}))
    ]);
    let fields = json!({"tools": tools, "tool_choice": "required"});
    for (name, arguments, allowed) in [
        ("odd", r#"{"code": "A", "list": [1, 1], "n": 1, "slug": "-", "x": null}"#, true),
        ("odd", r#"{"code": "a", "n": 1}"#, false),
        ("odd", r#"{"list": ["1"], "n": 1}"#, false),
        ("odd", r#"{"n": 1, "slug": 1}"#, false),
        ("odd", "{}", false),
        ("hopeless", r#"{"a": 1}"#, true),
        ("endless", "{}", true),
    ] {
        let call = format!(r#"<tool_call>[{{"arguments": {arguments}, "name": "{name}"}}]"#);
        assert_eq!(allows(&GRANITE, &fields, &call), allowed, "{call}");
    }
    assert!(allows(&K3, &fields, &k3_turn("", &[("hopeless", &argument("a", "number", "1"))])));

    // As JSON it compiles, without its property. As one of K3's arguments it does not.
    let never = json!({"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}});
    let fine = json!({"properties": {"a": {"type": "null"}}, "required": ["a"]});
    let tools = json!([tool("never", never), tool("fine", fine)]);
    let fields = json!({"tools": tools, "tool_choice": "required"});
    assert!(allows(&K3, &fields, &k3_turn("", &[("never", "")])));
    assert!(!allows(&K3, &fields, &k3_turn("", &[("fine", "")])));
}

#[test]
#[ignore = "needs Kimi K3's tokenizer in $DELTAFIN_TEST_DATA/k3-tokenizer"]
fn reference_the_real_vocabulary_may_write_a_call_as_the_encoder_does() {
    let data = std::path::PathBuf::from(std::env::var_os("DELTAFIN_TEST_DATA").unwrap());
    let k3 = Tokenizer::open(data.join("k3-tokenizer")).unwrap();
    let fields = json!({"tools": tools(), "tool_choice": "required"});
    let arguments = argument("note", "string", "今日 🦀 \"x\"\n")
        + &argument("stops", "array", "[1, 2]")
        + &argument("ci&quot;ty&amp;", "string", "Oslo");
    assert!(allows(&k3, &fields, &k3_turn("", &[("plan &quot;trip&quot;", &arguments)])));
    assert!(!allows(&k3, &fields, &k3_turn("No.", &[])));
}
