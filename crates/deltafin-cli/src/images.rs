//! The user's image files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow};
use deltafin_text::{Image, PromptImage};

/// Reads a file and checks its header.
pub(crate) fn read(path: &Path) -> Result<Image> {
    let (name, mut bytes) = (path.display().to_string(), Vec::new());
    // One byte more than the limit is enough to have it refused.
    let limit = Image::MAX_BYTES as u64 + 1;
    File::open(path)
        .and_then(|file| file.take(limit).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read {name}: {error}; name a readable image file"))?;
    let image = Image::new(name, bytes);
    image.size()?;
    Ok(image)
}

/// Tells the user what an image costs.
pub(crate) fn announce(image: &PromptImage) {
    let image = image.scaled();
    let ([width, height], size) = (image.original_size(), image.size());
    let mut facts = format!("{width} x {height}");
    if size != [width, height] {
        facts += &format!(", scaled to {} x {}", size[0], size[1]);
    }
    let tokens = image.tokens();
    let unit = if tokens == 1 { "token" } else { "tokens" };
    say!("image: {} is {facts}, and takes {tokens} {unit}", image.image().name());
}
