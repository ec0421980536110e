//! Walking the chunks of an image file, for the damage that its decoder would not refuse.

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// The type and the data of each chunk, as far as they are whole. A length comes before them, and a
/// checksum after.
fn png_chunks(bytes: &[u8]) -> impl Iterator<Item = ([u8; 4], &[u8])> {
    let mut at = 8;
    std::iter::from_fn(move || {
        let (len, kind) = (u32::from_be_bytes(array(bytes, at)?) as usize, array(bytes, at + 4)?);
        let data = bytes.get(at + 8..at + 8 + len)?;
        at += len + 12;
        Some((kind, data))
    })
}

/// Where the last chunk ends.
pub(super) fn png_end(bytes: &[u8]) -> Option<usize> {
    let mut end = 8;
    png_chunks(bytes).find_map(|(kind, data)| {
        end += data.len() + 12;
        (kind == *b"IEND").then_some(end)
    })
}

/// Some programs write it after the pixels, where the decoder does not look for it.
pub(super) fn png_exif(bytes: &[u8]) -> Option<&[u8]> {
    let mut chunks = png_chunks(bytes).take_while(|(kind, _)| kind != b"IEND");
    chunks.find_map(|(kind, data)| (kind == *b"eXIf").then_some(data))
}

/// Where the marker for the end of the image ends. The decoder would fill a cut file up with grey.
/// A thumbnail has such a marker too, so segments are skipped by their lengths.
pub(super) fn jpeg_end(bytes: &[u8]) -> Option<usize> {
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

/// Where the container ends, if no chunk claims to go beyond that and each lossy picture has the size
/// that is announced for it. The decoder allocates what they claim, and panics at some wrong sizes.
pub(super) fn webp_end(bytes: &[u8]) -> Option<usize> {
    let end_of = |at: usize| Some(at + 8 + u32::from_le_bytes(array(bytes, at + 4)?) as usize);
    let announced = |at: usize| {
        let [a, b, c, d, e, f] = array(bytes, at)?;
        Some([[a, b, c, 0], [d, e, f, 0]].map(|side| u32::from_le_bytes(side) + 1))
    };
    let lossy_size = |chunk: usize| {
        let [a, b, c, d] = array(bytes, chunk + 14)?;
        Some([[a, b], [c, d]].map(|side| u32::from(u16::from_le_bytes(side) & 0x3fff)))
    };
    let (end, mut at, mut canvas) = (end_of(0)?, 12, None);
    while at + 8 <= end {
        let (size, picture) = match &array(bytes, at)? {
            b"VP8X" if at == 12 => {
                canvas = Some(announced(at + 12)?);
                (None, at)
            }
            b"VP8 " => (canvas, at),
            // A frame of an animation. Whatever follows its alpha is taken for a lossy picture.
            b"ANMF" => match &array(bytes, at + 24)? {
                b"ALPH" => (Some(announced(at + 14)?), end_of(at + 24)?.next_multiple_of(2)),
                b"VP8 " => (Some(announced(at + 14)?), at + 24),
                _ => (None, at),
            },
            _ => (None, at),
        };
        if size.is_some() && lossy_size(picture) != size {
            return None;
        }
        at = end_of(at).filter(|&next| next <= end)?.next_multiple_of(2);
    }
    Some(end)
}
