//! An install's experts, for the cache.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Once};

use deltafin_cache::{ExpertRead, ExpertSource, SourceError};
use deltafin_io::{Check, Location, ReadError, ReadPlan, Readers};

use super::REMEDY;
use super::files::{ExpertFiles, Odd};
use crate::files::free_space;
use crate::{Contents, Error, ExpertSpec, ShardRange};

/// Downloads made during a run are not kept on a drive with less room than this.
const KEEP_FREE: u64 = 256 << 20;

/// Fills a buffer with these ranges of the released shards.
pub(super) type Download = Box<dyn Fn(&[ShardRange], &mut [u8]) -> crate::Result<()> + Send + Sync>;

pub(super) struct UpstreamExperts {
    readers: Readers,
    files: Arc<ExpertFiles>,
    contents: Contents,
    download: Option<Download>,
    slot_bytes: usize,
    cannot_keep: Once,
}

impl UpstreamExperts {
    pub(super) fn new(
        readers: &Readers,
        files: Arc<ExpertFiles>,
        contents: Contents,
        download: Option<Download>,
    ) -> Self {
        let spec = &contents.spec;
        let slot_bytes = if files.odd.values().any(|odd| matches!(odd, Odd::Npz(..))) {
            spec.part_bytes().into_iter().map(ReadPlan::span).sum()
        } else {
            spec.expert_bytes().next_multiple_of(deltafin_io::BLOCK)
        };
        Self {
            readers: readers.clone(),
            files,
            contents,
            download,
            slot_bytes,
            cannot_keep: Once::new(),
        }
    }

    fn keep(&self, id: (usize, usize), bytes: &[u8]) -> crate::Result<()> {
        let dir = self.files.our_dir();
        if free_space(dir)? < KEEP_FREE {
            return Err(Error::Invalid(format!("the drive of {} is nearly full", dir.display())));
        }
        self.files.keep(id, bytes)
    }
}

impl ExpertSource for UpstreamExperts {
    fn layers(&self) -> Range<usize> {
        self.contents.spec.layers()
    }

    fn experts(&self) -> usize {
        self.contents.spec.experts
    }

    fn expert_bytes(&self) -> usize {
        self.contents.spec.expert_bytes()
    }

    fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    fn readers(&self) -> &Readers {
        &self.readers
    }

    fn locate(&self, layer: usize, expert: usize) -> Result<Option<ExpertRead>, SourceError> {
        let (id, spec) = ((layer, expert), &self.contents.spec);
        let copy =
            |volume| Location { volume, path: self.files.path(volume, id).into(), offset: 0 };
        let copies: Vec<_> = self.files.holders(id).map(copy).collect();
        let mut plan = ReadPlan::new();
        if !copies.is_empty() {
            plan.push(spec.expert_bytes(), Check::None, copies);
            return Ok(Some(back_to_back(spec, plan)));
        }
        match self.files.odd.get(&id) {
            Some(Odd::Npz(path, offsets)) => {
                let volume = self.files.dirs.iter().position(|dir| path.starts_with(dir));
                let (volume, path) = (volume.unwrap_or(0), Arc::<Path>::from(&**path));
                let parts = offsets.iter().zip(spec.part_bytes()).map(|(&offset, len)| {
                    let copy = Location { volume, path: Arc::clone(&path), offset };
                    let at = plan.push(len, Check::None, vec![copy]);
                    at..at + len
                });
                let parts: Vec<_> = parts.collect();
                Ok(Some(spec.read(plan, &parts)))
            }
            Some(Odd::Unreadable(path, why)) => Err(format!("{} {why}", path.display()).into()),
            Some(Odd::Cut(_)) | None => Ok(None),
        }
    }

    fn download(
        &self,
        layer: usize,
        expert: usize,
        slot: &mut [u8],
    ) -> Result<ExpertRead, SourceError> {
        let (id, spec) = ((layer, expert), &self.contents.spec);
        let absent = match self.files.odd.get(&id) {
            Some(Odd::Cut(path)) => format!("{} has the wrong length or a hole", path.display()),
            _ => format!("{} is missing", self.files.path(0, id).display()),
        };
        let Some(download) = &self.download else {
            return Err(format!(
                "{absent}; name the folder that has it in K3_EXPERT_DIR_B, or run \
                 `deltafin fetch-weights`"
            )
            .into());
        };
        let bytes = &mut slot[..spec.expert_bytes()];
        let ranges = self.contents.expert_ranges(layer, expert)?;
        download(&ranges, bytes).map_err(|error| format!("{absent}, and {error}"))?;
        let read = back_to_back(spec, ReadPlan::new());
        spec.check_zeros(id, &read, bytes, || "set HF_ENDPOINT to another mirror".into())?;
        if !read.has_nan_scale(bytes)
            && let Err(error) = self.keep(id, bytes)
        {
            self.cannot_keep.call_once(|| tracing::warn!("downloads are not being kept: {error}"));
        }
        self.files.log().record(spec.index(layer, expert)?, self.files.download_stamp(id));
        Ok(read)
    }

    fn finish(
        &self,
        layer: usize,
        expert: usize,
        read: &ExpertRead,
        slot: &mut [u8],
    ) -> Result<(), SourceError> {
        if !read.has_nan_scale(slot) {
            return Ok(self
                .contents
                .spec
                .check_zeros((layer, expert), read, slot, || REMEDY.into())?);
        }
        let path = match read.plan.pieces().first() {
            Some(piece) => piece.copies[0].path.to_path_buf(),
            None => "the download".into(),
        };
        Err(Error::BadScale { path, layer, expert }.into())
    }

    fn remedy(&self, _: &ReadError) -> String {
        "check that its drive is connected, or run `deltafin fetch-weights` to download what is \
         missing"
            .into()
    }
}

/// The read of an expert whose released bytes lie at the start of its slot.
fn back_to_back(spec: &ExpertSpec, plan: ReadPlan) -> ExpertRead {
    let mut end = 0;
    let parts = spec.part_bytes().into_iter().map(|len| {
        end += len;
        end - len..end
    });
    spec.read(plan, &parts.collect::<Vec<_>>())
}
