//! The client against a hub on the loopback interface.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use deltafin_hub::{Cache, Digest, Error, Hub, HubBuilder, Pinned, RemoteFile, Repo, STARTER};
use deltafin_tests::hub::{COMMIT, Fault, MockHub, sha256};
use tempfile::TempDir;

const ID: &str = "test/model";
const WEIGHTS: &str = "model.safetensors";
const SIZE: u64 = 300_000;
const TOKEN: &str = "hf_made_up_for_this_test";

struct Setup {
    mock: MockHub,
    weights: Vec<u8>,
    dir: TempDir,
}

impl Setup {
    fn new() -> Self {
        let (source, dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let weights: Vec<u8> = (0..SIZE).map(|i| ((i * 2_654_435_761) >> 13) as u8).collect();
        fs::write(source.path().join(WEIGHTS), &weights).unwrap();
        for i in 0..20 {
            fs::write(source.path().join(format!("note-{i:02}.txt")), "x".repeat(i)).unwrap();
        }
        Self { mock: MockHub::serving(ID, source.path()), weights, dir }
    }

    fn builder(&self) -> HubBuilder {
        Hub::builder().endpoint(self.mock.endpoint()).retries(12, Duration::from_millis(1))
    }

    fn file(&self) -> RemoteFile {
        RemoteFile::new(WEIGHTS, SIZE, Digest::parse(&sha256(&self.weights)).unwrap()).unwrap()
    }

    fn pinned(&self) -> Pinned {
        let pins = vec![
            ("note-03.txt", 3, &*sha256(b"xxx").leak()),
            (WEIGHTS, SIZE, sha256(&self.weights).leak()),
        ];
        Pinned::new(ID, COMMIT, pins.leak())
    }

    fn target(&self) -> PathBuf {
        self.dir.path().join(WEIGHTS)
    }

    fn download(&self, hub: HubBuilder) -> Result<(), Error> {
        repo(hub).download(&self.file(), &self.target(), &mut |_| {})?;
        assert!(fs::read(self.target()).unwrap() == self.weights);
        assert_eq!(fs::read_dir(self.dir.path()).unwrap().count(), 1, "nothing is left beside it");
        Ok(())
    }
}

fn repo(hub: HubBuilder) -> Repo {
    hub.build().unwrap().repo(ID, COMMIT).unwrap()
}

#[test]
fn a_branch_resolves_to_a_commit_whose_files_all_download() {
    let setup = Setup::new();
    let repo = setup.builder().build().unwrap().repo(ID, "main").unwrap();
    assert_eq!(repo.commit(), COMMIT);
    let files = repo.files().unwrap();
    assert_eq!((files.len(), &files[0]), (21, &setup.file()));
    for file in &files {
        let path = setup.dir.path().join(&file.name);
        repo.download(file, &path, &mut |_| {}).unwrap();
        assert!(file.is_intact_at(&path));
    }
}

#[test]
fn wrong_names_and_addresses_are_refused_with_a_remedy() {
    let setup = Setup::new();
    let hub = setup.builder().build().unwrap();
    assert!(matches!(hub.repo("test/other", "main"), Err(Error::NotFound { .. })));
    assert!(matches!(hub.repo(ID, "no such/branch?\r\n"), Err(Error::NotFound { .. })));
    for id in ["", "a/b/c", "../model", "a b/c", "a/b?x"] {
        assert!(matches!(hub.repo(id, "main"), Err(Error::Invalid(_))), "{id}");
    }
    for name in ["..", "../x", "/x", "a\nb", ""] {
        assert!(RemoteFile::new(name, 1, setup.file().digest).is_err(), "{name}");
    }
    for endpoint in ["hub.test", "ftp://hub.test", "https://me:secret@hub.test", ""] {
        let message = Hub::builder().endpoint(endpoint).build().unwrap_err().to_string();
        assert!(message.contains("HF_ENDPOINT") && !message.contains("secret"), "{message}");
    }
    let past_the_end = repo(setup.builder()).read_at(WEIGHTS, SIZE, u64::MAX - 1, &mut [0; 8]);
    assert!(matches!(past_the_end, Err(Error::Invalid(_))));
}

#[test]
fn ranges_are_right_whatever_the_hub_does() {
    let setup = Setup::new();
    let repo = repo(setup.builder().stall_timeout(Duration::from_millis(200)));
    let faults = [&Fault::PASSING[..], &[Fault::Unauthorized]].concat();
    setup.mock.fail_randomly(1, 60, &faults);
    for i in 0..60 {
        let (offset, mut buffer) = (i * 4001, vec![0; 1 + i * 997]);
        repo.read_at(WEIGHTS, SIZE, offset as u64, &mut buffer).unwrap();
        assert!(buffer == setup.weights[offset..][..buffer.len()], "range {i}");
    }
    assert!(faults.iter().all(|fault| setup.mock.faults().contains(fault)));
}

#[test]
fn a_server_that_always_ignores_ranges_is_named() {
    let setup = Setup::new();
    (0..20).for_each(|_| setup.mock.fail_once(WEIGHTS, Fault::IgnoredRange));
    let error = repo(setup.builder()).read_at(WEIGHTS, SIZE, 8, &mut [0; 8]).unwrap_err();
    assert!(error.to_string().contains("ignores byte ranges"), "{error}");
    setup.download(setup.builder()).expect("a whole file needs no ranges");
}

#[test]
fn retry_after_is_waited_for() {
    let setup = Setup::new();
    setup.mock.fail_once(WEIGHTS, Fault::RateLimited(1));
    let start = Instant::now();
    setup.download(setup.builder()).unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn no_byte_is_fetched_twice_across_cuts_and_runs() {
    let setup = Setup::new();
    setup.mock.fail_once(WEIGHTS, Fault::CutBody);
    let error = setup.download(setup.builder().retries(0, Duration::ZERO)).unwrap_err();
    assert!(matches!(error, Error::Network { .. }), "{error}");
    assert!(!setup.target().exists());
    assert_eq!(setup.file().missing_at(&setup.target()), SIZE / 2);

    (0..5).for_each(|_| setup.mock.fail_once(WEIGHTS, Fault::CutBody));
    setup.download(setup.builder().retries(1, Duration::ZERO)).unwrap();
    assert_eq!(setup.mock.bytes_served(), SIZE);
}

#[test]
fn a_damaged_download_never_gets_the_name() {
    let setup = Setup::new();
    (0..4).for_each(|_| setup.mock.fail_once(WEIGHTS, Fault::FlippedByte));
    assert!(matches!(setup.download(setup.builder()), Err(Error::Checksum { .. })));
    assert!(!setup.target().exists());
    setup.download(setup.builder()).unwrap();
}

#[test]
fn two_downloads_of_one_file_fetch_it_once() {
    let setup = Setup::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                repo(setup.builder())
                    .download(&setup.file(), &setup.target(), &mut |_| {})
                    .unwrap();
            });
        }
    });
    setup.download(setup.builder()).unwrap();
    assert_eq!(setup.mock.bytes_served(), SIZE);
}

