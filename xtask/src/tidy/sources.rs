//! Rules for a crate's source: no cycle between its folders, calls to the operating system only in
//! `sys`, and flags only in `cli`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::shell;

/// Each folder, and those that it uses.
type Uses = BTreeMap<String, BTreeSet<String>>;

pub(super) fn faults(package: &str) -> Result<Vec<String>> {
    let (root, mut files) = (shell::root().join("crates").join(package).join("src"), Vec::new());
    read_sources(&root, &root, &mut files)?;
    let folders: BTreeSet<_> = files
        .iter()
        .filter_map(|(name, _)| name.rsplit_once('/'))
        .map(|(folder, _)| folder)
        .collect();
    let (mut faults, mut uses) = (Vec::new(), Uses::new());
    for (name, text) in &files {
        if package != "deltafin-sys" && text.contains("std::os::") {
            faults.push(format!("{package}: {name} calls the operating system; go through `sys`"));
        }
        if package != "deltafin-cli"
            && let Some(line) = text.lines().find(|line| names_a_flag(line))
        {
            faults.push(format!(
                "{package}: {name} names a flag, which only `cli` may: {}",
                line.trim()
            ));
        }
        let Some((folder, _)) = name.rsplit_once('/') else { continue };
        for path in text.split("crate::").skip(1) {
            let path =
                path.split([';', ' ', '(', '{']).next().unwrap_or_default().replace("::", "/")
                    + "/";
            let used = folders.iter().filter(|used| path.starts_with(&format!("{used}/"))).max();
            if let Some([from, to]) = used.and_then(|used| siblings(folder, used)) {
                uses.entry(from).or_default().insert(to);
            }
        }
    }
    for folder in uses.keys().filter(|folder| reaches(&uses, folder, folder, &mut BTreeSet::new()))
    {
        faults.push(format!("{package}: the folder {folder} is in a cycle"));
    }
    Ok(faults)
}

/// Each file's name below `root`, and its text without its tests.
fn read_sources(root: &Path, dir: &Path, files: &mut Vec<(String, String)>) -> Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let name = path.strip_prefix(root)?.to_string_lossy().into_owned();
        if name.contains("test") {
            continue;
        } else if path.is_dir() {
            read_sources(root, &path, files)?;
        } else if name.ends_with(".rs") {
            let mut text = fs::read_to_string(&path)?;
            text.truncate(text.find("#[cfg(test)]\nmod tests {").unwrap_or(text.len()));
            files.push((name, text));
        }
    }
    Ok(())
}

/// A whole command, such as `deltafin verify --repair`, serves an embedder's users too. A bare flag does not.
fn names_a_flag(line: &str) -> bool {
    let is_flag = |word: &str| {
        word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_alphabetic))
    };
    let is_command =
        ["deltafin ", "command(", "\"drives "].iter().any(|start| line.contains(start));
    !line.trim_start().starts_with("//") && !is_command && line.split([' ', '`']).any(is_flag)
}

/// The two folders at which these paths part, unless one lies within the other.
fn siblings(a: &str, b: &str) -> Option<[String; 2]> {
    let depth = a.split('/').zip(b.split('/')).position(|(a, b)| a != b)?;
    Some([a, b].map(|path| path.split('/').take(depth + 1).collect::<Vec<_>>().join("/")))
}

fn reaches<'a>(uses: &'a Uses, from: &str, to: &str, seen: &mut BTreeSet<&'a str>) -> bool {
    let mut next = uses.get(from).into_iter().flatten();
    next.any(|next| next == to || seen.insert(next) && reaches(uses, next, to, seen))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cycles_and_bare_flags_are_found() {
        assert_eq!(
            siblings("store/read/x", "store/format"),
            Some(["store/read".into(), "store/format".into()])
        );
        assert_eq!(siblings("store", "store/format"), None);
        let uses: Uses = [("a", "b"), ("b", "c"), ("c", "b")]
            .map(|(from, to)| (from.into(), [to.into()].into()))
            .into();
        assert_eq!(
            ["a", "b"].map(|folder| reaches(&uses, folder, folder, &mut BTreeSet::new())),
            [false, true]
        );
        assert!(names_a_flag("\"too large; lower --ram\""));
        assert!(!names_a_flag("\"run `deltafin verify --repair`\""));
    }
}
