//! Seeded random numbers that are the same in every release, on every machine.

/// SplitMix64, which is fast enough to fill gigabytes. It starts from the seed that it holds.
pub struct Random(pub u64);

impl Random {
    /// The next 64 bits.
    #[inline]
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// From −1 to 1.
    #[inline]
    pub fn unit(&mut self) -> f32 {
        self.word() as i32 as f32 / i32::MAX as f32
    }

    /// So many bytes, of which any after the last whole eight are zero.
    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.fill(&mut bytes);
        bytes
    }

    /// Fills every whole eight bytes.
    pub(crate) fn fill(&mut self, bytes: &mut [u8]) {
        for word in bytes.as_chunks_mut().0 {
            *word = self.word().to_le_bytes();
        }
    }

    /// A generator whose numbers have nothing in common with those of a neighbouring `seed`.
    pub(crate) fn apart(seed: u64) -> Self {
        Self(Self(seed).word())
    }

    /// From 0 to 1.
    pub(crate) fn fraction(&mut self) -> f64 {
        (self.word() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// From 0 to one less than `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.fraction() * bound as f64) as usize
    }
}
