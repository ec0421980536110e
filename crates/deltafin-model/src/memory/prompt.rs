//! Cutting a prompt into as few passes as memory allows, since each reads nearly every expert.
//!
//! A pass whose rows cannot all be in a layer at once takes them through it in *chunks*. The others
//! wait in RAM, and so do the layer's experts, which are thus still read once.

use std::ops::Range;

use super::costs::{Costs, most};

/// Each chunk computes on every expert, and on a GPU with memory of its own uploads them all.
const MOST_CHUNKS: usize = 16;

/// Memory that passes can have, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// Where the model computes.
    pub working: u64,
    /// Present if RAM is another memory than that.
    pub ram: Option<u64>,
}

/// Memory that is needed, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Need {
    /// Where the model computes.
    pub working: u64,
    /// In RAM, even if the model computes elsewhere.
    pub ram: u64,
}

impl Room {
    /// What is left after `need`, if that fits.
    pub fn after(self, need: Need) -> Option<Self> {
        let working = self.working.checked_sub(need.working)?;
        Some(match self.ram {
            Some(ram) => Self { working, ram: Some(ram.checked_sub(need.ram)?) },
            None => Self { working: working.checked_sub(need.ram)?, ram: None },
        })
    }
}

/// How many tokens a pass takes, and in how many chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the line above describes both")]
pub struct PassSize {
    pub tokens: usize,
    pub chunks: usize,
}

impl PassSize {
    /// In one chunk.
    pub fn whole(tokens: usize) -> Self {
        Self { tokens, chunks: 1 }
    }
}

/// What is left to compute of a prompt.
#[derive(Clone, Copy)]
pub(crate) struct Prefill<'a> {
    pub(crate) costs: &'a Costs,
    pub(crate) computed: usize,
    pub(crate) waiting: usize,
    /// The layers whose hidden states are captured.
    pub(crate) hidden_layers: usize,
    /// What the vision tower needs for a pass over these positions.
    pub(crate) tower: &'a dyn Fn(Range<usize>) -> Need,
}

impl Prefill<'_> {
    /// For the sequence and the pass together.
    pub(crate) fn need(&self, PassSize { tokens, chunks }: PassSize) -> Option<Need> {
        let (costs, rows) = (self.costs, tokens.div_ceil(chunks));
        let end = self.computed + tokens;
        let tower = (self.tower)(self.computed..end);
        // The tower has ended before the first layer begins.
        let working = costs.sequence(end, 0) + costs.pass(rows, 1).max(tower.working);
        let hidden = (tokens * self.hidden_layers) as u64 * costs.hidden_row;
        match chunks {
            _ if rows > costs.chunk_rows => None,
            1 => Some(Need { working: working + hidden, ram: tower.ram }),
            _ => {
                let ram = tokens as u64 * costs.carried_row + hidden + costs.layer_experts?;
                Some(Need { working, ram: ram + tower.ram })
            }
        }
    }

    /// The longest pass that fits, in the fewest chunks. It may have no token at all.
    pub(crate) fn next_pass(&self, room: Room) -> PassSize {
        let mut best = PassSize::whole(0);
        for chunks in 1..=MOST_CHUNKS {
            let need = |tokens| self.need(PassSize { tokens, chunks });
            let tokens =
                most(self.waiting, |n| need(n).and_then(|need| room.after(need)).is_some());
            // A further chunk must bring a fair share of tokens, or end the prompt.
            if tokens > best.tokens + best.tokens / (2 * chunks) || tokens == self.waiting {
                best = PassSize { tokens, chunks };
            }
            if tokens == self.waiting {
                break;
            }
        }
        best
    }

    /// The tokens of each pass, or `None` if they do not fit at all.
    pub(crate) fn passes(mut self, room: Room) -> Option<Vec<PassSize>> {
        let mut passes = Vec::new();
        while self.waiting > 0 {
            let pass = Some(self.next_pass(room)).filter(|pass| pass.tokens > 0)?;
            self.computed += pass.tokens;
            self.waiting -= pass.tokens;
            passes.push(pass);
        }
        Some(passes)
    }
}
