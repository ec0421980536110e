use deltafin_io::BLOCK;
use tempfile::TempDir;

use super::scratch::check_room;
use super::*;
use crate::Encoding;
use crate::blob::Warned;
use crate::expert_reader::ExpertReader;
use crate::store::DriveOptions;

/// Its head goes several times round a ring, and an expert has two pieces.
fn shape() -> Shape {
    let mut shape = Shape::SMALL;
    (shape.layers, shape.vocab, shape.latent, shape.inner) = (2, 100_001, 1024, 704);
    shape
}

fn scratch(dir: &TempDir, shares: &[f64]) -> Scratch {
    let drive = |&share: &f64| ScratchDrive { folder: dir.path().into(), room: 0, share };
    let drives: Vec<_> = shares.iter().map(drive).collect();
    Scratch::sized(&shape(), dir.path(), &drives, (10 << 20, 7), &|_, _| ()).unwrap()
}

fn head(scratch: &Scratch, encoding: Encoding) -> crate::Result<Vec<u8>> {
    let Shape { vocab, hidden, .. } = shape();
    let head =
        scratch.weights().matrix("language_model.lm_head.weight", vocab, hidden, encoding)?;
    Ok(head.bytes.as_ref().to_vec())
}

fn expert(scratch: &Scratch, id: usize) -> crate::Result<Vec<u8>> {
    let (source, warned) = (scratch.weights().experts(&shape().expert_spec())?, Warned::default());
    Ok(ExpertReader::new(&*source, &warned)?.read(1, id)?.unwrap().concat())
}

#[test]
fn the_values_do_not_depend_on_the_drives_and_the_files_have_no_names() {
    let dir = TempDir::new().unwrap();
    let (one, three) = (scratch(&dir, &[1.0]), scratch(&dir, &[0.5, 0.2, 0.3]));
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    for encoding in [Encoding::Bf16, Encoding::RowInt8] {
        assert!(head(&one, encoding).unwrap() == head(&three, encoding).unwrap());
    }
    assert!(expert(&one, 3).unwrap() == expert(&three, 3).unwrap());
    assert!(expert(&one, 3).unwrap() != expert(&one, 4).unwrap());
}

#[test]
fn a_drive_that_gives_back_other_bytes_is_noticed() {
    let dir = TempDir::new().unwrap();
    let scratch = scratch(&dir, &[1.0]);
    let zeros = deltafin_io::AlignedBuf::new(BLOCK).unwrap();
    for offset in (0..scratch.bytes()).step_by(1 << 19) {
        scratch.files[0].write_at(&zeros, offset).unwrap();
    }
    for read in [head(&scratch, Encoding::RowInt8), expert(&scratch, 0)] {
        assert!(matches!(read, Err(crate::Error::Damaged { .. })));
    }
}

#[test]
fn each_drive_gets_its_share_of_an_expert_in_one_run() {
    let path = |name: &str| std::path::Path::new(name).into();
    let mut placer =
        drives::Placer::new(vec![(path("a"), 0.75), (path("b"), 0.25), (path("c"), 0.0)]);
    for _ in 0..20 {
        let places = placer.place(16, 1 << 20);
        let runs = places.chunk_by(|a, b| a.volume == b.volume && a.offset + (1 << 20) == b.offset);
        assert_eq!(runs.map(<[_]>::len).collect::<Vec<_>>(), [12, 4]);
    }
}

#[test]
fn folders_on_one_drive_count_once_and_need_not_exist() {
    let dir = TempDir::new().unwrap();
    let named =
        [DriveOptions::new(dir.path().join("not/yet")), DriveOptions::new(dir.path()).limit(9)];
    let drives = survey(&named, 1 << 40).unwrap();
    assert_eq!((drives.len(), &*drives[0].folder, drives[0].room), (1, dir.path(), 9));
    let error = check_room(dir.path(), 1 << 60).unwrap_err().to_string();
    assert!(error.starts_with("not enough space: the scratch files need"), "{error}");
}

#[test]
fn k3_takes_a_few_gigabytes_in_the_place_of_its_store() {
    let rings = spine::Spine::new(&Shape::K3, 1 << 30).rings;
    let bytes: usize = rings.iter().flat_map(|ring| ring.piece_lens()).sum();
    assert_eq!(bytes / 100_000_000, 21);
    assert_eq!(Scratch::store_bytes(&Shape::K3) / 10_000_000_000, 161);
}
