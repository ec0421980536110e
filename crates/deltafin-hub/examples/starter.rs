//! Fetches the starter model into the Hugging Face cache given as the argument, and prints its folder.

use deltafin_hub::{Cache, Hub, STARTER};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let cache = Cache::new(std::env::args_os().nth(1).ok_or("usage: starter CACHE_DIR")?);
    let hub = Hub::builder().token(cache.token()).build()?;
    println!("{}", cache.fetch(&hub, &STARTER, &mut |_, _| {})?.display());
    Ok(())
}
