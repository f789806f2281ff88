//! Replays a recording of every scenario in this process, with no root and no kernel.
//!
//! `cargo xtask corpus` makes the recordings anew.

mod corpus;
mod docs;
mod properties;
mod redaction;

use std::collections::BTreeSet;

use corpus::{Stream, check_each};
use serde_json::{Value, json};
use svctrace_lab::judge::{Judge, Trace};
use svctrace_lab::scenarios;

fn trace(stream: &Stream) -> Trace {
    let flows = serde_json::from_value(json!(stream.reports())).unwrap();
    Trace { start: Value::Null, flows, summary: Value::Null }
}

#[test]
fn each_recording_gives_what_its_scenario_expects() {
    check_each(|recorded| {
        let (mut case, streams) = (recorded.scenario.case(), recorded.streams());
        // These look at what only the binary prints.
        case.checks.clear();
        let kprobes = streams[0].starts[0].coverage.missing.iter().all(|it| it.probe != "kprobes");
        let (lacks_module_btf, is_emulated) =
            (recorded.kernel == "5.10", recorded.kernel != "local");
        Judge { case: &case, kprobes, lacks_module_btf, is_emulated }
            .all(&Vec::from_iter(streams.iter().map(trace)))
    });
}

#[test]
fn every_scenario_is_recorded_and_every_recording_is_a_scenarios() {
    let recorded = corpus::all();
    let names: BTreeSet<_> = recorded.iter().map(|it| &it.scenario.name).collect();
    for scenario in scenarios::all().iter().filter(|it| it.case().drill.is_none()) {
        assert!(names.contains(&scenario.name), "run `cargo xtask corpus {}`", scenario.name);
    }
    let used: BTreeSet<_> = recorded.iter().flat_map(|it| &it.files).collect();
    for (kernel, _) in corpus::KERNELS {
        for file in corpus::folder(kernel).read_dir().unwrap().map(|it| it.unwrap().path()) {
            assert!(used.contains(&file), "no scenario uses {}", file.display());
        }
    }
}
