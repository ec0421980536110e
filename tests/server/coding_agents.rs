//! The real coding agents, each through a task that writes and edits a file. The model is a small K3
//! with the real vocabulary, whose answers are scripted.
//!
//! These run other people's programs, so they refuse to start unless the only network is loopback.
//! `docs/benchmarks.md` has the command.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use deltafin_engine::Engine;
use deltafin_model::Model;
use deltafin_server::Options;
use deltafin_tests::{Sandbox, random_k3};
use serde_json::{Value, json};

use crate::scripted::{ids_after, turn};
use crate::{Local, sandbox};

const LAYERS: usize = 8;
const FILE: &str = "notes.txt";
const TASK: &str = "Write notes.txt, and then mark it as final.";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Agent {
    Claude,
    /// Its thinking is off, so its silences are filled in a text block.
    ClaudeWithoutThinking,
    Codex,
    /// Under a name that it knows, it edits through a custom tool.
    CodexWithPatches,
    Opencode,
    Aider,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trial {
    /// With the guide's settings. The others have only an address, a key and a model's name.
    Recipe,
    Plain,
    SlowPrefill,
    SlowCall,
    /// Nothing at all comes in the middle of a call, as while an array in it is written.
    StalledCall,
}

impl Agent {
    /// Shell commands, of which the last starts the agent.
    fn setup(self, trial: Trial) -> String {
        if trial == Trial::Recipe {
            let title = match self {
                Self::Claude | Self::ClaudeWithoutThinking => "Claude Code",
                Self::Codex | Self::CodexWithPatches => "Codex",
                Self::Opencode => "opencode",
                Self::Aider => "aider",
            };
            let guide = include_str!("../../docs/guide/agents.md");
            let section = guide.split_once(&format!("## {title}\n")).unwrap().1;
            return section.split("```").nth(1).unwrap().trim_start_matches("sh").trim().into();
        }
        let claude = "ANTHROPIC_BASE_URL=http://127.0.0.1:8000 ANTHROPIC_API_KEY=none \
            ANTHROPIC_MODEL=deltafin-kimi-k3 claude --permission-mode acceptEdits";
        let codex = "KEY=none codex -c model_provider=own -c model_providers.own.name=own \
            -c model_providers.own.base_url=http://127.0.0.1:8000/v1 -c model_providers.own.env_key=KEY";
        match self {
            Self::Claude => claude.into(),
            Self::ClaudeWithoutThinking => format!("MAX_THINKING_TOKENS=0 {claude}"),
            Self::Codex => format!("{codex} -c model=deltafin-kimi-k3"),
            Self::CodexWithPatches => format!("{codex} -c model=gpt-5.5"),
            Self::Opencode => {
                let provider = json!({
                    "npm": "@ai-sdk/openai-compatible",
                    "options": { "baseURL": "http://127.0.0.1:8000/v1", "apiKey": "none" },
                    "models": { "k3": {} },
                });
                let config = json!({ "model": "own/k3", "provider": { "own": provider } });
                format!("OPENCODE_CONFIG_CONTENT='{config}' opencode")
            }
            Self::Aider => "OPENAI_API_BASE=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none \
                aider --model openai/k3 --edit-format diff --no-show-model-warnings"
                .into(),
        }
    }

    /// The arguments with which it does the task and ends.
    fn arguments(self) -> String {
        match self {
            Self::Claude | Self::ClaudeWithoutThinking => format!("-p '{TASK}'"),
            Self::Codex | Self::CodexWithPatches => {
                format!("exec --skip-git-repo-check --sandbox workspace-write '{TASK}'")
            }
            Self::Opencode => format!("run '{TASK}'"),
            Self::Aider => format!(
                "--no-git --no-analytics --no-check-update --no-show-release-notes \
                 --no-fancy-input --yes-always {FILE} <../chat"
            ),
        }
    }

    /// The model's turns. The first writes `text` into `file`.
    fn turns(self, trial: Trial, file: &Path, text: &str) -> Vec<String> {
        let call = |name: &str, arguments: Value| turn("", &[(name, arguments)]);
        let patch = |body: String| {
            call("apply_patch", json!({ "input": format!("*** Begin Patch\n{body}*** End Patch") }))
        };
        let block = |old: &str, new: &str| {
            let edit = format!("<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE");
            turn(&format!("{FILE}\n```\n{edit}\n```\n"), &[])
        };
        let mut turns = match self {
            Self::Claude | Self::ClaudeWithoutThinking => vec![
                call("Write", json!({ "content": text, "file_path": file })),
                call(
                    "Edit",
                    json!({ "file_path": file, "old_string": "draft", "new_string": "final" }),
                ),
            ],
            Self::Codex => vec![
                call("exec_command", json!({ "cmd": format!("cat >{FILE} <<'END'\n{text}END") })),
                call("exec_command", json!({ "cmd": format!("sed -i s/draft/final/ {FILE}") })),
            ],
            Self::CodexWithPatches => {
                let lines: String = text.lines().map(|line| format!("+{line}\n")).collect();
                vec![
                    patch(format!("*** Add File: {FILE}\n{lines}")),
                    patch(format!("*** Update File: {FILE}\n@@\n-draft\n+final\n")),
                ]
            }
            Self::Opencode => vec![
                call("write", json!({ "filePath": file, "content": text })),
                call(
                    "edit",
                    json!({ "filePath": file, "oldString": "draft", "newString": "final" }),
                ),
            ],
            Self::Aider => return vec![block("", text), block("draft\n", "final\n")],
        };
        if self == Self::Claude && trial == Trial::Plain {
            turns.push(call("ToolSearch", json!({ "query": "select:NotebookEdit" })));
        }
        turns.push(turn("It is final.", &[]));
        turns
    }
}

/// What the scripted model has been asked, and how slow it is to be.
#[derive(Default)]
struct State {
    /// For each turn, its prompt's length and the engine's count of cached tokens before it.
    asked: Vec<(usize, u64)>,
    /// So many more layers of the prefill are to be slow.
    slow_layers: usize,
    /// The tokens that are to be slow, by the engine's count of generated ones.
    slow_tokens: Range<u64>,
    /// The count at which the engine is to stand still.
    stall: Option<u64>,
}

fn model(sandbox: &Sandbox) -> Model {
    let dir = sandbox.path("model");
    fs::create_dir(&dir).unwrap();
    random_k3::write_like_tiny(&dir, LAYERS, (3, 16), &[("vocab_size", 163_840)]).unwrap();
    let data = PathBuf::from(env::var_os("DELTAFIN_TEST_DATA").unwrap()).join("k3-tokenizer");
    for name in ["tiktoken.model", "tokenizer_config.json"] {
        fs::write(dir.join(name), fs::read(data.join(name)).unwrap()).unwrap();
    }
    let config = fs::read_to_string(dir.join("config.json")).unwrap();
    fs::write(dir.join("config.json"), config.replace(":770", ":163586")).unwrap();
    Model::builder(dir).threads(1).open().unwrap()
}

/// A server whose model says these `turns`. The trial's slow part, which is the first prefill or the
/// writing of `text`, takes `wait`.
fn serve(
    model: &Model,
    (agent, trial): (Agent, Trial),
    turns: Vec<String>,
    text: &str,
    wait: Duration,
) -> (Local, Arc<Mutex<State>>) {
    let (state, engine) =
        (Arc::new(Mutex::new(State::default())), Arc::new(OnceLock::<Engine>::new()));
    let tokenizer = model.tokenizer().unwrap().clone();
    let text_tokens = tokenizer.encode(text).unwrap().len() as u32;
    let (scripted, slowed, counted) = (state.clone(), state.clone(), engine.clone());
    let script = move |ids: &[u32]| {
        let (prompt, mut state) = (tokenizer.decode(ids).unwrap(), scripted.lock().unwrap());
        // Requests for a title or a summary describe no way to edit.
        if !prompt.contains(if agent == Agent::Aider { "SEARCH/REPLACE" } else { "tool-declare" }) {
            return ids_after(&tokenizer, &prompt, &turn("Notes", &[]));
        }
        let next = &turns[state.asked.len().min(turns.len() - 1)];
        let answer = ids_after(&tokenizer, &prompt, next);
        let status = counted.get().unwrap().status();
        match trial {
            _ if !state.asked.is_empty() => {}
            Trial::SlowPrefill => state.slow_layers = LAYERS,
            Trial::SlowCall => {
                state.slow_tokens =
                    status.generated_tokens..status.generated_tokens + answer.len() as u64
            }
            Trial::StalledCall => state.stall = Some(status.generated_tokens + 200),
            Trial::Recipe | Trial::Plain => {}
        }
        state.asked.push((ids.len(), status.cached_tokens));
        answer
    };
    let watched = engine.clone();
    let slow_down = move |_, _| {
        let generated = watched.get().unwrap().status().generated_tokens;
        let mut state = slowed.lock().unwrap();
        // A pass that verifies a draft gives many tokens, and is followed by a long silence.
        let tokens = generated.min(state.slow_tokens.end).saturating_sub(state.slow_tokens.start);
        let layers = state.slow_layers.min(1);
        state.slow_tokens.start += tokens;
        state.slow_layers -= layers;
        let stalls = state.stall.take_if(|count| *count <= generated).is_some();
        drop(state);
        thread::sleep(wait * u32::from(stalls));
        thread::sleep(wait * layers as u32 / LAYERS as u32 + wait * tokens as u32 / text_tokens);
    };
    let server =
        Local::on(model, Options::default().api_key("none").script(script).watch_routes(slow_down));
    engine.set(server.engine.clone()).unwrap();
    (server, state)
}

/// Ends each process that has this home folder. Some agents leave a server running.
fn end_processes(home: &Path) {
    let mark = format!("HOME={}\0", home.display());
    for process in fs::read_dir("/proc").unwrap().map(Result::unwrap) {
        let variables = fs::read(process.path().join("environ")).unwrap_or_default();
        if String::from_utf8_lossy(&variables).contains(&mark) {
            _ = Command::new("kill").arg("-KILL").arg(process.file_name()).status();
        }
    }
}

fn run(agent: Agent, trial: Trial) {
    let interfaces = fs::read_to_string("/proc/net/dev").unwrap();
    assert_eq!(interfaces.matches(':').count(), 1, "run this where the only network is loopback");
    let wait = env::var("DELTAFIN_TEST_WAIT").map_or(900, |seconds| seconds.parse().unwrap());
    let (wait, sandbox) = (Duration::from_secs(wait), sandbox());
    let (home, project) = (sandbox.path("empty-home"), sandbox.path("project"));
    [&home, &project].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
    fs::write(sandbox.path("chat"), "Write the notes.\nMark them as final.\n").unwrap();

    // About 1,300 tokens, which K3 writes in a quarter of an hour.
    let lines: String =
        (0..100).map(|n| format!("Note {n}: the \"mill\" is by the river.\n")).collect();
    let text = format!("draft\n{lines}");
    let turns = agent.turns(trial, &project.join(FILE), &text);

    let turn_count = turns.len();
    let (server, state) = serve(&model(&sandbox), (agent, trial), turns, &text, wait);

    let setup = agent.setup(trial).replace("127.0.0.1:8000", &server.address.to_string());
    let (began, output) = (Instant::now(), fs::File::create(sandbox.path("output")).unwrap());
    let status = Command::new("timeout")
        .arg((wait.as_secs() + 900).to_string())
        .args(["sh", "-c", &format!("{setup} {}", agent.arguments())])
        .env_clear()
        .envs([("HOME", home.as_os_str()), ("PATH", &env::var_os("PATH").unwrap())])
        .current_dir(&project)
        .stdin(Stdio::null())
        .stdout(output.try_clone().unwrap())
        .stderr(output)
        .status();
    let took = began.elapsed();
    end_processes(&home);

    let output = fs::read_to_string(sandbox.path("output")).unwrap();
    let (asked, totals) = (state.lock().unwrap().asked.clone(), server.engine.status());
    let counts: Vec<_> = asked.iter().map(|turn| turn.1).chain([totals.cached_tokens]).collect();
    let cached: Vec<_> = counts.windows(2).map(|pair| (pair[1] - pair[0]) as usize).collect();
    let prompts: Vec<_> = asked.iter().map(|turn| turn.0).collect();
    println!("{agent:?}, {trial:?}: {took:.0?}, prompts {prompts:?}, cached {cached:?}");
    assert!(status.unwrap().success(), "{output}");
    let written = fs::read_to_string(project.join(FILE)).unwrap_or_default();
    assert!(written == text.replace("draft", "final"), "the file holds {written:?}\n{output}");
    assert_eq!((asked.len(), totals.cancelled), (turn_count, 0), "a request was sent again");
    assert!(took > wait || matches!(trial, Trial::Recipe | Trial::Plain));
    for (previous, cached) in prompts.iter().zip(&cached[1..]) {
        // aider rewrites its prompt for every turn.
        assert!(100 * cached >= 95 * previous || agent == Agent::Aider);
    }
}

macro_rules! trials {
    ($($name:ident: $agent:ident, $trial:ident;)*) => {$(
        #[test]
        #[ignore = "needs the agent, K3's tokenizer, and a network of only loopback"]
        fn $name() {
            _ = tracing_subscriber::fmt().without_time().with_thread_names(true).try_init();
            run(Agent::$agent, Trial::$trial);
        }
    )*};
}

trials! {
    quick_claude_code_with_its_recipe: Claude, Recipe;
    quick_codex_with_its_recipe: Codex, Recipe;
    quick_opencode_with_its_recipe: Opencode, Recipe;
    quick_aider_with_its_recipe: Aider, Recipe;
    quick_claude_code_loads_a_deferred_tool: Claude, Plain;
    quick_codex_as_it_comes: Codex, Plain;
    quick_codex_edits_with_a_custom_tool: CodexWithPatches, Plain;
    quick_opencode_as_it_comes: Opencode, Plain;
    slow_claude_code_waits_for_a_prefill: Claude, SlowPrefill;
    slow_claude_code_waits_for_a_prefill_without_thinking: ClaudeWithoutThinking, SlowPrefill;
    slow_codex_waits_for_a_prefill: Codex, SlowPrefill;
    slow_opencode_waits_for_a_prefill: Opencode, SlowPrefill;
    slow_aider_waits_for_a_prefill: Aider, SlowPrefill;
    slow_claude_code_waits_for_a_call: Claude, SlowCall;
    slow_codex_waits_for_a_call: Codex, SlowCall;
    slow_opencode_waits_for_a_call: Opencode, SlowCall;
    slow_claude_code_waits_in_a_stalled_call: Claude, StalledCall;
    slow_codex_waits_in_a_stalled_call: Codex, StalledCall;
    slow_opencode_waits_in_a_stalled_call: Opencode, StalledCall;
    slow_aider_waits_for_an_edit: Aider, SlowCall;
}
