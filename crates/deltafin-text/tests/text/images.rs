//! From an image's file to its canvas and its place in a prompt.

use std::io::Cursor;

use deltafin_text::{Canvas, Error, Image, ImageLimits, Message, Prompt};
use image::codecs::{png::PngEncoder, webp::WebPEncoder};
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage};
use proptest::prelude::*;
use safetensors::SafeTensors;
use serde_json::json;

use crate::*;

fn vision(name: &str) -> Vec<u8> {
    fs::read(fixture("tiny-k3-vision").join(name)).unwrap()
}

fn golden() -> Value {
    serde_json::from_slice(&vision("golden.json")).unwrap()
}

/// Tiny K3's tokenizer with a changed `preprocessor_config.json`.
fn tokenizer_with(edit: impl FnOnce(&mut Value)) -> Tokenizer {
    let dir = TempDir::new().unwrap();
    for name in ["tiktoken.model", "tokenizer_config.json"] {
        fs::copy(fixture("tiny-k3-tokenizer").join(name), dir.path().join(name)).unwrap();
    }
    let mut config: Value = serde_json::from_slice(&vision("preprocessor_config.json")).unwrap();
    edit(&mut config["media_proc_cfg"]);
    fs::write(dir.path().join("preprocessor_config.json"), config.to_string()).unwrap();
    Tokenizer::open(dir).unwrap()
}

fn prompt_of(tokenizer: &Tokenizer, bytes: &[u8]) -> Result<Prompt> {
    let message = Message::user("Hi").with_image(Image::new("the file", bytes.to_vec()));
    tokenizer.encode_chat(&ChatRequest::new(vec![message]))
}

fn canvas_of(tokenizer: &Tokenizer, bytes: &[u8]) -> Canvas {
    prompt_of(tokenizer, bytes).unwrap().images()[0].scaled().canvas().unwrap()
}

fn refusal(bytes: &[u8]) -> String {
    let message = prompt_of(&K3, bytes).unwrap_err().to_string();
    assert!(message.starts_with("the file is "), "{message}");
    message
}

/// It has few enough colours for a GIF.
fn pattern() -> RgbImage {
    RgbImage::from_fn(31, 17, |x, y| Rgb([x as u8 / 2 * 16, y as u8 / 2 * 30, 77]))
}

fn saved(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

#[test]
fn every_canvas_is_the_golden_one() {
    let (tokenizer, tensors) = (tokenizer_with(|_| ()), vision("golden.safetensors"));
    let tensors = SafeTensors::deserialize(&tensors).unwrap();
    for case in golden()["images"].as_array().unwrap() {
        let prompt = prompt_of(&tokenizer, &vision(case["file"].as_str().unwrap())).unwrap();
        let (image, name) = (prompt.images()[0].scaled(), case["name"].as_str().unwrap());
        let (canvas, expected) =
            (image.canvas().unwrap(), tensors.tensor(&format!("{name}.canvas")).unwrap());
        assert_eq!(json!([image.size(), image.tokens()]), json!([case["scaled"], case["rows"]]));
        assert_eq!([canvas.size[1], canvas.size[0], 3], expected.shape());
        let pairs = canvas.pixels.as_flattened().iter().zip(expected.data());
        let furthest = pairs.map(|(a, b)| a.abs_diff(*b)).max().unwrap();
        // JPEG leaves the last bits to the decoder.
        assert!(furthest <= if case["pixels"] == "jpeg" { 4 } else { 0 }, "{name}: {furthest}");
    }
}

#[test]
fn every_request_gives_the_golden_ids_with_its_images_in_the_prompts_order() {
    let tokenizer = tokenizer_with(|_| ());
    for line in String::from_utf8(vision("cases.jsonl")).unwrap().lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let request = ChatRequest::from_json(&case["request"].to_string()).unwrap();
        let prompt = tokenizer.encode_chat(&request).unwrap();
        assert_eq!(json!(prompt.ids), case["prompt_ids"], "{}", case["name"]);
        let pads = (0..prompt.ids.len()).filter(|&at| prompt.ids[at] == 789);
        assert!(pads.eq(prompt.images().iter().flat_map(|image| image.positions())));
        for (image, name) in prompt.images().iter().zip(case["images"].as_array().unwrap()) {
            let ending = if name == "photo" { "jpg" } else { "png" };
            let file = vision(&format!("images/{}.{ending}", name.as_str().unwrap()));
            assert_eq!(image.digest(), prompt_of(&tokenizer, &file).unwrap().images()[0].digest());
        }
    }
}

