//! The vision tower against its goldens, and prompts with images against themselves.

use std::fs;

use deltafin_kernels::{Backend, Isa};
use deltafin_model::internal::Tower;
use deltafin_model::text::{ChatRequest, Image, Message, Prompt, ScaledImage};
use deltafin_model::{Error, Model, OpenOptions, Session, Settings, Spine, Step};
use deltafin_storage::Weights;
use deltafin_tests::{assert_contains, full_size, vision};
use serde_json::{Value, json};

use crate::goldens::{Golden, LOGIT_TOLERANCE, ids};
use crate::indexer::MLA_SHARDS;
use crate::{assert_close, assert_same_bits, edited_k3, fixture};

fn image(name: &str) -> Image {
    Image::new(name, vision::image_bytes(name))
}

fn request(system: &str, name: &str) -> ChatRequest {
    ChatRequest::new(vec![Message::system(system), Message::user("What?").with_image(image(name))])
}

pub(crate) fn prompt(model: &Model, system: &str, name: &str) -> Prompt {
    model.tokenizer().unwrap().encode_chat(&request(system, name)).unwrap()
}

/// The tokens, and the logits that each was chosen from.
pub(crate) fn answer(
    session: &mut Session,
    prompt: &Prompt,
    max_new: usize,
) -> (Vec<u32>, Vec<Vec<f32>>) {
    let settings = Settings::default().max_new(max_new);
    let mut generation = session.generate_from(prompt.into(), &settings).unwrap();
    let (mut ids, mut logits) = (vec![], vec![]);
    while let Some(id) = generation.next() {
        ids.push(id.unwrap());
        logits.push(generation.logits().to_vec());
    }
    (ids, logits)
}

pub(crate) fn check_case(model: &Model, session: &mut Session, case: &Value) {
    let (golden, name) = (Golden::of("tiny-k3-vision"), case["name"].as_str().unwrap());
    let request = ChatRequest::from_json(&case["request"].to_string()).unwrap();
    let (found, logits) =
        answer(session, &model.tokenizer().unwrap().encode_chat(&request).unwrap(), 16);
    assert_eq!(found, ids(&case["greedy_ids"]), "{name}");
    assert_close(&logits[0], &golden.floats(&format!("{name}.last_logits")), LOGIT_TOLERANCE);
    assert_close(
        &logits[15],
        &golden.floats(&format!("{name}.final_step_logits")),
        LOGIT_TOLERANCE,
    );
}

fn rows(tower: &Tower, ops: &Backend, image: &ScaledImage) -> Vec<f32> {
    let mut pass = tower.start(ops, image);
    (0..tower.layers()).filter_map(|_| pass.advance(tower, ops).unwrap()).last().unwrap()
}

/// Of every image but the JPEG, whose last bits are the decoder's own.
pub(crate) fn check_rows(ops: &Backend) {
    let (dir, golden) = (vision::checkpoint(), Golden::of("tiny-k3-vision"));
    let tower = Tower::open(&Weights::open(&dir, &OpenOptions::default()).unwrap()).unwrap();
    let tokenizer = deltafin_model::text::Tokenizer::open(&dir).unwrap();
    for case in
        golden.json["images"].as_array().unwrap().iter().filter(|case| case["pixels"] != "jpeg")
    {
        let name = case["name"].as_str().unwrap();
        let prompt = tokenizer.encode_chat(&request("", &format!("{name}.png"))).unwrap();
        let expected = golden.floats(&format!("{name}.rows"));
        let largest = expected.iter().fold(0.0, |most, x| x.abs().max(most));
        assert_close(&rows(&tower, ops, prompt.images()[0].scaled()), &expected, 2e-5 * largest);
    }
}

#[test]
fn the_tower_gives_the_golden_rows() {
    check_rows(&Backend::cpu(Isa::best(), 2).unwrap());
}

