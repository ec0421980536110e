//! Experts' scales in scale4 form, which makes each read of an expert about 3% shorter.
//!
//! `deltafin-scale4/L<layer>.ds4` is little-endian: the magic `DFSC4\0`; a `u16` format version;
//! two `u32`, the experts and the scales in one matrix; a row for each expert; the CRC-32C of all
//! that; and from the next block on, a record for each expert, in whole blocks. A row is the three
//! bases, a byte that is 1 if the expert has a record, and the CRC-32C of its three packed matrices
//! and of its record. Those tie the scales to the weights that they were taken from.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_cache::{ExpertRead, ExpertSource, MatrixPlace, SourceError};
use deltafin_hub::check_space;
use deltafin_io::{BLOCK, Check, Location, ReadError, ReadPlan, Readers, checksum};
use deltafin_sys::file::PositionedIo;

use crate::blob::Warned;
use crate::expert_reader::ExpertReader;
use crate::files::NewFile;
use crate::parallel::{Meter, in_parallel};
use crate::scale4::{Bases, RAW};
use crate::spec::ExpertKind;
use crate::weights::open_in_place;
use crate::{Error, ExpertSpec, OpenOptions, Progress, Result, scale4};

/// The folder, within the model's, in which the sidecars are looked for.
pub const SCALE4_DIR: &str = "deltafin-scale4";
const MAGIC: &[u8; 8] = b"DFSC4\0\x01\0";
const ROW_BYTES: usize = 20;
const REBUILD: &str = "run `deltafin convert-experts-scale4 --no-resume`";

#[derive(Clone, Copy, PartialEq, Eq)]
struct Row {
    bases: Bases,
    /// Of the gate, down and up matrices' packed weights, and of the record.
    sums: [u32; 4],
}

impl Row {
    /// Encodes an expert into `stored`. `None` if its scales do not fit.
    fn of(spec: &ExpertSpec, runs: &[&[u8]], stored: &mut [u8]) -> Option<Self> {
        let bases = scale4::encode(spec, runs, stored).filter(|bases| !bases.contains(&RAW))?;
        let (packed, scales) = stored.split_at(3 * spec.weight_bytes());
        let mut parts = packed.chunks(spec.weight_bytes()).chain([&scales[..record_bytes(spec)]]);
        Some(Self { bases, sums: std::array::from_fn(|_| parts.next().map_or(0, checksum)) })
    }
}

fn file_of(dir: &Path, layer: usize) -> PathBuf {
    dir.join(format!("L{layer}.ds4"))
}

fn record_bytes(spec: &ExpertSpec) -> usize {
    3 * (spec.scale_bytes() / 2)
}

fn table_bytes(spec: &ExpertSpec) -> usize {
    16 + spec.experts * ROW_BYTES + 4
}

fn record_offset(spec: &ExpertSpec, expert: usize) -> u64 {
    let record = record_bytes(spec).next_multiple_of(BLOCK) as u64;
    table_bytes(spec).next_multiple_of(BLOCK) as u64 + expert as u64 * record
}

fn encode_table(spec: &ExpertSpec, rows: &[Option<Row>]) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    bytes.extend([spec.experts, spec.scale_bytes()].iter().flat_map(|&n| (n as u32).to_le_bytes()));
    for row in rows {
        let Row { bases, sums } = row.unwrap_or(Row { bases: [0; 3], sums: [0; 4] });
        bytes.extend(bases.into_iter().chain([row.is_some().into()]));
        bytes.extend(sums.iter().flat_map(|sum| sum.to_le_bytes()));
    }
    bytes.extend(checksum(&bytes).to_le_bytes());
    bytes
}

/// The rows of a file that is whole, and was made for `spec`.
fn read_table(path: &Path, spec: &ExpertSpec) -> Option<Vec<Option<Row>>> {
    crate::files::file_len(path).filter(|&len| len == record_offset(spec, spec.experts))?;
    let mut bytes = vec![0; table_bytes(spec)];
    File::open(path).ok()?.read_exact_at(&mut bytes, 0).ok()?;
    let decode = |&[a, b, c, present, ref sums @ ..]: &[u8; ROW_BYTES]| {
        let sums = std::array::from_fn(|index| u32::from_le_bytes(sums.as_chunks().0[index]));
        (present == 1 && ![a, b, c].contains(&RAW)).then_some(Row { bases: [a, b, c], sums })
    };
    let rows: Vec<_> = bytes[16..].as_chunks().0.iter().map(decode).collect();
    (encode_table(spec, &rows) == bytes).then_some(rows)
}

/// `source`, reading its scales from the sidecars in `root` where there are any.
pub(super) fn wrap(
    root: &Path,
    volume: usize,
    spec: &ExpertSpec,
    source: Arc<dyn ExpertSource>,
) -> Arc<dyn ExpertSource> {
    let dir = root.join(SCALE4_DIR);
    if spec.kind != ExpertKind::K3 || !dir.is_dir() {
        return source;
    }
    let (mut tables, mut bad) = (BTreeMap::new(), None);
    for (layer, path) in spec.layers().map(|layer| (layer, file_of(&dir, layer))) {
        match read_table(&path, spec) {
            Some(rows) => _ = tables.insert(layer, (path.into(), rows)),
            None if path.exists() => bad = bad.or(Some(path)),
            None => {}
        }
    }
    if let Some(path) = bad {
        tracing::warn!(
            "{} is damaged or of another format, so it is not used; {REBUILD}",
            path.display()
        );
    }

    Arc::new(Scale4Experts { source, spec: spec.clone(), volume, tables })
}