#[test]
fn the_released_limits_give_the_golden_sizes() {
    for case in golden()["real_sizes"].as_array().unwrap() {
        let size = serde_json::from_value(case["size"].clone()).unwrap();
        assert_eq!(json!(ImageLimits::default().scale(size)), case["scaled"]);
    }
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_bound_on_the_tokens_holds_and_leaves_smaller_images_alone(
        size in [prop_oneof![1..60usize, 1..9000usize, 1..131_073usize], prop_oneof![1..60usize, 1..9000usize, 1..131_073usize]],
        most in prop_oneof![1..5usize, 1..20_000usize],
    ) {
        let tokens = |[width, height]: [usize; 2]| width.div_ceil(28) * height.div_ceil(28);
        let (usual, bounded) = (ImageLimits::default().scale(size), ImageLimits::default().tokens(most).scale(size));
        assert!(tokens(bounded) <= most && (tokens(usual) > most || bounded == usual));
        assert!(tokens(bounded) >= tokens(usual).min(most) / 3, "{bounded:?} is needlessly small");
    }
}

#[test]
fn the_digest_follows_the_pixels_whatever_the_format() {
    let digest = |bytes: &[u8]| *prompt_of(&K3, bytes).unwrap().images()[0].digest();
    let (png, mut other) = (saved(pattern(), ImageFormat::Png), pattern());
    for file in [
        saved(pattern(), ImageFormat::WebP),
        saved(pattern(), ImageFormat::Gif),
        saved(DynamicImage::from(pattern()).to_rgba16(), ImageFormat::Png),
        [&png[..], b"a video that a phone has appended"].concat(),
    ] {
        assert_eq!(digest(&file), digest(&png));
    }
    other[(30, 16)][2] += 1;
    assert_ne!(digest(&saved(other, ImageFormat::Png)), digest(&png));
    let smaller = prompt_of(&K3.clone().image_tokens(1), &png).unwrap();
    assert_ne!(*smaller.images()[0].digest(), digest(&png));
}

#[test]
fn all_eight_orientations_are_applied() {
    fn write(mut encoder: impl ImageEncoder, exif: Vec<u8>) {
        encoder.set_exif_metadata(exif).unwrap();
        DynamicImage::from(pattern()).write_with_encoder(encoder).unwrap();
    }
    for value in 1..=8u8 {
        let (stored, (width, height)) = (pattern(), if value >= 5 { (17, 31) } else { (31, 17) });
        let upright = RgbImage::from_fn(width, height, |x, y| {
            let x = if [2, 3, 6, 7].contains(&value) { width - 1 - x } else { x };
            let y = if [3, 4, 7, 8].contains(&value) { height - 1 - y } else { y };
            stored[if value >= 5 { (y, x) } else { (x, y) }]
        });
        let exif =
            [b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0", &[value][..], &[0; 7]].concat();
        let (mut png, mut webp) = (Vec::new(), Vec::new());
        write(PngEncoder::new(&mut png), exif.clone());
        write(WebPEncoder::new_lossless(&mut webp), [b"Exif\0\0", &exif[..]].concat());
        let expected = canvas_of(&K3, &saved(upright, ImageFormat::Png));
        assert!(canvas_of(&K3, &png) == expected && canvas_of(&K3, &webp) == expected, "{value}");
    }
}

#[test]
fn a_file_that_is_cut_is_refused_and_no_changed_byte_makes_a_panic() {
    for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif] {
        let file = saved(pattern(), format);
        // A GIF's last bytes hold no pixels.
        for len in 0..file.len() - if format == ImageFormat::Gif { 4 } else { 0 } {
            refusal(&file[..len]);
            let is_seen_early = Image::new("", file[..len].to_vec()).size().is_err();
            assert!(is_seen_early || format == ImageFormat::Gif);
            let mut changed = file.clone();
            changed[len] ^= 0x15;
            _ = prompt_of(&K3, &changed);
        }
    }
    let mut damaged = saved(pattern(), ImageFormat::Png);
    damaged[60] ^= 1;
    assert_contains(&refusal(&damaged), "cannot be decoded");
}

#[test]
fn an_animation_whose_picture_is_not_of_its_frames_size_is_refused_from_the_header() {
    let file = fs::read(fixture("animated.webp")).unwrap();
    assert_eq!(canvas_of(&K3, &file).size, [56, 28]);
    let picture = file.windows(4).position(|kind| kind == b"VP8 ").unwrap();
    for at in 0..file.len() {
        for bit in 0..8 {
            let mut changed = file.clone();
            changed[at] ^= 1 << bit;
            let size = Image::new("", changed.clone()).size();
            assert!(size.is_err() || ![picture + 14, picture + 16].contains(&at));
            if size.is_ok_and(|[width, height]| width * height < 10_000)
                && let Err(error) = prompt_of(&K3, &changed)
            {
                assert!(!error.to_string().contains("its decoder has failed"), "{at}, {bit}");
            }
        }
    }
}

