//! The earliest installs keep an expert as a NumPy archive of six arrays. Unless it is compressed,
//! the arrays' bytes lie in it as released, and can be read in place.

use deltafin_sys::file::PositionedIo;
use std::fs::File;
use std::path::Path;

use crate::ExpertSpec;

/// Where each of the six parts starts. An array is known by the matrix in its name and by its shape.
pub(super) fn offsets(path: &Path, spec: &ExpertSpec) -> Option<[u64; 6]> {
    let file = File::open(path).ok()?;
    let read = |offset: u64, len: usize| {
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    let number = |bytes: &[u8], at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]) as usize;
    let shapes = spec.k3_shapes();
    let (mut offsets, mut at) = ([0; 6], 0);
    for _ in 0..6 {
        let member = read(at, 30)?;
        let (stored, name_len) = (number(&member, 8) == 0, number(&member, 26));
        let name = String::from_utf8(read(at + 30, name_len)?).ok()?;
        at += (30 + name_len + number(&member, 28)) as u64;
        let array = read(at, 10)?;
        let header = String::from_utf8(read(at + 10, number(&array, 8))?).ok()?;
        let plain = stored
            && member.starts_with(b"PK\x03\x04")
            && array.starts_with(b"\x93NUMPY\x01")
            && header.contains("'|u1'")
            && header.contains("'fortran_order': False");
        let part = (0..6).find(|&part| {
            let [rows, cols] = shapes[part];
            name.contains(["w1", "w2", "w3"][part / 2])
                && header.contains(&format!("({rows}, {cols})"))
        });
        let part = part.filter(|&part| plain && offsets[part] == 0)?;
        offsets[part] = at + 10 + header.len() as u64;
        at = offsets[part] + (shapes[part][0] * shapes[part][1]) as u64;
    }
    (at <= file.metadata().ok()?.len()).then_some(offsets)
}
