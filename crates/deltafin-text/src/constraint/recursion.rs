//! Finds a schema whose every value would have to contain another, so that no reply could end.
//! llguidance accepts such a schema, and the model would write until its token limit.

use serde_json::Value;

/// Beyond these the schema has the benefit of the doubt.
const MAX_STEPS: usize = 100_000;
const MAX_DEPTH: usize = 200;

pub(super) fn recurses_forever(schema: &Value) -> bool {
    Walk { root: schema, entered: Vec::new(), steps: 0 }.recurses_forever(schema)
}

struct Walk<'a> {
    root: &'a Value,
    /// The schemas that the present one is a necessary part of.
    entered: Vec<&'a Value>,
    steps: usize,
}

impl<'a> Walk<'a> {
    fn recurses_forever(&mut self, schema: &'a Value) -> bool {
        self.steps += 1;
        if self.steps > MAX_STEPS || self.entered.len() > MAX_DEPTH || !schema.is_object() {
            return false;
        }
        if self.entered.iter().any(|&outer| std::ptr::eq(outer, schema)) {
            return true;
        }
        let list = |key: &str| schema[key].as_array().map_or(&[][..], Vec::as_slice);
        let pointer = schema["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
        let mut needed = Vec::from_iter(pointer.and_then(|pointer| self.root.pointer(pointer)));
        needed.extend(list("allOf"));
        if schema["type"] == "object" {
            let keys = list("required").iter().filter_map(Value::as_str);
            needed.extend(keys.map(|key| &schema["properties"][key]));
        }

        self.entered.push(schema);
        let endless = needed.into_iter().any(|part| self.recurses_forever(part))
            || [list("anyOf"), list("oneOf")].into_iter().any(|options| {
                !options.is_empty() && options.iter().all(|option| self.recurses_forever(option))
            });
        self.entered.pop();
        endless
    }
}
