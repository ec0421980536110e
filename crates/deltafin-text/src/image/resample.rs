//! Pillow's 8-bit bicubic filter, bit for bit. One level of difference changes the model's answer.

/// Red, green, blue and alpha.
pub(super) type Pixel = [u8; 4];

/// Weights have this many bits after the point.
const PRECISION: u32 = 22;

/// The samples that make up one output.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

/// Scales an image down, first across and then down. `pixel` gives the one at a column and a row.
pub(super) fn shrink(
    [from_width, from_height]: [usize; 2],
    [width, height]: [usize; 2],
    pixel: impl Fn(usize, usize) -> Pixel,
) -> Vec<Pixel> {
    let across: Vec<_> = (0..width).map(|x| Taps::new(from_width, width, x)).collect();
    let mut narrow = Vec::with_capacity(width * from_height);
    for y in 0..from_height {
        let row: Vec<_> = (0..from_width).map(|x| premultiply(pixel(x, y))).collect();
        narrow.extend(across.iter().map(|taps| taps.apply(|x| row[x])));
    }
    let mut pixels = Vec::with_capacity(width * height);
    for taps in (0..height).map(|y| Taps::new(from_height, height, y)) {
        pixels.extend((0..width).map(|x| unmultiply(taps.apply(|y| narrow[y * width + x]))));
    }
    pixels
}

impl Taps {
    /// For output number `index`, where `from` samples become `to`.
    fn new(from: usize, to: usize, index: usize) -> Self {
        let ratio = from as f64 / to as f64;
        let (centre, reach, inverse) = ((index as f64 + 0.5) * ratio, 2.0 * ratio, 1.0 / ratio);
        let samples = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
        let share = |sample: usize| catmull_rom(((sample as f64 - centre + 0.5) * inverse).abs());
        let total: f64 = samples.clone().map(share).sum();
        let weight = |sample| (share(sample) / total * f64::from(1 << PRECISION)).round() as i32;
        Self { first: samples.start, weights: samples.map(weight).collect() }
    }

    fn apply(&self, sample: impl Fn(usize) -> Pixel) -> Pixel {
        let mut sums = [1 << (PRECISION - 1); 4];
        for (index, weight) in self.weights.iter().enumerate() {
            for (sum, value) in sums.iter_mut().zip(sample(self.first + index)) {
                *sum += weight * i32::from(value);
            }
        }
        sums.map(|sum: i32| (sum >> PRECISION).clamp(0, 255) as u8)
    }
}

fn catmull_rom(distance: f64) -> f64 {
    match distance {
        ..1.0 => (1.5 * distance - 2.5) * distance * distance + 1.0,
        ..2.0 => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5,
        _ => 0.0,
    }
}

/// So that the colour of what is transparent does not bleed into its neighbours.
fn premultiply([red, green, blue, alpha]: Pixel) -> Pixel {
    let scale = |value: u8| ((u32::from(value) * u32::from(alpha) + 127) / 255) as u8;
    [scale(red), scale(green), scale(blue), alpha]
}

fn unmultiply(pixel @ [red, green, blue, alpha]: Pixel) -> Pixel {
    if matches!(alpha, 0 | 255) {
        return pixel;
    }
    let scale = |value: u8| (255 * u32::from(value) / u32::from(alpha)).min(255) as u8;
    [scale(red), scale(green), scale(blue), alpha]
}
