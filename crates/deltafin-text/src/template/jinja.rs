//! Renders a chat template with the settings and helpers that `transformers` gives it.

use minijinja::{
    AutoEscape, Environment, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, ValueKind},
};

use crate::{
    Error, Result,
    json::{self, Json, Style},
};

/// A template comes with a download, so its work is bounded. Ordinary ones take a few steps a byte.
const BASE_FUEL: u64 = 5_000_000;
const FUEL_PER_BYTE: u64 = 100;
const MAX_INDENT: usize = 16;

type JinjaResult<T> = Result<T, minijinja::Error>;

pub(super) fn render(source: &str, variables: &[(&str, Json)]) -> Result<String> {
    let bytes: usize = variables.iter().map(|(_, value)| value.dump(Style::SPACED).len()).sum();
    let context = Value::from_pairs(variables.iter().map(|(name, value)| (*name, to_value(value))));
    environment(BASE_FUEL + FUEL_PER_BYTE * bytes as u64)
        .and_then(|environment| environment.render_named_str("chat template", source, context))
        .map_err(|error| Error::Template(error.to_string()))
}

fn environment<'a>(fuel: u64) -> JinjaResult<Environment<'a>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(fuel));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json_text);
    environment
        .add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    Ok(environment)
}

fn failure(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `json.dumps`. Jinja's own filter would escape HTML and sort the keys.
fn to_json_text(value: &Value, options: Kwargs) -> JinjaResult<String> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let style = Style {
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        comma: if indent.is_some() { "," } else { ", " },
        indent,
        ..Style::SPACED
    };
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("tojson does not support ensure_ascii"));
    }
    options.assert_all_used()?;
    Ok(to_json(value, 0)?.dump(style))
}

fn to_value(json: &Json) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(value) => Value::from(*value),
        Json::String(text) => Value::from(text.as_str()),
        Json::Number(text) => match text.parse::<i128>() {
            Ok(integer) => Value::from(integer),
            Err(_) => Value::from(text.parse().unwrap_or(f64::NAN)),
        },
        Json::Array(items) => items.iter().map(to_value).collect(),
        Json::Object(members) => {
            Value::from_pairs(members.iter().map(|(key, value)| (key.as_str(), to_value(value))))
        }
    }
}

fn to_json(value: &Value, depth: usize) -> JinjaResult<Json> {
    if depth > 2 * json::MAX_DEPTH {
        return Err(failure("the value is nested too deeply for tojson"));
    }
    Ok(match value.kind() {
        ValueKind::Undefined | ValueKind::None => Json::Null,
        ValueKind::Bool => Json::Bool(value.is_true()),
        ValueKind::Number if value.is_integer() => Json::Number(value.to_string()),
        ValueKind::Number => Json::float(value.clone().try_into()?),
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(|item| to_json(&item, depth + 1));
            Json::Array(items.collect::<JinjaResult<_>>()?)
        }
        ValueKind::Map => {
            let member =
                |key: Value| Ok((key.to_string(), to_json(&value.get_item(&key)?, depth + 1)?));
            Json::Object(value.try_iter()?.map(member).collect::<JinjaResult<_>>()?)
        }
        _ => Json::String(value.to_string()),
    })
}
