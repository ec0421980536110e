//! What each id stands for: the bytes of an ordinary token, or the spelling of a control token.

use aho_corasick::{AhoCorasick, BuildError, MatchKind};

use crate::segments::Segment;

/// Byte-level BPE works on strings by writing each byte as a printable character.
pub(crate) mod alphabet {
    const fn stands_for_itself(byte: usize) -> bool {
        matches!(byte, 33..=126 | 161..=172 | 174..=255)
    }

    const CHARS: [char; 256] = {
        let mut chars = ['\0'; 256];
        let (mut byte, mut spare) = (0, 0x100);
        while byte < 256 {
            if stands_for_itself(byte) {
                chars[byte] = byte as u8 as char;
            } else {
                chars[byte] = char::from_u32(spare).unwrap();
                spare += 1;
            }
            byte += 1;
        }
        chars
    };

    const BYTES: [Option<u8>; 0x144] = {
        let mut bytes = [None; 0x144];
        let mut byte = 0;
        while byte < 256 {
            bytes[CHARS[byte] as usize] = Some(byte as u8);
            byte += 1;
        }
        bytes
    };

    pub(crate) fn spell(bytes: &[u8]) -> String {
        bytes.iter().map(|&byte| CHARS[usize::from(byte)]).collect()
    }

    pub(crate) fn read(token: &str) -> Option<Vec<u8>> {
        token.chars().map(|c| *BYTES.get(c as usize)?).collect()
    }
}

#[derive(Clone)]
enum Token {
    Unused,
    Ordinary(Box<[u8]>),
    Control(Box<str>),
}

pub(crate) struct Vocabulary {
    tokens: Vec<Token>,
    /// The control tokens' ids, in the order of `spellings`' patterns.
    control_ids: Vec<u32>,
    spellings: AhoCorasick,
}

impl Vocabulary {
    /// The caller has bounded the ids. A control token replaces an ordinary one with its id.
    pub(crate) fn new(
        ordinary: Vec<(u32, Vec<u8>)>,
        controls: Vec<(u32, String)>,
    ) -> Result<Self, BuildError> {
        let control_ids: Vec<u32> = controls.iter().map(|(id, _)| *id).collect();
        let spellings = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(controls.iter().map(|(_, spelling)| spelling))?;

        let ids = ordinary.iter().map(|(id, _)| id).chain(&control_ids);
        let mut tokens = vec![Token::Unused; ids.max().map_or(0, |&id| id as usize + 1)];
        for (id, bytes) in ordinary {
            tokens[id as usize] = Token::Ordinary(bytes.into());
        }
        for (id, spelling) in controls {
            tokens[id as usize] = Token::Control(spelling.into());
        }
        Ok(Self { tokens, control_ids, spellings })
    }

    pub(crate) fn size(&self) -> usize {
        self.tokens.len()
    }

    pub(crate) fn bytes(&self, id: u32) -> Option<&[u8]> {
        match self.tokens.get(id as usize)? {
            Token::Unused => None,
            Token::Ordinary(bytes) => Some(bytes),
            Token::Control(spelling) => Some(spelling.as_bytes()),
        }
    }

    /// The bytes of an id that stands for text.
    pub(crate) fn ordinary(&self, id: u32) -> Option<&[u8]> {
        match self.tokens.get(id as usize)? {
            Token::Ordinary(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub(crate) fn controls(&self) -> impl Iterator<Item = (u32, &str)> {
        self.control_ids.iter().filter_map(|&id| match &self.tokens[id as usize] {
            Token::Control(spelling) => Some((id, &**spelling)),
            _ => None,
        })
    }

    pub(crate) fn control_id(&self, spelling: &str) -> Option<u32> {
        self.controls().find(|(_, known)| *known == spelling).map(|(id, _)| id)
    }

    /// The offset at which `text` first spells a control token.
    pub(crate) fn find_control(&self, text: &str) -> Option<usize> {
        self.spellings.find(text).map(|found| found.start())
    }

    /// Cuts `text` into the control tokens that it spells and the stretches between them.
    pub(crate) fn split_at_controls<'a>(&self, text: &'a str) -> impl Iterator<Item = Segment<'a>> {
        let mut done = 0;
        let controls = self.spellings.find_iter(text).map(Some).chain([None]);
        controls.flat_map(move |found| {
            let before = &text[done..found.map_or(text.len(), |found| found.start())];
            done = found.map_or(text.len(), |found| found.end());
            let control =
                found.map(|found| Segment::Control(self.control_ids[found.pattern().as_usize()]));
            [Segment::Text(before.into())].into_iter().chain(control)
        })
    }
}
