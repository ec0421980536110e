//! Names for the parts of snapshots.

use deltafin_model::internal::PAGE;
use sha2::{Digest, Sha256};

/// A SHA-256 of a model, a prefix and a [`Kind`].
pub(super) type Key = [u8; 32];

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// The last page of the prefix, which need not be full.
    Page,
    Recurrence,
    /// Those after the last token.
    Logits,
}

/// The keys of every prefix of one text.
pub(super) struct Chain<'a> {
    ids: &'a [u32],
    /// The digest of all that comes before each page.
    before: Vec<Key>,
}

impl<'a> Chain<'a> {
    pub(super) fn new(fingerprint: &str, ids: &'a [u32]) -> Self {
        let mut chain = Self { ids, before: vec![Sha256::digest(fingerprint).into()] };
        for end in (PAGE..ids.len()).step_by(PAGE) {
            chain.before.push(chain.key(Kind::Page, end));
        }
        chain
    }

    /// For the first `len` tokens, of which there is at least one.
    pub(super) fn key(&self, kind: Kind, len: usize) -> Key {
        let page = (len - 1) / PAGE;
        let mut hash = Sha256::new_with_prefix(self.before[page]).chain_update([kind as u8]);
        self.ids[page * PAGE..len].iter().for_each(|id| hash.update(id.to_le_bytes()));
        hash.finalize().into()
    }

    /// Those of all pages of the first `len` tokens, in order.
    pub(super) fn pages(&self, len: usize) -> impl DoubleEndedIterator<Item = Key> {
        (1..len.div_ceil(PAGE) + 1).map(move |end| match self.before.get(end) {
            Some(key) if end * PAGE <= len => *key,
            _ => self.key(Kind::Page, len),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_depends_on_the_model_the_kind_and_the_prefix_and_on_nothing_after_it() {
        let ids: Vec<u32> = (0..200).collect();
        let whole = Chain::new("a", &ids);
        for len in [1, 63, 64, 65, 128, 200] {
            let own = Chain::new("a", &ids[..len]);
            assert_eq!(own.pages(len).collect::<Vec<_>>(), whole.pages(len).collect::<Vec<_>>());
            assert_eq!(own.pages(len).next_back(), Some(whole.key(Kind::Page, len)));
            assert_ne!(own.key(Kind::Page, len), own.key(Kind::Recurrence, len));
            assert_ne!(own.key(Kind::Page, len), Chain::new("b", &ids).key(Kind::Page, len));
            let other = [&[7], &ids[1..]].concat();
            assert_ne!(own.key(Kind::Page, len), Chain::new("a", &other).key(Kind::Page, len));
        }
    }
}
