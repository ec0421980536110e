//! Names for the parts of snapshots.

use deltafin_model::Input;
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
    input: &'a Input,
    /// The digest of all that comes before each page.
    before: Vec<Key>,
}

impl<'a> Chain<'a> {
    pub(super) fn new(fingerprint: &str, input: &'a Input) -> Self {
        let mut chain = Self { input, before: vec![Sha256::digest(fingerprint).into()] };
        for end in (PAGE..input.ids().len()).step_by(PAGE) {
            chain.before.push(chain.key(Kind::Page, end));
        }
        chain
    }

    /// For the first `len` tokens, of which there is at least one.
    pub(super) fn key(&self, kind: Kind, len: usize) -> Key {
        let page = (len - 1) / PAGE;
        let mut hash = Sha256::new_with_prefix(self.before[page]).chain_update([kind as u8]);
        let positions = page * PAGE..len;
        for id in &self.input.ids()[positions.clone()] {
            hash.update(id.to_le_bytes());
        }
        for (start, digest) in self.input.digests().filter(|(start, _)| positions.contains(start)) {
            // No token has this id, so no run of tokens can pass for a span of embeddings.
            hash.update(u32::MAX.to_le_bytes());
            hash.update((start as u64).to_le_bytes());
            hash.update(digest);
        }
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
        let (input, other) = (Input::from(ids.clone()), Input::from([&[7], &ids[1..]].concat()));
        let whole = Chain::new("a", &input);
        for len in [1, 63, 64, 65, 128, 200] {
            let prefix = Input::from(ids[..len].to_vec());
            let own = Chain::new("a", &prefix);
            assert_eq!(own.pages(len).collect::<Vec<_>>(), whole.pages(len).collect::<Vec<_>>());
            assert_eq!(own.pages(len).next_back(), Some(whole.key(Kind::Page, len)));
            assert_ne!(own.key(Kind::Page, len), own.key(Kind::Recurrence, len));
            assert_ne!(own.key(Kind::Page, len), Chain::new("b", &input).key(Kind::Page, len));

            assert_ne!(own.key(Kind::Page, len), Chain::new("a", &other).key(Kind::Page, len));
        }
    }

    #[test]
    fn a_key_depends_on_given_embeddings_from_their_first_position_on() {
        let with =
            |value| Input::from(vec![1; 70]).embeddings(0, 2, vec![value; 4]).tokens(&[1; 99]);
        let (one, other) = (with(0.5), with(0.25));
        let is_same = |len| {
            Chain::new("a", &one).key(Kind::Page, len)
                == Chain::new("a", &other).key(Kind::Page, len)
        };
        assert_eq!([70, 71, 171].map(is_same), [true, false, false]);
        assert_eq!(one.shared_len(&other), 70);
    }
}
