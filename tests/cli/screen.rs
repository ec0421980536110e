//! The program on a terminal.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::{FromRawFd, OwnedFd},
        unix::{fs::PermissionsExt, process::CommandExt},
    },
    process::{Child, Command},
    ptr::null_mut,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use deltafin_tests::{assert_contains, fixture_json};

use crate::{let_a_signal_arrive, on, sandbox};

/// rustyline turns bracketed paste on once it is ready for keys.
const READY: &str = "\x1b[?2004h";

struct Screen {
    child: Child,
    keyboard: File,
    output: Receiver<Vec<u8>>,
    unread: String,
}

impl Screen {
    fn start(mut command: Command) -> Self {
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: both pointers are to live integers, and the others may be null.
        let status =
            unsafe { libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut()) };
        assert_eq!(status, 0);
        // SAFETY: `openpty` has just opened both descriptors, and nothing else owns them.
        let (ours, theirs) = unsafe { (OwnedFd::from_raw_fd(ours), OwnedFd::from_raw_fd(theirs)) };
        // Unlike the originals, the copies are not inherited by other tests' children.
        let copy = |fd: &OwnedFd| fd.try_clone().unwrap();
        command
            .env("TERM", "xterm")
            .stdin(copy(&theirs))
            .stdout(copy(&theirs))
            .stderr(copy(&theirs));
        // SAFETY: both calls are safe between fork and exec, and take no pointer.
        unsafe {
            command.pre_exec(|| match (libc::setsid(), libc::ioctl(0, libc::TIOCSCTTY as _, 0)) {
                (0.., 0) => Ok(()),
                _ => Err(io::Error::last_os_error()),
            });
        }
        let (mut display, (sender, output)) = (File::from(copy(&ours)), mpsc::channel());
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = display.read(&mut buffer) {
                _ = sender.send(buffer[..count].to_vec());
            }
        });
        Self {
            child: command.spawn().unwrap(),
            keyboard: copy(&ours).into(),
            output,
            unread: String::new(),
        }
    }

    /// What appears before `text` next does.
    #[track_caller]
    fn until(&mut self, text: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.clone().split_once(text) {
                self.unread = after.to_owned();
                return before.to_owned();
            }
            match self.output.recv_timeout(Duration::from_secs(300)) {
                Ok(bytes) => self.unread += &String::from_utf8_lossy(&bytes),
                Err(_) => panic!("{text:?} never followed {:?}", self.unread),
            }
        }
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    fn enter(&mut self, line: &str) {
        self.until(READY);
        self.press(&format!("{line}\r"));
    }

    fn prompt_tokens(&mut self) -> usize {
        self.until("[prefill] tokens=");
        self.until(" ").parse().unwrap()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[test]
fn a_models_control_characters_are_shown_and_not_obeyed() {
    let (sandbox, case) = (sandbox(), &fixture_json("tiny-granite-moe/golden.json")["cases"][1]);
    assert_contains(case["greedy_text"].as_str().unwrap(), " are\x1d");
    let flags =
        ["--prompt", case["prompt_text"].as_str().unwrap(), "--max-new", "24", "--layer-profile"];
    let shown =
        Screen::start(sandbox.command(&on("tiny-granite-moe", "run", &flags))).until("[phase");
    assert!(!shown.contains(['\x04', '\x1d']), "{shown:?}");
}

#[test]
fn a_paste_is_one_turn_and_the_history_is_private() {
    let sandbox = sandbox();
    let flags = ["--max-new", "2", "--stats"];
    let mut screen = Screen::start(sandbox.command(&on("tiny-granite-moe", "chat", &flags)));
    screen.enter("/hlep");
    screen.until("There is no command /hlep");
    screen.enter("\x1b[200~one\rtwo\x1b[201~");
    let asked = sandbox.run(&on(
        "tiny-granite-moe",
        "run",
        &["--chat", "--prompt", "one\ntwo", "--max-new", "0", "--json"],
    ));
    assert_eq!(screen.prompt_tokens(), asked.json()["prompt_ids"].as_array().unwrap().len());
    screen.until(READY);
    screen.press("\x04");
    assert!(screen.child.wait().unwrap().success());

    let data =
        if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/share" };
    let history = sandbox.path(data).join("deltafin/chat-history");
    assert_contains(&fs::read_to_string(&history).unwrap(), "one\\ntwo");
    assert_eq!(fs::metadata(&history).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn ctrl_c_stops_the_prefill_and_keeps_the_conversation() {
    let sandbox = sandbox();
    let flags = ["--max-new", "2", "--stats", "--prefix-cache-disk=0", "--router-trace", "trace"];
    let expected = sandbox.pipe(&on("tiny-k3", "chat", &flags[..4]), "Hi\nMore\n").success().stderr;
    let expected = expected.rsplit("[prefill] tokens=").next().unwrap().split(' ').next().unwrap();

    // A trace that nobody reads holds the second prefill up for as long as we need.
    assert!(Command::new("mkfifo").arg(sandbox.path("trace")).status().unwrap().success());
    let args = on("tiny-k3", "chat", &[&flags[..], &["--router-trace-mode", "sync"]].concat());
    let mut screen = Screen::start(sandbox.command(&args));
    let mut trace =
        io::BufRead::lines(io::BufReader::new(File::open(sandbox.path("trace")).unwrap()));
    screen.enter("Hi");
    let mut read_to_step = |step: &str| trace.find(|line| line.as_ref().unwrap().starts_with(step));
    read_to_step("{\"step\":1,");
    screen.prompt_tokens();
    screen.enter(&format!("\x1b[200~{}\x1b[201~", "1 ".repeat(600)));
    read_to_step("{\"step\":2,");
    screen.press("\x03");
    screen.until("^C");
    let_a_signal_arrive();
    thread::spawn(move || trace.count());
    screen.until("[stopped; that message is not part of the conversation]");
    screen.enter("More");
    assert_eq!(screen.prompt_tokens().to_string(), expected);
}