#[test]
fn space_is_checked_before_any_request() {
    let setup = Setup::new();
    let huge = RemoteFile::new(WEIGHTS, 1 << 62, setup.file().digest).unwrap();
    let result = repo(setup.builder()).download(&huge, &setup.target(), &mut |_| {});
    assert!(matches!(result, Err(Error::NoSpace { .. })));
    assert_eq!(setup.mock.requests(), 0);
}

#[test]
fn the_token_reaches_the_hub_and_nothing_else() {
    let setup = Setup::new();
    setup.mock.require_token(TOKEN);
    let denied = setup.download(setup.builder().token(Some("hf_wrong".into()))).unwrap_err();
    assert!(denied.to_string().contains("HF_TOKEN") && !format!("{denied:?}").contains("hf_wrong"));
    assert_eq!(setup.mock.requests(), 2, "once with the token, and once without");

    let builder = setup.builder().token(Some(format!("{TOKEN}\n")));
    setup.download(builder.clone()).unwrap();
    assert!(!setup.mock.token_reached_cdn());
    let repo = repo(builder.clone());
    let shown = format!("{builder:?} {repo:?} {:?}", repo.range(WEIGHTS, SIZE, 0..1));
    assert!(!shown.contains(TOKEN), "{shown}");

    let broken = setup.builder().token(Some(format!("{TOKEN}\r\nX: y"))).build().unwrap_err();
    assert!(!format!("{broken:?}").contains(TOKEN));
}