struct Scale4Experts {
    source: Arc<dyn ExpertSource>,
    spec: ExpertSpec,
    volume: usize,
    tables: BTreeMap<usize, (Arc<Path>, Vec<Option<Row>>)>,
}

impl Scale4Experts {
    fn row(&self, layer: usize, expert: usize) -> Option<(&Arc<Path>, Row)> {
        let (path, rows) = self.tables.get(&layer)?;
        Some((path, (*rows.get(expert)?)?))
    }

    /// Reads the packed weights from where `whole` would, and the scales from the sidecar.
    fn shorten(&self, whole: &ExpertRead, layer: usize, expert: usize) -> Option<ExpertRead> {
        let (path, row) = self.row(layer, expert)?;
        let (mut plan, mut packed) = (ReadPlan::new(), Vec::new());
        for (matrix, sum) in [&whole.gate, &whole.down, &whole.up].into_iter().zip(row.sums) {
            let MatrixPlace::Mxfp4 { packed: range, .. } = matrix else { return None };
            let mut pieces = whole.plan.pieces().iter();
            let piece = pieces.find(|p| p.at <= range.start && range.end <= p.at + p.len)?;
            let mut copies = piece.copies.clone();
            copies.iter_mut().for_each(|copy| copy.offset += (range.start - piece.at) as u64);
            let at = plan.push(range.len(), Check::Whole(sum), copies);
            packed.push(at..at + range.len());
        }
        let offset = record_offset(&self.spec, expert);
        let copy = Location { volume: self.volume, path: Arc::clone(path), offset };
        let at = plan.push(record_bytes(&self.spec), Check::Whole(row.sums[3]), vec![copy]);
        plan.reserve(record_bytes(&self.spec));
        let len = self.spec.scale_bytes();
        let parts = packed.into_iter().zip([0, 1, 2].map(|index| at + index * len));
        let parts: Vec<_> =
            parts.flat_map(|(packed, scales)| [packed, scales..scales + len]).collect();
        Some(self.spec.read(plan, &parts))
    }
}

impl ExpertSource for Scale4Experts {
    fn layers(&self) -> Range<usize> {
        self.source.layers()
    }

    fn experts(&self) -> usize {
        self.source.experts()
    }

    fn expert_bytes(&self) -> usize {
        self.source.expert_bytes()
    }

    fn slot_bytes(&self) -> usize {
        let scales = 2 * record_bytes(&self.spec).next_multiple_of(BLOCK);
        self.source.slot_bytes().max(3 * ReadPlan::span(self.spec.weight_bytes()) + scales)
    }

    fn readers(&self) -> &Readers {
        self.source.readers()
    }

    fn locate(&self, layer: usize, expert: usize) -> Result<Option<ExpertRead>, SourceError> {
        let whole = self.source.locate(layer, expert)?;
        Ok(whole.map(|whole| self.shorten(&whole, layer, expert).unwrap_or(whole)))
    }

    fn download(
        &self,
        layer: usize,
        expert: usize,
        slot: &mut [u8],
    ) -> Result<ExpertRead, SourceError> {
        self.source.download(layer, expert, slot)
    }

    fn finish(
        &self,
        layer: usize,
        expert: usize,
        read: &ExpertRead,
        slot: &mut [u8],
    ) -> Result<(), SourceError> {
        // Of an in-place layout's reads, only ours have checksums.
        if let Some(record) =
            read.plan.pieces().last().filter(|piece| matches!(piece.check, Check::Whole(_)))
            && let Some((_, row)) = self.row(layer, expert)
        {
            // The codec expects the record to follow the packed weights directly.
            let start = record.at - 3 * self.spec.weight_bytes();
            scale4::expand(&self.spec, row.bases, &mut slot[start..]);
        }
        self.source.finish(layer, expert, read, slot)
    }

    fn remedy(&self, error: &ReadError) -> String {
        // A rebuild takes the weights as they are, so it would vouch for a damaged file.
        let extension = error.failures.first().and_then(|copy| copy.path.extension()?.to_str());
        match extension {
            Some("ds4") => REBUILD.into(),
            Some("safetensors") => format!(
                "{}; or, if its folder held another model before, {REBUILD}",
                self.source.remedy(error)
            ),
            _ => "check that its drive is connected; if it is, move the file away and run \
                  `deltafin setup --full`"
                .into(),
        }
    }
}

/// What the sidecars of a model say about its experts' bytes.
pub struct Scale4Sums<'a> {
    dir: PathBuf,
    spec: &'a ExpertSpec,
    tables: BTreeMap<usize, Vec<Option<Row>>>,
}

