//! The value of each MXFP4 code under each scale byte, so that decoding is one table look-up.

#[repr(C, align(64))]
pub(super) struct Table<T>(pub(super) [T; 256]);

/// Indexed by scale byte, then code. Scale 255 means NaN.
pub(super) static VALUES: Table<[f32; 16]> = Table(values());

/// The same as BF16, which holds them exactly: the 16 low bytes, then the 16 high bytes.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) static BF16_BYTES: Table<[[u8; 16]; 2]> = {
    let values = values();
    let mut table = [[[0; 16]; 2]; 256];
    let mut entry = 0;
    while entry < 256 * 16 {
        let (scale, code) = (entry / 16, entry % 16);
        let [_, _, low, high] = values[scale][code].to_le_bytes();
        (table[scale][0][code], table[scale][1][code]) = (low, high);
        entry += 1;
    }
    Table(table)
};

const fn values() -> [[f32; 16]; 256] {
    const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let mut table = [[f32::NAN; 16]; 256];
    let mut entry = 0;
    while entry < 255 * 8 {
        let (scale, code) = (entry / 8, entry % 8);
        // Scale 0 is 2⁻¹²⁷, a subnormal.
        let power = f32::from_bits(if scale == 0 { 1 << 22 } else { (scale as u32) << 23 });
        table[scale][code] = MAGNITUDES[code] * power;
        table[scale][code + 8] = -table[scale][code];
        entry += 1;
    }
    table
}
