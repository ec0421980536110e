//! Changing single bytes mostly breaks the syntax of JSON, and so reaches only the JSON library.
//! This changes whole values instead.

use libfuzzer_sys::fuzzer_mutate;
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde_json::{Value, json};

/// Has the contract of [`fuzzer_mutate`], to which it leaves a quarter of the changes.
pub fn mutate_json(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut random = SmallRng::seed_from_u64(seed.into());
    if random.random_ratio(3, 4)
        && let Ok(mut root) = serde_json::from_slice::<Value>(&data[..size])
    {
        let mut places = Vec::new();
        pointers(&root, String::new(), &mut places);
        let other = root.pointer(places.choose(&mut random).unwrap()).unwrap().clone();
        change(root.pointer_mut(places.choose(&mut random).unwrap()).unwrap(), other, &mut random);
        let text = root.to_string();
        if text.len() <= max_size {
            data[..text.len()].copy_from_slice(text.as_bytes());
            return text.len();
        }
    }
    fuzzer_mutate(data, size, max_size)
}

fn pointers(value: &Value, here: String, all: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            (0..).zip(items).for_each(|(at, item)| pointers(item, format!("{here}/{at}"), all));
        }
        Value::Object(members) => {
            for (key, member) in members {
                let key = key.replace('~', "~0").replace('/', "~1");
                pointers(member, format!("{here}/{key}"), all);
            }
        }
        _ => {}
    }
    all.push(here);
}

/// `other` is a value from elsewhere in the same document.
fn change(value: &mut Value, other: Value, random: &mut SmallRng) {
    match (random.random_range(0..8), &mut *value) {
        (0, _) => *value = other,
        (1, _) => {
            let odd = [json!(null), json!(-1), json!(1e300), json!(""), json!([]), json!({})];
            *value = odd.choose(random).unwrap().clone();
        }
        (2..5, Value::Number(number)) => {
            let n = number.as_u64().unwrap_or(0);
            let near = [0, n / 2, n.wrapping_sub(1), n.wrapping_add(1), n.wrapping_mul(2)];
            *value = json!(near.choose(random));
        }
        (_, Value::Number(_)) => {
            let power = 1u64.checked_shl(random.random_range(0..=64)).unwrap_or(0);
            *value = json!(power.wrapping_sub(random.random_range(0..2)));
        }
        (_, Value::Bool(flag)) => *flag = !*flag,
        (_, Value::String(text)) => {
            let mut bytes = [text.as_bytes(), &[0; 32]].concat();
            let room = bytes.len();
            let size = fuzzer_mutate(&mut bytes, text.len(), room);
            *text = String::from_utf8_lossy(&bytes[..size]).into_owned();
        }
        (2..5, Value::Array(items)) if !items.is_empty() => {
            items.remove(random.random_range(0..items.len()));
        }
        (_, Value::Array(items)) => items.push(items.choose(random).cloned().unwrap_or(other)),
        (2..5, Value::Object(members)) if !members.is_empty() => {
            let key = members.keys().nth(random.random_range(0..members.len())).unwrap().clone();
            members.remove(&key);
        }
        (_, Value::Object(members)) if other.is_object() => {
            members.extend(other.as_object().unwrap().clone());
        }
        _ => *value = other,
    }
}