impl<'a> Scale4Sums<'a> {
    /// Reads the tables of the sidecars in `root`.
    pub fn load(root: &Path, spec: &'a ExpertSpec) -> Self {
        let dir = root.join(SCALE4_DIR);
        let table = |layer| Some((layer, read_table(&file_of(&dir, layer), spec)?));
        Self { spec, tables: spec.layers().filter_map(table).collect(), dir }
    }

    fn row(&self, (layer, expert): (usize, usize)) -> Option<Row> {
        *self.tables.get(&layer)?.get(expert)?
    }

    /// Whether there are checksums for this layer and expert.
    pub fn has(&self, id: (usize, usize)) -> bool {
        self.row(id).is_some()
    }

    /// Whether `released` is what the expert's row was made from.
    pub fn matches(&self, id: (usize, usize), released: &[u8]) -> bool {
        released.len() == self.spec.expert_bytes()
            && Row::of(self.spec, &[released], &mut vec![0; released.len()]) == self.row(id)
    }

    /// A line for each sidecar that is damaged in itself.
    pub fn problems(&self) -> Vec<String> {
        let mut record = vec![0; record_bytes(self.spec)];
        let mut is_sound = |path: &Path, rows: &[Option<Row>]| {
            let Ok(file) = File::open(path) else { return false };
            rows.iter().enumerate().all(|(expert, row)| {
                row.is_none_or(|row| {
                    let read = file.read_exact_at(&mut record, record_offset(self.spec, expert));
                    read.is_ok() && checksum(&record) == row.sums[3]
                })
            })
        };
        let mut problems = Vec::new();
        for layer in self.spec.layers() {
            let path = file_of(&self.dir, layer);
            if path.exists() && !self.tables.get(&layer).is_some_and(|rows| is_sound(&path, rows)) {
                problems.push(format!("{} is damaged; {REBUILD}", path.display()));
            }
        }
        problems
    }
}

/// Fails if the first expert that has one of these `rows` is not what the row was made from.
fn refuse_other_weights(
    path: &Path,
    spec: &ExpertSpec,
    reader: &mut ExpertReader<'_>,
    layer: usize,
    rows: &[Option<Row>],
) -> Result<()> {
    if let Some(expert) = rows.iter().position(Option::is_some)
        && let Some(runs) = reader.read(layer, expert)?
        && Row::of(spec, &runs, &mut vec![0; spec.expert_bytes()]) != rows[expert]
    {
        return Err(Error::Invalid(format!(
            "{} was made from other weights; if you have replaced the model, {REBUILD}, and \
             otherwise `deltafin verify`",
            path.display()
        )));
    }
    Ok(())
}

/// Writes scale4 sidecars for the checkpoint or upstream install in `dir` into `out`, and returns
/// the number of layers that it wrote. They are used if `out` is, or is linked from,
/// [`SCALE4_DIR`]. With `resume`, layers that are done are left alone.
///
/// An expert whose scales do not fit, or that is not on disk, is read as before.
pub fn convert_experts_scale4(
    dir: &Path,
    options: &OpenOptions,
    out: &Path,
    resume: bool,
    workers: usize,
    progress: Progress,
) -> Result<usize> {
    let layout = open_in_place(dir, &options.clone().offline())?;
    let spec = ExpertSpec::in_folder(layout.meta_dir())?;
    if spec.kind != ExpertKind::K3 {
        return Err(Error::Invalid("only Kimi K3's experts have scales to convert".into()));
    }
    let source = layout.experts(&spec)?;
    let (warned, mut layers) = (Warned::default(), Vec::new());
    let mut reader = ExpertReader::new(&*source, &warned)?;
    for layer in spec.layers() {
        let path = file_of(out, layer);
        match read_table(&path, &spec).filter(|_| resume) {
            Some(rows) => refuse_other_weights(&path, &spec, &mut reader, layer, &rows)?,
            None => layers.push(layer),
        }
    }
    let new = layers.iter().filter(|&&layer| !file_of(out, layer).exists()).count();
    check_space(out, new as u64 * record_offset(&spec, spec.experts))?;
    let meter = Meter::new((layers.len() * spec.experts * spec.expert_bytes()) as u64, progress);
    in_parallel(&layers, workers, |&layer| {
        let mut reader = ExpertReader::new(&*source, &warned)?;
        let file = NewFile::create(&file_of(out, layer))?;
        let (mut stored, mut rows) = (vec![0; spec.expert_bytes()], Vec::new());
        for expert in 0..spec.experts {
            let runs = reader.read(layer, expert)?;
            let row = runs.and_then(|runs| Row::of(&spec, &runs, &mut stored));
            if row.is_some() {
                let record = &stored[3 * spec.weight_bytes()..][..record_bytes(&spec)];
                file.write_at(record, record_offset(&spec, expert))?;
            }
            rows.push(row);
            meter.add(spec.expert_bytes() as u64);
        }
        file.write_at(&encode_table(&spec, &rows), 0)?;
        file.set_len(record_offset(&spec, spec.experts))?;
        file.publish()
    })?;
    Ok(layers.len())
}
