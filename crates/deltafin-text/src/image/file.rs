//! Reading an image file, which is untrusted.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use super::Image;
use crate::{Error, Result};

/// What a decoder may allocate beside the pixels, such as for a PNG's colour profile.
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
    let mut decoder = decoder(image, MAX_METADATA_BYTES)?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
    if width.max(height) > Image::MAX_SIDE || !(1..=Image::MAX_PIXELS).contains(&(width * height)) {
        return Err(image.error(format_args!(
            "is an image of {width} x {height} pixels, and the limit is 1 to {} in all and {} on a \
             side; scale it to fit",
            Image::MAX_PIXELS,
            Image::MAX_SIDE
        )));
    }
    let exif = decoder.exif_metadata().map_err(|error| damaged(image, &error))?.unwrap_or_default();
    // Some programs copy this prefix from a JPEG into a WebP or a PNG.
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif));
    let orientation = orientation.unwrap_or(Orientation::NoTransforms);
    let size = if orientation.to_exif() >= 5 { [height, width] } else { [width, height] };
    Ok(Header { size, bytes: decoder.total_bytes(), orientation })
}

/// The upright pixels of a file that has this header.
pub(super) fn pixels(image: &Image, header: Header) -> Result<DynamicImage> {
    let decoder = decoder(image, header.bytes + MAX_METADATA_BYTES)?;
    let mut pixels = DynamicImage::from_decoder(decoder).map_err(|error| damaged(image, &error))?;
    pixels.apply_orientation(header.orientation);
    Ok(pixels)
}

fn decoder(image: &Image, most_bytes: u64) -> Result<impl ImageDecoder> {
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
    limits.max_alloc = Some(most_bytes);
    reader.limits(limits);
    reader.into_decoder().map_err(|error| damaged(image, &error))
}

fn damaged(image: &Image, error: &ImageError) -> Error {
    // A decoder's message may quote the file.
    let reason: String = error.to_string().chars().filter(|c| !c.is_control()).take(160).collect();
    image.error(format_args!("is an image that cannot be decoded ({reason}); save it again"))
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// Where the last chunk ends. Each is a length, a type, the data and a checksum.
fn png_end(bytes: &[u8]) -> Option<usize> {
    let mut at = 8;
    loop {
        let (len, kind) = (u32::from_be_bytes(array(bytes, at)?), array(bytes, at + 4)?);
        at += len as usize + 12;
        if kind == *b"IEND" {
            return Some(at);
        }
    }
}

/// Where the marker for the end of the image ends. The decoder would fill a cut file up with grey.
/// A thumbnail has such a marker too, so segments are skipped by their lengths.
fn jpeg_end(bytes: &[u8]) -> Option<usize> {
    let mut at = 2;
    loop {
        at += match array(bytes, at)? {
            [0xff, 0xd9] => return Some(at + 2),
            [0xff, 0xc0..=0xcf | 0xda..=0xfe] => {
                2 + usize::from(u16::from_be_bytes(array(bytes, at + 2)?))
            }
            _ => 1,
        };
    }
}

/// Where the container ends, if no chunk claims to go beyond that. The decoder allocates what one claims.
fn webp_end(bytes: &[u8]) -> Option<usize> {
    let end_of = |at: usize| Some(at + 8 + u32::from_le_bytes(array(bytes, at + 4)?) as usize);
    let (end, mut at) = (end_of(0)?, 12);
    while at + 8 <= end {
        at = end_of(at).filter(|&next| next <= end)?.next_multiple_of(2);
    }
    Some(end)
}
