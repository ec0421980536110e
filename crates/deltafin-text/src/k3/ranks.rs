//! Turns a tiktoken rank file into a BPE model. Each line is a token in base64 and its rank.

use std::path::Path;

use base64::{Engine, engine::general_purpose::STANDARD};
use tokenizers::models::bpe::{BPE, Merges, Vocab};

use crate::{Error, Result, files, vocabulary::alphabet};

/// K3's longest token has 256 bytes. Finding a token's merges takes the square of its length.
const MAX_TOKEN_BYTES: usize = 512;
/// K3's merges take 3 MB to spell, and a file of long repeats could ask for gigabytes.
const MAX_MERGE_BYTES: usize = 64 << 20;

pub(super) struct Ranks {
    pub(super) tokens: Vec<(u32, Vec<u8>)>,
    pub(super) bpe: BPE,
}

pub(super) fn read(path: &Path) -> Result<Ranks> {
    parse(&files::read_text(path)?).map_err(|reason| Error::damaged(path, reason))
}

fn parse(text: &str) -> Result<Ranks, String> {
    let mut tokens = Vec::new();
    for (number, line) in (1u32..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let rank = tokens.len() as u32;
        let token = parse_line(line, rank).map_err(|problem| format!("line {number} {problem}"))?;
        tokens.push((rank, token));
    }

    if tokens.is_empty() {
        return Err("it is empty".into());
    }

    let spelled: Vec<String> = tokens.iter().map(|(_, bytes)| alphabet::spell(bytes)).collect();
    let mut vocab = Vocab::with_capacity(spelled.len());
    for (rank, token) in (0..).zip(&spelled) {
        if let Some(earlier) = vocab.insert(token.clone(), rank) {
            return Err(format!("ranks {earlier} and {rank} are the same token"));
        }
    }
    // The BPE model would silently drop a byte that has no token.
    if let Some(byte) = (0..=255).find(|&byte| !vocab.contains_key(&alphabet::spell(&[byte]))) {
        return Err(format!("it has no token for the byte {byte:#04x}"));
    }

    let merges = merges(&spelled, &vocab)?;
    let bpe = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build();
    Ok(Ranks { tokens, bpe: bpe.map_err(|error| error.to_string())? })
}

fn parse_line(line: &str, rank: u32) -> Result<Vec<u8>, String> {
    let mut words = line.split_ascii_whitespace();
    let (Some(token), Some(written), None) = (words.next(), words.next(), words.next()) else {
        return Err("is not a token and a rank".into());
    };
    if written.parse() != Ok(rank) {
        return Err(format!("should have rank {rank}"));
    }
    let token = STANDARD.decode(token).map_err(|_| "does not start with base64")?;
    if token.len() > MAX_TOKEN_BYTES {
        return Err(format!("has a token longer than the limit of {MAX_TOKEN_BYTES} bytes"));
    }
    Ok(token)
}

/// tiktoken joins whichever neighbours make the token of lowest rank, so every way of cutting a
/// token into two others is a merge, and the merges follow their results' ranks.
fn merges(tokens: &[String], vocab: &Vocab) -> Result<Merges, String> {
    let mut merges = Vec::with_capacity(2 * tokens.len());
    let (mut cuts, mut bytes) = (Vec::new(), 0);
    for token in tokens {
        cuts.extend(token.char_indices().skip(1).filter_map(|(at, _)| {
            let (left, right) = token.split_at(at);
            Some(((*vocab.get(left)?, *vocab.get(right)?), left, right))
        }));
        cuts.sort_unstable();
        bytes += cuts.len() * token.len();
        if bytes > MAX_MERGE_BYTES {
            return Err("its merges exceed the limit of 64 MiB".into());
        }
        merges.extend(cuts.drain(..).map(|(_, left, right)| (left.to_owned(), right.to_owned())));
    }
    Ok(merges)
}
