//! The small model, and what it remembers from one round to the next.

use std::time::Instant;

use deltafin_model::{DraftModel, Feed, Result, Sequence};

use crate::drafter::blend;

/// Gives the logits after a text.
pub(super) trait Writer: Send {
    /// The logits after each of the last `rows` of `ids`.
    fn logits(&mut self, ids: &[u32], rows: usize) -> Result<Vec<Vec<f32>>>;

    /// The seconds for a pass of one row, and for each row of a long one.
    fn pace(&self) -> [f64; 2];
}

pub(super) struct ModelWriter {
    /// Absent while a pass has it.
    sequence: Option<Sequence>,
    ids: Vec<u32>,
    pace: [f64; 2],
    draft_model: DraftModel,
}

impl ModelWriter {
    /// Runs the model a little, which finds damage and shows its speed.
    pub(super) fn new(draft_model: DraftModel) -> Result<Self> {
        let mut writer = Self { sequence: None, ids: Vec::new(), pace: [0.0; 2], draft_model };
        let rows = writer.draft_model.model().max_context().min(16);
        let mut time = |ids: &[u32]| {
            let began = Instant::now();
            writer.logits(ids, 1).map(|_| began.elapsed().as_secs_f64() / ids.len() as f64)
        };
        let each_of_many = time(&vec![0; rows])?;
        writer.pace = [time(&[0])?, each_of_many];
        Ok(writer)
    }

    /// How many of `ids` need not be computed to give the logits of the last `rows`.
    pub(super) fn reusable(&self, ids: &[u32], rows: usize) -> usize {
        let shared = self.ids.iter().zip(ids).take_while(|(old, new)| old == new).count();
        shared.min(ids.len() - rows).min(self.sequence.as_ref().map_or(0, Sequence::len))
    }
}

impl Writer for ModelWriter {
    fn logits(&mut self, ids: &[u32], rows: usize) -> Result<Vec<Vec<f32>>> {
        let model = self.draft_model.model();
        let reusable = self.reusable(ids, rows);
        let mut sequence = self.sequence.take().unwrap_or_else(|| model.sequence());
        let kept = sequence.rewind(reusable);
        let (began, mut logits) = (Instant::now(), Vec::new());
        // Cut from the end, so that the last pass has all the rows that give logits.
        let passes = ids[kept..].rchunks(DraftModel::ROWS).enumerate().rev();
        for (later, part) in passes {
            let feed = Feed::ids(sequence, part).logits(if later == 0 { rows } else { 0 });
            let output = model.pass([feed]).finish()?.swap_remove(0);
            (sequence, logits) = (output.sequence, output.logits);
        }
        let (count, took) = (ids.len() - kept, began.elapsed().as_secs_f64());
        match count {
            1 => blend(&mut self.pace[0], took),
            16.. => blend(&mut self.pace[1], took / count as f64),
            _ => {}
        }
        (self.sequence, self.ids) = (Some(sequence), ids.to_vec());
        Ok(logits)
    }

    fn pace(&self) -> [f64; 2] {
        self.pace
    }
}
