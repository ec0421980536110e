//! The `K3_*` variables. Those that are not named here tuned the old engine, and are ignored.

use std::env;
use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::error::ErrorKind;
use deltafin_hub::{HubBuilder, KIMI_K3};
use deltafin_storage::OpenOptions;
use deltafin_sys::size;

use crate::drafting::Choice;
use crate::hub::variable;
use crate::location::path_variable;

/// A variable, the flag that it stands for, and that flag's value for the variable's.
type Mapping = (&'static str, &'static str, fn(String) -> Option<String>);

const FLAGS: [Mapping; 12] = [
    ("K3_DEV", "device", lowercase),
    ("K3_MOE", "expert-backend", lowercase),
    ("K3_SPINE", "spine", lowercase),
    ("K3_GEMV_THREADS", "threads", Some),
    ("K3_EXPERT_PIN_GB", "expert-cache", |gigabytes| Some(gigabytes + "GB")),
    ("K3_REASONING_EFFORT", "reasoning-effort", lowercase),
    ("K3_SERVER_QUEUE", "queue", Some),
    ("K3_TRACE_PATH", "router-trace", Some),
    ("K3_TRACE", "router-trace-mode", |mode| match mode.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some("buffered".into()),
        off if is_off(off) => Some("off".into()),
        other => Some(other.into()),
    }),
    ("K3_DSPARK", "draft", |switch| drafter(switch, "dspark")),
    ("K3_UAG_DRAFT", "draft", |switch| drafter(switch, "text")),
    ("K3_SPEC_DEPTH", "draft-max", Some),
];

const OFF: &[&str] = &["off", "0", "false", "no"];

/// Settings that would ask for another model than K3, and the values that do not.
const GUARDS: [(&str, &[&str]); 3] =
    [("K3_APPROX", OFF), ("K3_DTYPE", &["fp32", "f32", "float32"]), ("K3_MOE_TOP_K", &["16"])];

/// In the order in which the fork looks.
const EXPERT_DIRS: [&str; 3] = ["K3_EXPERT_DIR_C", "K3_EXPERT_HOT_DIR", "K3_EXPERT_DIR_B"];

fn lowercase(value: String) -> Option<String> {
    Some(value.to_lowercase())
}

fn is_off(value: &str) -> bool {
    OFF.contains(&value.to_lowercase().as_str())
}

/// What `--draft` is for a drafter's switch. One that is off alone only [leaves](turns_off) `auto`.
fn drafter(switch: String, name: &str) -> Option<String> {
    match switch.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(name.into()),
        off if is_off(off) => {
            (turns_off(Choice::Dspark) && turns_off(Choice::Text)).then(|| "off".into())
        }
        "auto" => None,
        _ => Some(switch),
    }
}

/// Whether a variable keeps this kind of drafter out of the automatic choice.
pub(crate) fn turns_off(kind: Choice) -> bool {
    let name = if kind == Choice::Dspark { "K3_DSPARK" } else { "K3_UAG_DRAFT" };
    variable(name).is_some_and(|value| is_off(&value))
}

/// The context beyond which DSpark is not to draft.
pub(crate) fn dspark_max_context() -> Result<usize> {
    match variable("K3_DSPARK_MAX_CONTEXT").map(|tokens| tokens.parse()) {
        None | Some(Ok(0)) => Ok(usize::MAX),
        Some(Ok(tokens)) => Ok(tokens),
        Some(Err(_)) => {
            bail!("K3_DSPARK_MAX_CONTEXT is not a number of tokens; set it to one, or to 0")
        }
    }
}

