//! A Hugging Face hub on the loopback interface, which misbehaves on request.
//!
//! Like the real one it has two hosts: the hub itself, and a CDN to which large files redirect.

mod answer;
mod faults;

use std::collections::{BTreeMap, VecDeque};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;
use std::{fs, thread};

use faults::Dice;
pub use faults::Fault;
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// The commit that `main` points to in every repository.
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// A running mock hub; dropping it stops it.
pub struct MockHub(Arc<Shared>);

struct Shared {
    hub: SocketAddr,
    cdn: SocketAddr,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    repos: BTreeMap<String, BTreeMap<String, Arc<File>>>,
    token: Option<String>,
    refuses_tokens: bool,
    /// The host that links to further pages name, if it is not the hub.
    origin: Option<SocketAddr>,
    scripted: VecDeque<(String, Fault)>,
    /// Bytes that will be sent wrong: a file's name, an offset, and whether every time.
    flips: Vec<(String, u64, bool)>,
    dice: Option<Dice>,
    allowance: Option<u64>,
    served: u64,
    requests: u64,
    faults: Vec<Fault>,
    token_reached_cdn: bool,
    stopped: bool,
}

struct File {
    content: Vec<u8>,
    git_id: String,
    sha256: String,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl MockHub {
    /// Starts a hub that serves the files of `dir` as the repository `id`.
    pub fn serving(id: &str, dir: &Path) -> Self {
        let [hub, cdn] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let shared = Arc::new(Shared {
            hub: hub.local_addr().unwrap(),
            cdn: cdn.local_addr().unwrap(),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        for listener in [hub, cdn] {
            let shared = Arc::clone(&shared);
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    if shared.state().stopped {
                        break;
                    }
                    let shared = Arc::clone(&shared);
                    thread::spawn(move || answer::serve(&shared, stream));
                }
            });
        }
        let hub = Self(shared);
        hub.add(id, dir);
        hub
    }

    /// Serves the files of `dir` as the repository `id`, at any commit.
    pub fn add(&self, id: &str, dir: &Path) {
        let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        let files = paths.filter(|path| path.is_file()).map(|path| {
            let content = fs::read(&path).unwrap();
            let git = Sha1::new_with_prefix(format!("blob {}\0", content.len()));
            let git_id = hex(&git.chain_update(&content).finalize());
            let file = File { git_id, sha256: sha256(&content), content };
            (path.file_name().unwrap().to_str().unwrap().to_owned(), Arc::new(file))
        });
        self.0.state().repos.insert(id.into(), files.collect());
    }

    /// The value for `HF_ENDPOINT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.0.hub)
    }

    /// Answers 401 to every request that lacks this token.
    pub fn require_token(&self, token: &str) {
        self.0.state().token = Some(token.into());
    }

    /// Answers 401 to every request that has a token, as the hub does when it has expired.
    pub fn refuse_tokens(&self) {
        self.0.state().refuses_tokens = true;
    }

    /// Names `origin` in its links to further pages, as a mirror does.
    pub fn link_pages_to(&self, origin: &Self) {
        self.0.state().origin = Some(origin.0.hub);
    }

    /// Spoils the next answer for a file whose name contains `name`.
    pub fn fail_once(&self, name: &str, fault: Fault) {
        self.0.state().scripted.push_back((name.into(), fault));
    }

    /// Sends the byte at `offset` of the file `name` wrong, once.
    pub fn flip_once(&self, name: &str, offset: u64) {
        self.0.state().flips.push((name.into(), offset, false));
    }

    /// Sends that byte wrong every time, as a mirror with a damaged file would.
    pub fn flip_always(&self, name: &str, offset: u64) {
        self.0.state().flips.push((name.into(), offset, true));
    }

    /// Spoils `percent` of the answers for files with one of `faults`, drawn from `seed`. No answer
    /// is spoilt more than twice in a row, so a client that retries always gets through.
    pub fn fail_randomly(&self, seed: u64, percent: u64, faults: &[Fault]) {
        self.0.state().dice = Some(Dice::new(seed, percent, faults));
    }

    /// Falls silent once `bytes` more have been served, so that a test can kill its client there.
    pub fn freeze_after(&self, bytes: u64) {
        self.0.state().allowance = Some(bytes);
    }

    /// Waits up to `timeout` for the hub to fall silent, and says whether it has.
    pub fn wait_until_frozen(&self, timeout: Duration) -> bool {
        let running = |state: &mut State| state.allowance != Some(0);
        !self.0.changed.wait_timeout_while(self.0.state(), timeout, running).unwrap().1.timed_out()
    }

    /// Ends a freeze. The connections that it caught stay silent.
    pub fn thaw(&self) {
        self.0.state().allowance = None;
    }

    /// The bytes of files' content sent so far.
    pub fn bytes_served(&self) -> u64 {
        self.0.state().served
    }

    /// The requests received so far, on both hosts.
    pub fn requests(&self) -> u64 {
        self.0.state().requests
    }

    /// The faults committed so far.
    pub fn faults(&self) -> Vec<Fault> {
        self.0.state().faults.clone()
    }

    /// Whether the CDN has ever seen an `Authorization` header.
    pub fn token_reached_cdn(&self) -> bool {
        self.0.state().token_reached_cdn
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.0.state().stopped = true;
        for address in [self.0.hub, self.0.cdn] {
            // Wakes the listener, which then sees the flag.
            let _ = TcpStream::connect(address);
        }
    }
}

/// The SHA-256 of `content` in hexadecimal.
pub fn sha256(content: &[u8]) -> String {
    hex(&Sha256::digest(content))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
