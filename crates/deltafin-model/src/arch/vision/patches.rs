//! What the tower knows of each patch before its first block: its pixels and its place.
//!
//! Patches are numbered so that the four of one token follow each other. Attention sees no order, and the
//! projector then finds its input in place.

use std::ops::Range;

use deltafin_text::Canvas;

use super::config::Config;

const SIDE: usize = Canvas::PATCH;
/// The values of a patch: by channel, then row, then column.
pub(crate) const VALUES: usize = 3 * SIDE * SIDE;
/// The same with zeros after them, since a GPU's fast matmuls take whole runs of 32 columns.
pub(crate) const PADDED: usize = VALUES.next_multiple_of(32);

/// The patches across and down. Both are even.
#[derive(Clone, Copy)]
pub(super) struct Grid([usize; 2]);

impl Grid {
    pub(super) fn of(canvas: &Canvas) -> Self {
        Self(canvas.size.map(|side| side / SIDE))
    }

    pub(super) fn patches(self) -> usize {
        self.0[0] * self.0[1]
    }

    /// The column and the row of a patch.
    fn place(self, patch: usize) -> [usize; 2] {
        let (token, across) = (patch / 4, self.0[0] / 2);
        [token % across * 2 + patch % 2, token / across * 2 + patch / 2 % 2]
    }

    /// A row of [`PADDED`] values from −1 to 1 for each patch.
    pub(super) fn pixels(self, canvas: &Canvas, patches: Range<usize>) -> Vec<f32> {
        let levels: [f32; 256] = std::array::from_fn(|level| (level as f32 / 255.0 - 0.5) * 2.0);
        let mut values = vec![0.0; patches.len() * PADDED];
        for (patch, values) in patches.zip(values.chunks_mut(PADDED)) {
            let [left, top] = self.place(patch).map(|at| at * SIDE);
            for (line, values) in values[..VALUES].chunks_mut(SIDE).enumerate() {
                let pixels = &canvas.pixels[(top + line % SIDE) * canvas.size[0] + left..];
                for (value, pixel) in values.iter_mut().zip(pixels) {
                    *value = levels[usize::from(pixel[line / SIDE])];
                }
            }
        }
        values
    }

    /// Each patch's entry of the position table, which is stretched linearly over the grid.
    pub(super) fn positions(
        self,
        config: &Config,
        table: &[f32],
        patches: Range<usize>,
    ) -> Vec<f32> {
        let width = config.width;
        let entry = |x: usize, y: usize| &table[(y * config.table[0] + x) * width..][..width];
        let mut values = Vec::with_capacity(patches.len() * width);
        for patch in patches {
            let place = self.place(patch);
            let [(left, right, across), (top, bottom, down)] =
                [0, 1].map(|axis| neighbours(place[axis], self.0[axis], config.table[axis]));
            let line = |y| {
                let pairs = entry(left, y).iter().zip(entry(right, y));
                pairs.map(move |(&a, &b)| mix(a, b, across))
            };
            values.extend(line(top).zip(line(bottom)).map(|(a, b)| mix(a, b, down)));
        }
        values
    }

    /// Each patch's cosines and then its sines, for the pairs of a head. Pair `2j` turns by `x·ωⱼ` and
    /// pair `2j + 1` by `y·ωⱼ`, where `ωⱼ = 10000^(−4j/head)`.
    pub(super) fn turns(self, head: usize, patches: Range<usize>) -> Vec<f32> {
        let speeds = (0..head / 4).map(|j| libm::pow(1e4, -4.0 * j as f64 / head as f64));
        let turns_at =
            |at: usize| speeds.clone().map(|speed| libm::sincos(at as f64 * speed)).collect();
        let turns: Vec<Vec<_>> = (0..self.0[0].max(self.0[1])).map(turns_at).collect();
        let mut values = Vec::with_capacity(patches.len() * head);
        for patch in patches {
            let place = self.place(patch);
            let pairs = (0..head / 2).map(|pair| turns[place[pair % 2]][pair / 2]);
            values.extend(pairs.clone().map(|(_, cosine)| cosine as f32));
            values.extend(pairs.map(|(sine, _)| sine as f32));
        }
        values
    }
}

/// The two of `entries` between which patch `at` of `count` lies, and the share of the second.
fn neighbours(at: usize, count: usize, entries: usize) -> (usize, usize, f32) {
    let point = (at as f64 + 0.5) * entries as f64 / count as f64 - 0.5;
    let point = point.clamp(0.0, (entries - 1) as f64);
    (point as usize, (point as usize + 1).min(entries - 1), point.fract() as f32)
}

fn mix(a: f32, b: f32, share: f32) -> f32 {
    (1.0 - share) * a + share * b
}
