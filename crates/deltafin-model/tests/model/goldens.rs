//! Outputs of independent implementations: mlx-lm for K3, transformers for the others.

use deltafin_model::{Feed, Model, Settings, Spine};
use safetensors::SafeTensors;
use serde_json::Value;

use crate::{all_logits, assert_close, fixture, generate, json};

pub(crate) const LOGIT_TOLERANCE: f32 = 1e-3;

pub(crate) struct Golden {
    pub(crate) json: Value,
    tensors: Vec<u8>,
}

impl Golden {
    pub(crate) fn of(model: &str) -> Self {
        let tensors = std::fs::read(fixture(model).join("golden.safetensors")).unwrap();
        Self { json: json(&fixture(model).join("golden.json")), tensors }
    }

    fn words(&self, name: &str) -> Vec<u32> {
        let tensor = SafeTensors::deserialize(&self.tensors).unwrap().tensor(name).unwrap();
        tensor.data().as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
    }

    pub(crate) fn floats(&self, name: &str) -> Vec<f32> {
        self.words(name).into_iter().map(f32::from_bits).collect()
    }

    #[track_caller]
    fn assert_matches(&self, found: &[f32], name: &str) {
        let expected = self.floats(name);
        assert_close(
            found,
            &expected,
            1e-4 * expected.iter().fold(0.0, |most, x| x.abs().max(most)),
        );
    }
}

pub(crate) fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

pub(crate) fn check_k3_case(model: &Model, golden: &Golden, case: &Value) {
    let (name, greedy) = (case["name"].as_str().unwrap(), ids(&case["greedy_ids"]));
    let settings = Settings::default().max_new(greedy.len());
    let (found, logits) = generate(&mut model.session(), &ids(&case["prompt_ids"]), &settings);
    assert_eq!(found, greedy, "{name}");
    assert_close(&logits[0], &golden.floats(&format!("{name}.last_logits")), LOGIT_TOLERANCE);
    assert_close(
        &logits[greedy.len() - 1],
        &golden.floats(&format!("{name}.final_step_logits")),
        LOGIT_TOLERANCE,
    );
}

#[test]
fn tiny_k3_gives_the_golden_ids_and_logits_with_the_released_spine() {
    let (model, golden) = (Model::open(fixture("tiny-k3")).unwrap(), Golden::of("tiny-k3"));
    assert_eq!(model.plan().spine, Spine::Bf16);
    for case in 0..3 {
        check_k3_case(&model, &golden, &golden.json["cases"][case]);
    }
}

#[test]
fn tiny_k3_gives_the_golden_ids_and_logits_with_the_int8_spine() {
    let model = Model::builder(fixture("tiny-k3")).spine(Spine::Int8).open().unwrap();
    let golden = Golden::of("tiny-k3");
    check_k3_case(&model, &golden, &golden.json["int8_case"]);
}

#[test]
fn each_layer_of_tiny_k3_gives_the_golden_routes_and_running_sum() {
    let (model, golden) = (Model::open(fixture("tiny-k3")).unwrap(), Golden::of("tiny-k3"));
    let prompt = ids(&golden.json["cases"][1]["prompt_ids"]);
    let mut pass = model.pass([Feed::ids(model.sequence(), &prompt).logits(7)]);
    for layer in 0..10 {
        pass.advance().unwrap();
        golden
            .assert_matches(&pass.hidden().unwrap().concat(), &format!("p7.layers.{layer}.hidden"));
        assert_eq!(pass.routes().is_some(), layer > 0);
        if let Some((ids, weights)) = pass.routes() {
            let mut routes: Vec<_> = ids.iter().copied().zip(weights.iter().copied()).collect();
            routes.chunks_mut(16).for_each(|row| row.sort_by_key(|&(id, _)| id));
            let (ids, weights): (Vec<_>, Vec<_>) = routes.into_iter().unzip();
            assert_eq!(ids, golden.words(&format!("p7.layers.{layer}.route_ids")));
            golden.assert_matches(&weights, &format!("p7.layers.{layer}.route_weights"));
        }
    }
    assert_close(
        &pass.finish().unwrap()[0].logits.concat(),
        &golden.floats("p7.logits"),
        LOGIT_TOLERANCE,
    );
}

#[test]
fn the_tiny_transformers_give_the_golden_ids_logits_and_routes() {
    for (fixture_name, routed) in [("tiny-granite-moe", true), ("tiny-qwen3", false)] {
        let (model, golden) =
            (Model::open(fixture(fixture_name)).unwrap(), Golden::of(fixture_name));
        for case in golden.json["cases"].as_array().unwrap() {
            let (name, prompt, greedy) = (
                case["name"].as_str().unwrap(),
                ids(&case["prompt_ids"]),
                ids(&case["greedy_ids"]),
            );
            assert_eq!(
                generate(&mut model.session(), &prompt, &Settings::default().max_new(24)).0,
                greedy
            );

            let whole = [&prompt, &greedy[..23]].concat();
            assert_close(
                &all_logits(&model, &whole).concat(),
                &golden.floats(&format!("{name}.logits")),
                LOGIT_TOLERANCE,
            );
            let mut pass = model.pass([Feed::ids(model.sequence(), &whole)]);
            for layer in (0..model.layers()).filter(|_| routed) {
                pass.advance().unwrap();
                assert_eq!(
                    pass.routes().unwrap().0,
                    golden.words(&format!("{name}.layers.{layer}.expert_ids"))
                );
            }
        }
    }
}
