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

/// `bytes` is the size of `context`.
pub(super) fn render(source: &str, context: Value, bytes: usize) -> Result<String> {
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
    let mut source = String::new();
    write_json(value, 0, &mut source)?;
    Json::first_of(&source).map(|json| json.dump(style)).ok_or_else(|| failure("it is not JSON"))
}

fn write_json(value: &Value, depth: usize, out: &mut String) -> JinjaResult<()> {
    if depth > 2 * json::MAX_DEPTH {
        return Err(failure("the value is nested too deeply for tojson"));
    }
    match value.kind() {
        ValueKind::Undefined | ValueKind::None => out.push_str("null"),
        ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
        ValueKind::Number if value.is_integer() => out.push_str(&value.to_string()),
        // An infinity is what a number beyond the range is read as.
        ValueKind::Number => {
            out.push_str(&format!("{:e}", f64::try_from(value.clone())?).replace("inf", "1e999"));
        }
        kind @ (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) => {
            let is_map = kind == ValueKind::Map;
            out.push(if is_map { '{' } else { '[' });
            for (index, mut item) in value.try_iter()?.enumerate() {
                if index > 0 {
                    out.push(',');
                }
                if is_map {
                    out.push_str(&(json::quote(&item.to_string()) + ":"));
                    item = value.get_item(&item)?;
                }
                write_json(&item, depth + 1, out)?;
            }
            out.push(if is_map { '}' } else { ']' });
        }
        _ => out.push_str(&json::quote(&value.to_string())),
    }
    Ok(())
}