#[test]
fn one_session_gives_the_golden_ids_and_logits_of_every_case() {
    let dir = vision::checkpoint();
    let model = Model::open(&dir).unwrap();
    let mut session = model.session();
    for case in vision::cases().iter().filter(|case| case["pixels"] != "jpeg") {
        check_case(&model, &mut session, case);
    }
}

#[test]
fn a_chat_takes_images_and_an_int8_spine_leaves_the_tower_as_released() {
    let (dir, case) = (vision::checkpoint(), vision::case("two_images"));
    let request = ChatRequest::from_json(&case["request"].to_string()).unwrap();
    let mut session = Model::open(&dir).unwrap().session();
    let reply = session.chat(&request, &Settings::default().max_new(16)).unwrap().finish().unwrap();
    assert_eq!(reply.content, case["content"]);

    let model = Model::builder(&dir).spine(Spine::Int8).open().unwrap();
    let prompt = prompt(&model, "", "rgb.png");
    let (image, rows) = (prompt.images()[0].positions(), {
        let tower = Tower::open(&Weights::open(&dir, &OpenOptions::default()).unwrap()).unwrap();
        rows(&tower, &Backend::cpu(Isa::best(), 1).unwrap(), prompt.images()[0].scaled())
    });
    let given = deltafin_model::Input::from(prompt.ids[..image.start].to_vec());
    let given = given.embeddings(789, image.len(), rows).tokens(&prompt.ids[image.end..]);
    let mut session = model.session();
    let mut generation = session.generate_from(given, &Settings::default().max_new(1)).unwrap();
    generation.next().unwrap().unwrap();
    assert_same_bits(&answer(&mut model.session(), &prompt, 1).1, &[generation.logits().to_vec()]);
}

#[test]
fn k31_reads_images_and_its_indexers_choose_among_their_rows() {
    let with_top_k = |top_k: usize| {
        let (dir, k31) = (vision::checkpoint(), fixture("tiny-k3.1"));
        for shard in MLA_SHARDS.map(|shard| format!("model-{shard}-of-000013.safetensors")) {
            fs::copy(k31.join(&shard), dir.path().join(shard)).unwrap();
        }
        let (path, mut config) =
            (dir.path().join("config.json"), crate::json(&k31.join("config.json")));
        config["vision_config"] = crate::json(&path)["vision_config"].take();
        config["text_config"]["dsa_config"]["index_topk"] = json!(top_k);
        fs::write(path, config.to_string()).unwrap();
        (Model::open(&dir).unwrap(), dir)
    };
    // Where every position is chosen, the other weights give K3's goldens.
    let (dense, _dir) = with_top_k(2048);
    check_case(&dense, &mut dense.session(), &vision::case("two_images"));

    let (sparse, _dir) = with_top_k(19);
    let [first, twin] = ["rgb.png", "rgb_twin.png"].map(|name| prompt(&sparse, "", name));
    let mut session = sparse.session();
    let [first_logits, twin_logits] = [&first, &twin].map(|it| answer(&mut session, it, 2).1);
    assert_same_bits(&twin_logits, &answer(&mut sparse.session(), &twin, 2).1);
    assert_ne!(first_logits, twin_logits);
    assert_ne!(first_logits, answer(&mut dense.session(), &first, 2).1);
}

#[test]
fn an_image_is_computed_once_and_its_memory_is_held_only_while_it_is_in_the_tower() {
    let dir = vision::checkpoint();
    let model = Model::open(&dir).unwrap();
    let (first, free) = (prompt(&model, "A", "large.png"), model.free_memory());
    let mut session = model.session();
    let mut generation = session.generate_from((&first).into(), &Settings::default()).unwrap();
    let progress = [(); 3].map(|()| match generation.step().unwrap() {
        Step::Working { done } => done,
        other => panic!("{other:?}"),
    });
    assert!(progress[0] > 0.0 && progress.is_sorted_by(|a, b| a < b) && model.free_memory() < free);
    drop(generation);
    drop(session);
    assert_eq!((model.images_computed(), model.free_memory()), (0, free));

    answer(&mut model.session(), &first, 1);
    let second = prompt(&model, "B", "large.png");
    let recalled = answer(&mut model.session(), &second, 2).1;
    assert_eq!((model.images_computed(), model.free_memory()), (1, free - 28 * 128 * 4));
    assert!(model.forget_an_image() && model.free_memory() == free);
    assert_same_bits(&answer(&mut model.session(), &second, 2).1, &recalled);
    assert_eq!(model.images_computed(), 2);
}

