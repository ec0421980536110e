//! An image file, from its bytes to its canvas and its place in a prompt.
#![no_main]

use deltafin_fuzz::TOKENIZERS;
use deltafin_model::text::{ChatRequest, Image, Message};

/// A larger image takes the same path, and leaves time for few others.
const MOST_PIXELS: usize = 1 << 18;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The last byte bounds the tokens, so that small files are scaled too.
    let Some((&bound, bytes)) = input.split_last() else { return };
    let (image, most) = (Image::new("the image", bytes.to_vec()), usize::from(bound).max(1));
    assert_eq!(Image::from_data_url("the image", &image.to_data_url()).unwrap(), image);
    let size = image.size();
    if size.as_ref().is_ok_and(|[width, height]| width * height > MOST_PIXELS) {
        return;
    }
    let request = ChatRequest::new(vec![Message::user("Hi").with_image(image)]);
    match TOKENIZERS[0].clone().image_tokens(most).encode_chat(&request) {
        Ok(prompt) => {
            let [image] = prompt.images() else { panic!("there is one image") };
            let (canvas, tokens) = (image.scaled().canvas().unwrap(), image.positions().len());
            assert_eq!(size.unwrap(), image.scaled().original_size());
            assert!(tokens <= most && canvas.pixels.len() == tokens * 28 * 28);
            assert!(prompt.ids[image.positions()].windows(2).all(|pair| pair[0] == pair[1]));
        }
        Err(error) => assert!(error.to_string().starts_with("the image is ")),
    }
});
