//! Sizes in bytes, as people write and read them.

/// Reads `0`, `300K`, `1.5G` and so on. `G` and `GiB` are powers of 1024, and `GB` one of 1000.
pub fn parse(text: &str) -> Result<u64, String> {
    let malformed = || "write a size such as 0, 300K, 512M or 40G".to_owned();
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let multiple = match unit.as_bytes() {
        [] | [b'B'] => 1,
        [prefix, rest @ ..] => {
            let power = b"KMGT".iter().position(|known| known == prefix).ok_or_else(malformed)?;
            let base: u64 = match rest {
                b"" | b"I" | b"IB" => 1024,
                b"B" => 1000,
                _ => return Err(malformed()),
            };
            base.pow(power as u32 + 1)
        }
    };
    let number = number.trim_end();
    if !number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return Err(malformed());
    }
    let bytes = number.parse::<f64>().map_err(|_| malformed())? * multiple as f64;
    // Beyond this an f64 skips whole numbers.
    if bytes > (1u64 << 53) as f64 {
        return Err("the largest size is 8192T".into());
    }
    Ok(bytes as u64)
}

/// In decimal units, as drives and downloads are measured: `2.7 GB`.
pub fn decimal(bytes: u64) -> String {
    let units = [(1e12, "TB", 2), (1e9, "GB", 1), (1e6, "MB", 1), (1e3, "kB", 1)];
    match units.into_iter().find(|(size, ..)| bytes as f64 >= *size) {
        Some((size, unit, places)) => format!("{:.places$} {unit}", bytes as f64 / size),
        None => format!("{bytes} B"),
    }
}

/// In binary units, as memory is measured: `2.50 GiB`.
pub fn binary(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.2} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} bytes"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for (text, bytes) in [
            ("0", 0),
            ("300K", 300 << 10),
            ("512m", 512 << 20),
            ("1.5 GiB", 3 << 29),
            ("2GB", 2_000_000_000),
            ("17B", 17),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "G", "-1", "1,5G", "1e3", "inf", "4X", "4Gé", "1.2.3", "99999999999T"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