#[test]
fn in_any_memory_an_image_gives_the_same_bits_or_is_refused_at_once() {
    let dir = vision::checkpoint();
    let builder = || Model::builder(&dir).threads(1);
    let roomy = builder().open().unwrap();
    let prompt = prompt(&roomy, &"mill ".repeat(40), "large.png");
    let expected = answer(&mut roomy.session(), &prompt, 2).1;
    let Err(Error::Memory { needed, .. }) = builder().ram(0).open() else {
        panic!("no RAM was enough")
    };
    let (mut refusals, mut answers) = (0, 0);
    for spare in (0..12).map(|step| step * 200_000) {
        let model = builder().ram(needed + spare).open().unwrap();
        match model.session().generate_from((&prompt).into(), &Settings::default()).err() {
            Some(Error::ContextExceeded { .. }) => {}
            Some(error) => {
                assert_contains(&error.to_string(), "large.png is an image of 28 tokens");
                refusals += 1;
            }
            None => {
                assert_same_bits(&answer(&mut model.session(), &prompt, 2).1, &expected);
                answers += 1;
            }
        }
    }
    assert!(refusals > 0 && answers > 0, "{refusals} and {answers}");
}

#[test]
fn a_tower_that_is_missing_or_unknown_is_named_and_text_still_works() {
    let without = edited_k3(|_| ());
    fs::remove_file(without.path().join("model-00013-of-000013.safetensors")).unwrap();
    let with = |key: &str, value| edited_k3(|config| config["vision_config"][key] = value);
    let foreign = prompt(&Model::open(fixture("tiny-k3")).unwrap(), "", "dot.png");
    for (dir, reason) in [
        (without, "model-00013-of-000013.safetensors"),
        (with("norm_type", json!("layernorm")), "`norm_type`"),
        (with("vt_intermediate_size", json!(32)), "mlp.fc0.weight"),
        (with("vt_num_attention_heads", json!(3)), "`qkv_hidden_size`"),
    ] {
        let (mut session, settings) =
            (Model::open(&dir).unwrap().session(), Settings::default().max_new(1));
        let error = session.chat(&request("", "dot.png"), &settings).err().unwrap().to_string();
        assert!(error.starts_with("dot.png is an image, which this model cannot read"), "{error}");
        assert_contains(&error, reason);
        assert!(session.generate_from((&foreign).into(), &settings).is_err());
        assert_eq!(session.generate(&[1, 2], &settings).unwrap().count(), 1);
    }
}

#[test]
fn the_real_tower_opens_and_a_screenshot_needs_less_than_a_gigabyte() {
    let dir = tempfile::tempdir().unwrap();
    full_size::write(dir.path()).unwrap();
    let tower =
        Tower::open(&Weights::open(&dir, &OpenOptions::default().allow_zeros()).unwrap()).unwrap();
    // Only its header is read.
    let gif = [
        &b"GIF89a\x80\x07\x38\x04\x80\0\0"[..],
        &[0; 6],
        b",\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;",
    ]
    .concat();
    let screenshot =
        deltafin_model::text::ImageLimits::default().fit(&Image::new("", gif)).unwrap();
    let need = tower.need(&Backend::cpu(Isa::best(), 1).unwrap(), &screenshot);
    assert_eq!((tower.layers(), screenshot.tokens()), (29, 2691));
    assert!((200_000_000..1_000_000_000).contains(&(need.working + need.ram)), "{need:?}");
}