#[test]
fn a_public_repository_is_read_without_a_token_that_has_expired() {
    let setup = Setup::new();
    setup.mock.refuse_tokens();
    setup.download(setup.builder().token(Some(TOKEN.into()))).unwrap();
    assert_eq!(setup.mock.requests(), 3, "the refusal, the redirect and the file");
}

#[test]
fn a_cdn_that_refuses_is_waited_for_as_long_as_a_busy_one() {
    let setup = Setup::new();
    (0..10).for_each(|_| setup.mock.fail_once(WEIGHTS, Fault::Forbidden));
    setup.download(setup.builder().retries(10, Duration::from_micros(10))).unwrap();
}

#[test]
fn a_used_up_quota_is_waited_out() {
    let (setup, start) = (Setup::new(), Instant::now());
    setup.mock.fail_once(WEIGHTS, Fault::QuotaUsedUp(1));
    setup.download(setup.builder()).unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn the_next_page_is_asked_of_the_mirror_whatever_host_its_link_names() {
    let (mirror, origin) = (Setup::new(), Setup::new());
    mirror.mock.link_pages_to(&origin.mock);
    assert_eq!(repo(mirror.builder()).files().unwrap().len(), 21);
    assert_eq!(origin.mock.requests(), 0);
}

#[test]
fn a_mirror_serves_the_files_and_never_sees_the_token() {
    let (setup, mirror) = (Setup::new(), Setup::new());
    let folder = format!("{}/{ID}/resolve/main/", mirror.mock.endpoint());
    let repo = repo(setup.builder().token(Some(TOKEN.into())).mirror(ID, &folder));
    repo.read_at(WEIGHTS, SIZE, 0, &mut [0; 8]).unwrap();
    assert_eq!((setup.mock.bytes_served(), mirror.mock.bytes_served()), (0, 8));
    mirror.mock.require_token(TOKEN);
    assert!(matches!(repo.read_at(WEIGHTS, SIZE, 0, &mut [0; 8]), Err(Error::Denied { .. })));
}

#[test]
fn a_cached_model_needs_no_network_and_a_damaged_one_heals() {
    let setup = Setup::new();
    let (hub, model) = (setup.builder().build().unwrap(), setup.pinned());
    let cache = Cache::new(setup.dir.path());
    assert_eq!(cache.find(&model), None);
    let mut heard = Vec::new();
    let folder = cache.fetch(&hub, &model, &mut |done, total| heard.push((done, total))).unwrap();
    assert_eq!(folder, setup.dir.path().join("models--test--model/snapshots").join(COMMIT));
    assert!(heard.is_sorted() && heard.last() == Some(&(SIZE + 3, SIZE + 3)));

    let requests = setup.mock.requests();
    assert_eq!(cache.fetch(&hub, &model, &mut |_, _| {}).unwrap(), folder);
    assert_eq!((cache.find(&model), setup.mock.requests()), (Some(folder.clone()), requests));

    fs::write(folder.join("note-03.txt"), "xyx").unwrap();
    fs::remove_file(folder.join(WEIGHTS)).unwrap();
    cache.fetch(&hub, &model, &mut |_, _| {}).unwrap();
    assert_eq!(cache.find(&model), Some(folder));
    assert_eq!(setup.mock.bytes_served(), SIZE + 6, "the weights' blob was still there");
}

#[test]
#[ignore = "needs the internet"]
fn online_the_hub_lists_the_starter_as_pinned() {
    let repo = Hub::builder().build().unwrap().repo(STARTER.id, STARTER.commit).unwrap();
    let (listed, pinned) = (repo.files().unwrap(), STARTER.files());
    assert!(listed.contains(pinned.iter().find(|file| file.name == WEIGHTS).unwrap()));
    let dir = TempDir::new().unwrap();
    let config = listed.iter().find(|file| file.name == "config.json").unwrap();
    repo.download(config, &dir.path().join("config.json"), &mut |_| {}).unwrap();
    assert!(pinned[0].is_intact_at(&dir.path().join("config.json")));
}