/// Adds to a command line the flags that variables stand for, unless it has them already.
pub(crate) fn with_variables(
    mut args: Vec<OsString>,
    cli: &clap::Command,
) -> Result<Vec<OsString>> {
    // A line that is wrong in itself gets its own message. A benchmark's runs read the variables
    // themselves, after an arm has had its say.
    let Ok(matches) = cli.clone().try_get_matches_from(&args) else { return Ok(args) };
    let Some((name, given)) = matches.subcommand().filter(|(name, _)| *name != "benchmark") else {
        return Ok(args);
    };
    let Some(command) = cli.find_subcommand(name) else { return Ok(args) };
    let id = |flag: &str| command.get_arguments().find(|arg| arg.get_long() == Some(flag));
    let raw = |flag: &str| {
        let id = id(flag)?.get_id().as_str();
        let typed = given.value_source(id) == Some(clap::parser::ValueSource::CommandLine);
        given.get_raw(id).filter(|_| typed)?.next()
    };
    if id("device").is_none() {
        return Ok(args);
    }
    check_guards()?;
    keep_free()?;
    dspark_max_context()?;

    for (variable_name, flag, translate) in FLAGS {
        let Some(value) = variable(variable_name).and_then(translate) else { continue };
        // The flag for either half of a pair overrides a variable that contradicts it.
        let overridden = match flag {
            "router-trace" => raw("router-trace-mode").is_some_and(|mode| mode == "off"),
            "router-trace-mode" => value == "off" && raw("router-trace").is_some(),
            "expert-backend" => raw("device").is_some(),
            _ => false,
        };
        if id(flag).is_none() || raw(flag).is_some() || overridden {
            continue;
        }
        let mut longer = args.clone();
        longer.insert(2, format!("--{flag}={value}").into());
        match cli.clone().try_get_matches_from(&longer).map_err(|error| error.kind()) {
            Ok(_) => args = longer,
            Err(ErrorKind::InvalidValue | ErrorKind::ValueValidation) => bail!(
                "{variable_name} stands for --{flag}, which cannot be {value:?}; change or unset \
                 it, or see `deltafin {name} --help`"
            ),
            // The flag does not go with this line, as an effort does not with a raw prompt.
            Err(_) => {}
        }
    }
    Ok(args)
}

fn check_guards() -> Result<()> {
    for (name, exact) in GUARDS {
        if let Some(value) = variable(name).filter(|v| !exact.contains(&v.to_lowercase().as_str()))
        {
            bail!(
                "{name}={value} asks for an approximation, and Deltafin computes K3 exactly; unset it"
            );
        }
    }
    Ok(())
}

/// How to open a model without downloading: with the fork's further folders of experts.
pub(crate) fn open_options() -> OpenOptions {
    let dirs = EXPERT_DIRS.into_iter().filter_map(path_variable);
    dirs.fold(OpenOptions::default(), OpenOptions::expert_dir)
}

/// Whether to count how often each expert is used.
pub(crate) fn keeps_usage() -> bool {
    !variable("K3_EXPERT_HEAT").is_some_and(|value| is_off(&value))
}

/// The memory that the expert cache is to leave to the system.
pub(crate) fn keep_free() -> Result<Option<u64>> {
    let Some(gigabytes) = variable("K3_HOST_RESERVE_GB") else { return Ok(None) };
    let Ok(bytes) = size::parse(&format!("{gigabytes}GB")) else {
        bail!("K3_HOST_RESERVE_GB cannot be {gigabytes:?}; set it to a number of gigabytes");
    };
    Ok(Some(bytes))
}

/// Points `hub` to upstream's mirror, if one is set and `HF_ENDPOINT` is not.
pub(crate) fn with_mirror(mut hub: HubBuilder) -> HubBuilder {
    if env::var_os("HF_ENDPOINT").is_some_and(|endpoint| !endpoint.is_empty()) {
        return hub;
    }
    const USUAL: &str = "huggingface.co";
    let host = variable("K3_HF_HOST").unwrap_or(USUAL.into());
    if host != USUAL {
        // Whoever set this variable has not chosen to show that host a token.
        hub = hub.endpoint(format!("https://{host}")).token(None);
    }
    match variable("K3_HF_PATH") {
        Some(path) => hub.mirror(KIMI_K3.id, &format!("https://{host}/{}", path.trim_matches('/'))),
        None => hub,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_variable_that_has_an_effect() {
        let manual = include_str!("../../../../docs/guide/upstream.md");
        let source = include_str!("variables.rs");
        let names: Vec<_> = source.split('"').filter(|text| text.starts_with("K3_")).collect();
        assert!(names.len() > super::FLAGS.len());
        for name in names.into_iter().filter(|name| name.len() > 3 && !name.contains(' ')) {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