#[test]
fn a_png_may_have_its_orientation_last_and_megabytes_of_text() {
    let plain = saved(pattern(), ImageFormat::Png);
    let with = |at: usize, kind: &[u8], data: &[u8]| {
        let (len, chunk) = ((data.len() as u32).to_be_bytes(), [kind, data].concat());
        let sum =
            (crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32IsoHdlc, &chunk) as u32).to_be_bytes();
        canvas_of(&K3, &[&plain[..at], &len, &chunk, &sum, &plain[at..]].concat())
    };
    let exif = [&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06"[..], &[0; 7]].concat();
    let turned = saved(image::imageops::rotate90(&pattern()), ImageFormat::Png);
    assert!(with(plain.len() - 12, b"eXIf", &exif) == canvas_of(&K3, &turned));
    let text = [&b"XML:com.adobe.xmp\0\0\0\0\0"[..], &vec![b'x'; 20 << 20]].concat();
    assert!(with(33, b"iTXt", &text) == canvas_of(&K3, &plain));
}

#[test]
fn many_large_images_are_refused_before_any_is_decoded() {
    let mut gif = saved(pattern(), ImageFormat::Gif);
    gif[6..10].copy_from_slice(&[0, 32, 0, 32]);
    let images = vec![Image::new("", gif); 65];
    let request =
        ChatRequest::new(vec![images.into_iter().fold(Message::user(""), Message::with_image)]);
    assert_contains(&K3.encode_chat(&request).unwrap_err().to_string(), "pixels in all");
}

#[test]
fn a_video_and_an_image_beyond_the_limits_are_refused_from_the_header() {
    assert_contains(&refusal(b"\0\0\0\x18ftypmp42\0\0\0\0"), "if it is a video");
    let mut gif = saved(pattern(), ImageFormat::Gif);
    gif[6..10].fill(0xff);
    assert_contains(&refusal(&gif), "65535 x 65535 pixels, and the limit is");
    let strip = saved(RgbImage::new(Image::MAX_SIDE as u32 + 1, 1), ImageFormat::Png);
    assert_contains(&refusal(&strip), "131072 on a side");
    assert_contains(&refusal(&vec![0; Image::MAX_BYTES + 1]), "larger than 64 MiB");

    // Decoding would find this one damaged.
    gif[6..10].fill(0x10);
    gif.truncate(gif.len() - 30);
    let error = prompt_of(&K3.clone().give_up_beyond(1000), &gif).unwrap_err();
    assert!(matches!(error, Error::TooLongWithImages { tokens: 16_000.., limit: 1000 }), "{error}");
}

#[test]
fn a_model_that_reads_no_images_says_why_except_in_a_tools_result() {
    let unknown = tokenizer_with(|config| config["image_std"][1] = json!(0.25));
    for (tokenizer, reason) in [(&*GRANITE, "no vision tower"), (&unknown, "`image_std`")] {
        assert_contains(&prompt_of(tokenizer, b"").unwrap_err().to_string(), reason);
        let request = ChatRequest::new(vec![
            Message::assistant("").with_tool_call("a", "look", "{}"),
            Message::tool("a", "").with_image(Image::new("", Vec::new())),
        ]);
        let prompt = tokenizer.encode_chat(&request).unwrap();
        assert_contains(&tokenizer.decode(&prompt.ids).unwrap(), "can read only text");
        assert!(prompt.images().is_empty());
    }
}

#[test]
fn only_a_data_url_is_taken_and_its_stated_type_is_not_trusted() {
    let image = Image::new("it", saved(pattern(), ImageFormat::Png));
    let url = image.to_data_url();
    let (head, data) = url.split_once(',').unwrap();
    assert_eq!(head, "data:image/png;base64");
    let sloppy = format!("DATA:image/jpeg;base64,{}\r\n{}", &data[..9], data[9..].replace('=', ""));
    assert_eq!(Image::from_data_url("it", &sloppy).unwrap(), image);
    for url in ["cat.png", "file:///cat.png", "https://example.invalid/a;base64,AAAA", "data:,"] {
        assert_contains(
            &Image::from_data_url("it", url).unwrap_err().to_string(),
            "no URL is fetched",
        );
    }
    assert_contains(&Image::from_base64("it", "a*b").unwrap_err().to_string(), "not base64");
}
