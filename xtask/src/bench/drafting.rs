//! What drafting gains, and that it does not lose.

use anyhow::{Result, ensure};
use serde_json::json;

use super::arm::{Arm, alternate};
use super::report::{Report, paired};
use super::setup::Setup;

const DRIVE_GB_S: &str = "3";
/// A quarter of the starter's experts.
pub(super) const CACHE: u64 = 24 * 8 * (3 << 20);

const CODE: &str = "```python
def merge(left, right):
    result = []
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            result.append(left[i])
            i += 1
        else:
            result.append(right[j])
            j += 1
    return result + left[i:] + right[j:]
```";

/// A name, whether it is a chat, and the text.
type Prompt<'a> = (&'a str, bool, &'a str);

const VARIED: [Prompt; 10] = [
    ("Chat: explain", true, "Why is the sky blue?"),
    ("Chat: advice", true, "Give me three tips for a job interview."),
    ("Chat: code", true, "Write a Python function that tests whether a number is prime."),
    ("Code: Python", false, "def quicksort(items):\n    \"\"\"Sorts a list.\"\"\"\n"),
    ("Code: Rust", false, "impl fmt::Display for Point {\n    fn fmt(&self"),
    ("Prose: story", false, "The lighthouse keeper had not seen a ship for weeks, until"),
    ("Prose: facts", false, "The water cycle describes how water moves. It begins when"),
    ("Japanese", true, "日本の四季について教えてください。"),
    ("Chinese", true, "请简单介绍一下长城。"),
    ("Chinese: prose", false, "人工智能的历史可以追溯到"),
];

/// Runs plain decoding and `auto` in turn on each prompt, each from a cold cache, and adds their
/// speeds to `report`. Returns every ratio.
fn compare(
    setup: &Setup,
    report: &mut Report,
    prompts: &[Prompt],
    (max_new, temperature): (usize, f32),
) -> Result<Vec<f64>> {
    let (starter, drafter) = (setup.starter()?, setup.starter_drafter()?);
    let mut all = Vec::new();
    for &(name, chat, text) in prompts {
        let mut arms = [None, Some(&drafter)].map(|drafter| {
            let mut probe = setup.program("probe");
            probe
                .arg("paced")
                .arg(&starter)
                .args(["--prompt", text])
                .args(chat.then_some("--chat"));
            probe.args(["--drives", DRIVE_GB_S, "--expert-cache", &CACHE.to_string()]);
            probe.args([format!("--max-new={max_new}"), format!("--temperature={temperature}")]);
            if let Some(dir) = drafter {
                probe.arg("--auto").arg(dir);
            }
            Arm::new(format!("{name}, {}", drafter.map_or("plain", |_| "auto")), probe)
        });
        alternate(setup, &mut arms)?;
        let [plain, auto] = &arms;
        ensure!(auto.has_the_tokens_of(plain), "{name}: drafting changed the tokens");
        let speeds = [plain.stat("decode_tok_s")?, auto.stat("decode_tok_s")?];
        let ratios = paired(&speeds[1], &speeds[0], |auto, plain| auto / plain);
        report.add("`auto` ÷ plain", name, &ratios);
        report.add("Plain, tokens/s", name, &speeds[0]);
        let share = |stat| {
            Ok::<_, anyhow::Error>(paired(&auto.stat(stat)?, &auto.stat("generated")?, |a, b| {
                100.0 * a / b
            }))
        };
        report.add("Tokens drafted, %", name, &share("drafts_accepted")?);
        all.extend(ratios);
    }
    Ok(all)
}

fn paced_report(what: &str, prompts: &[Prompt], (max_new, temperature): (usize, f32)) -> Report {
    Report::new(
        format!("Starter on an emulated drive with a quarter of its experts cached: {what}"),
        json!({
            "drive_gb_s": DRIVE_GB_S, "expert_cache": CACHE, "max_new": max_new,
            "temperature": temperature, "prompts": prompts,
        }),
    )
}

pub(super) fn copying(setup: &Setup) -> Result<Report> {
    const SETTINGS: (usize, f32) = (80, 0.0);
    let edit = format!("{CODE}\nRename `result` to `merged`. Reply with the code only.");
    let quote = format!("{CODE}\nRepeat this code exactly. Reply with the code only.");
    let prompts = [("Editing code", true, &*edit), ("Quoting code", true, &*quote)];
    let mut report = paced_report("editing and quoting", &prompts, SETTINGS);
    compare(setup, &mut report, &prompts, SETTINGS)?;
    Ok(report)
}

pub(super) fn varied_greedy(setup: &Setup) -> Result<Report> {
    varied(setup, "ten prompts, greedy", 0.0)
}

pub(super) fn varied_sampled(setup: &Setup) -> Result<Report> {
    varied(setup, "ten prompts, sampled", 0.8)
}

fn varied(setup: &Setup, what: &str, temperature: f32) -> Result<Report> {
    let mut report = paced_report(what, &VARIED, (32, temperature));
    let ratios = compare(setup, &mut report, &VARIED, (32, temperature))?;
    report.add("`auto` ÷ plain", "All ten", &ratios);
    Ok(report)
}

pub(super) fn widths(setup: &Setup) -> Result<Report> {
    const ACCEPTANCES: [f64; 3] = [0.5, 0.8, 0.95];
    const WIDTHS: [usize; 4] = [1, 3, 7, 15];
    const MAX_NEW: usize = 97;
    let (slice, mut probe) = (setup.slice()?, setup.program("probe"));
    probe.arg("known").arg(&slice).arg(format!("--max-new={MAX_NEW}"));
    probe.args(ACCEPTANCES.map(|acceptance| format!("--acceptances={acceptance}")));
    probe.args(WIDTHS.map(|width| format!("--widths={width}")));
    let mut arms = [Arm::new("Widths", probe).limited(8, &slice)];
    alternate(setup, &mut arms)?;

    let mut report = Report::new(
        "K3 slice under an 8 GiB limit, with a drafter of known acceptance: speed ÷ plain",
        json!({ "limit_gib": 8, "max_new": MAX_NEW, "spine": "int8" }),
    );
    let stat = |name: String| arms[0].stat(&name);
    for (index, acceptance) in ACCEPTANCES.iter().enumerate() {
        let row = format!("{:.0}% right", 100.0 * acceptance);
        let around = [stat(format!("plain/{index}"))?, stat(format!("plain/{}", index + 1))?];
        let plain = paired(&around[0], &around[1], f64::midpoint);
        let gain = |name: String| {
            Ok::<_, anyhow::Error>(paired(
                &stat(format!("drafted/{index}/{name}"))?,
                &plain,
                |a, b| a / b,
            ))
        };
        let auto = gain("auto".into())?;
        report.add("`auto`", &row, &auto);
        let mut best = vec![1.0; plain.len()];
        for (place, width) in WIDTHS.iter().enumerate() {
            let fixed = gain(format!("fixed/{place}"))?;
            report.add(&format!("Width {width}"), &row, &fixed);
            best = paired(&best, &fixed, f64::max);
        }
        report.add("`auto` ÷ best", &row, &paired(&auto, &best, |auto, best| auto / best));
        report.add("Plain, tokens/s", &row, &around.concat());
    }
    Ok(report)
}
