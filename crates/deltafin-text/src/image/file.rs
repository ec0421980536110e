//! Reading an image file, which is untrusted.

use std::fmt::Display;
use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use super::Image;
use super::container::{jpeg_end, png_end, png_exif, webp_end};
use crate::{Error, Result};

/// What a decoder may allocate beside the pixels and its copies of the file's text, such as for a PNG's
/// colour profile.
const MAX_METADATA_BYTES: u64 = 16 << 20;

/// What is known of a file without decoding it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// When upright.
    pub(super) size: [usize; 2],
    /// Of the decoded pixels.
    pub(super) bytes: u64,
    orientation: Orientation,
}

pub(super) fn media_type(bytes: &[u8]) -> &'static str {
    image::guess_format(bytes).map_or("application/octet-stream", |format| format.to_mime_type())
}

pub(super) fn header(image: &Image) -> Result<Header> {
    let mut decoder = decoder(image, 0)?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
    if width.max(height) > Image::MAX_SIDE || !(1..=Image::MAX_PIXELS).contains(&(width * height)) {
        return Err(image.error(format_args!(
            "is an image of {width} x {height} pixels, and the limit is 1 to {} in all and {} on a \
             side; scale it to fit",
            Image::MAX_PIXELS,
            Image::MAX_SIDE
        )));
    }
    let exif = match image::guess_format(image.bytes()) {
        Ok(ImageFormat::Png) => png_exif(image.bytes()).map(<[u8]>::to_vec),
        _ => decoder.exif_metadata().map_err(|error| damaged(image, &error))?,
    };
    let exif = exif.unwrap_or_default();
    // Some programs copy this prefix from a JPEG into a WebP or a PNG.
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif));
    let orientation = orientation.unwrap_or(Orientation::NoTransforms);
    let size = if orientation.to_exif() >= 5 { [height, width] } else { [width, height] };
    Ok(Header { size, bytes: decoder.total_bytes(), orientation })
}

/// The upright pixels of a file that has this header.
pub(super) fn pixels(image: &Image, header: Header) -> Result<DynamicImage> {
    let decoder = decoder(image, header.bytes)?;
    // A fault in one of the decoders must not end a chat.
    let decoded = catch_unwind(AssertUnwindSafe(|| DynamicImage::from_decoder(decoder)));
    let decoded = decoded.map_err(|_| damaged(image, &"its decoder has failed"))?;
    let mut pixels = decoded.map_err(|error| damaged(image, &error))?;
    pixels.apply_orientation(header.orientation);
    Ok(pixels)
}

fn decoder(image: &Image, pixel_bytes: u64) -> Result<impl ImageDecoder> {
    let bytes = image.bytes();
    if bytes.len() > Image::MAX_BYTES {
        let limit = Image::MAX_BYTES >> 20;
        return Err(image.error(format_args!("is larger than {limit} MiB; use a smaller image")));
    }
    let (format, end) = match image::guess_format(bytes) {
        Ok(format @ ImageFormat::Png) => (format, png_end(bytes)),
        Ok(format @ ImageFormat::Jpeg) => (format, jpeg_end(bytes)),
        Ok(format @ ImageFormat::WebP) => (format, webp_end(bytes)),
        // Its decoder notices a first frame that is cut.
        Ok(format @ ImageFormat::Gif) => (format, Some(bytes.len())),
        _ => {
            return Err(image.error(
                "is not a PNG, JPEG, WebP or GIF image; convert it, or take stills if it is a video",
            ));
        }
    };
    let Some(whole) = end.and_then(|end| bytes.get(..end)) else {
        return Err(image.error("is an image that is cut short or damaged; use the whole file"));
    };
    let (mut reader, mut limits) =
        (ImageReader::with_format(Cursor::new(whole), format), Limits::default());
    limits.max_alloc = Some(pixel_bytes + 4 * whole.len() as u64 + MAX_METADATA_BYTES);
    reader.limits(limits);
    reader.into_decoder().map_err(|error| damaged(image, &error))
}

fn damaged(image: &Image, error: &dyn Display) -> Error {
    // A decoder's message may quote the file.
    let reason: String = error.to_string().chars().filter(|c| !c.is_control()).take(160).collect();
    image.error(format_args!("is an image that cannot be decoded ({reason}); save it again"))
}
