//! `deltafin benchmark`.

use std::{fs, mem};

use deltafin_tests::{Sandbox, assert_contains, commas, fixture_json};
use serde_json::{Value, json};

use crate::{on, sandbox};

fn summary(sandbox: &Sandbox) -> Value {
    serde_json::from_slice(&fs::read(sandbox.path("out/summary.json")).unwrap()).unwrap()
}

#[test]
fn arms_take_turns_and_each_gets_both_rates() {
    let (sandbox, case) = (sandbox(), &fixture_json("tiny-granite-moe/golden.json")["cases"][0]);
    let (prompt, ids) = (case["prompt_text"].as_str().unwrap(), commas(&case["greedy_ids"]));
    let mut args =
        on("tiny-granite-moe", "benchmark", &["--prompt", prompt, "--expect-token-ids", &ids]);
    let flags = "--tokens 24 --reps 2 --threads 2 --output out --configs DELTAFIN_LOG=warn --names quiet --arm";
    args.extend(flags.split(' ').chain(["cold=--expert-cache 0 --threads 1"]).map(Into::into));
    let table = sandbox.run(&args).success().stdout;
    assert_eq!(table.lines().count(), 3);

    let summary = summary(&sandbox);
    assert_eq!(summary["schema"], "deltafin.benchmark.v1");
    let runs = summary["runs"].as_array().unwrap().iter();
    let order: Value = runs.map(|run| json!([run["arm"], run["config"]["threads"]])).collect();
    assert_eq!(order, json!([["cold", 1], ["quiet", 2], ["cold", 1], ["quiet", 2]]));
    for arm in summary["arms"].as_array().unwrap() {
        for rate in ["steady_tok_s", "inclusive_tok_s"] {
            assert_contains(&table, &format!("{:.3}", arm[rate]["median"].as_f64().unwrap()));
        }
    }
    assert_contains(&sandbox.run(&args).error(), "already holds results");
}

#[test]
fn a_run_that_fails_or_differs_does_not_count() {
    for (flags, cause, runs) in [
        (&["--expect-token-ids", "[1, 2]"][..], "not [1, 2]", 1),
        (&["--expect-text", " Paris"], "not \" Paris\"", 1),
        (
            &["--arm", "a=", "--arm", "b=--prompt Other"],
            "run 1 of b does not count: it gave the ids",
            2,
        ),
        (&["--arm", "tight=--ram 1M", "--keep-going"], "needs at least", 3),
        (&["--timeout", "1e-12"], "raise --timeout", 1),
    ] {
        let sandbox = sandbox();
        let args = on("tiny-k3", "benchmark", &[&["--output-dir", "out"], flags].concat());
        assert_contains(&sandbox.run(&args).error(), cause);
        assert_eq!(summary(&sandbox)["runs"].as_array().unwrap().len(), runs, "{cause}");
    }
}

#[test]
fn a_malformed_arm_is_refused() {
    for (flags, cause) in [
        (&["--arm", "fast"][..], "no name"),
        (&["--arm", "a=quick"], "not a setting"),
        (&["--arm", "a=", "--arm", "a="], "two arms"),
        (&["--configs", "A=1", "B=1", "--names", "a"], "one for each"),
    ] {
        assert_contains(&sandbox().run(&on("tiny-k3", "benchmark", flags)).error(), cause);
    }
}

/// Fails unless `found` has every field of `sample`, with the same kind of value.
#[track_caller]
fn assert_has_fields(found: &Value, sample: &Value, name: &str) {
    assert_eq!(mem::discriminant(found), mem::discriminant(sample), "{name}");
    for (name, sample) in sample.as_object().into_iter().flatten() {
        assert_has_fields(found.get(name).expect(name), sample, name);
    }
    if let Some(sample) = sample.get(0) {
        assert_has_fields(&found[0], sample, name);
    }
}

#[test]
fn a_summary_has_the_fields_of_the_first_version() {
    let (sandbox, sample) = (sandbox(), fixture_json("benchmark-summary-v1.json"));
    sandbox.run(&on("tiny-k3", "benchmark", &["--reps", "1", "--output-dir", "out"])).success();
    assert_eq!(summary(&sandbox)["schema"], sample["schema"]);
    assert_has_fields(&summary(&sandbox), &sample, "the summary");
}
