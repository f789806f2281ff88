//! Breaks one random thing on a healthy path, and scores what the tracer makes of it.

mod faults;

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::case::Case;
use crate::client::{Client, Symptom, Turn};
use crate::judge::{Finding, mentions};
use crate::plan::{BRIDGED, Lab, Layout, Node, Pod, ROUTED, Service, Step};
use crate::play::{Play, Settings};
use crate::runner;
use crate::scenario::Catalogue;
use crate::stage::Process;

/// These seeds are scenarios, and must each be named.
const IN_CATALOGUE: u64 = 8;

const LAYOUTS: [Layout; 9] = [
    BRIDGED,
    ROUTED,
    BRIDGED.vxlan(),
    ROUTED.vxlan().nftables(),
    BRIDGED.two_nodes().nftables(),
    ROUTED.two_nodes(),
    BRIDGED.ipv6(),
    ROUTED.ipv6().nftables(),
    ROUTED.vxlan(),
];

/// From a client's pod, by way of a Service, to a server's.
pub struct Path {
    near: Node,
    far: Node,
    client: Pod,
    server: Pod,
    /// Beside the server, and not in use.
    other: Pod,
    service: Service,
}

pub struct Fault {
    step: Step,
    /// The causes that are true of it.
    causes: &'static str,
    /// Words for the broken thing, all of which the finding must hold. `a|b` accepts either.
    names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Score {
    Named,
    /// It claims no proof of anything false, and does not name the thing.
    Unnamed,
    Missed,
    WronglyProven,
}

#[derive(Default)]
pub struct Scores(Mutex<Vec<Score>>);

pub fn add(all: &mut Catalogue) {
    (0..IN_CATALOGUE).for_each(|seed| add_seed(all, seed, |_| {}));
}

/// Runs the seeds in turn. It passes if nine in ten are named and none is wrongly proven.
pub fn run(seeds: std::ops::Range<u64>, settings: &Settings, jobs: usize) -> bool {
    let (mut all, scores) = (Catalogue::default(), std::sync::Arc::new(Scores::default()));
    for seed in seeds {
        let scores = scores.clone();
        add_seed(&mut all, seed, move |score| scores.0.lock().unwrap().push(score));
    }
    runner::run(&all.0, settings, jobs);
    println!("{} seeds: {scores}", all.0.len());
    scores.count(Score::WronglyProven) == 0 && scores.count(Score::Named) * 10 >= all.0.len() * 9
}

fn add_seed(all: &mut Catalogue, seed: u64, note: impl Fn(Score) + Clone + Send + Sync + 'static) {
    let layout = LAYOUTS[seed as usize % LAYOUTS.len()];
    all.add(&format!("injected/{seed}"), &[layout], move |lab| {
        let (client, (kind, fault)) = draw(lab);
        let note = note.clone();
        Case::fault(fault.step.clone()).drill(move |play| {
            let (score, words) = score(play, &client, &fault)?;
            note(score);
            ensure!(score == Score::Named, "{score:?}: {kind} {:?}\n{words}", fault.names);
            play.found.lock().unwrap().insert(kind.into());
            Ok(())
        })
    });
}

fn draw(lab: &mut Lab) -> (Client, (&'static str, Fault)) {
    let (near, far) = (lab.first_node(), lab.last_node());
    let (client, other) = (lab.pod(&near, "web"), lab.pod(&far, "other"));
    let is_dns = lab.dice.pick(&[true, false]);
    let (server, service) = if is_dns { lab.dns(&far) } else { lab.app(&far) };
    let call = if is_dns { client.lookup(service.target()) } else { client.get(service.target()) };
    let path = Path { near, far, client, server, other, service };
    loop {
        let (kind, faults) = lab.dice.pick(&faults::KINDS);
        if let Some(fault) = lab.dice.pick(faults)(lab, &path) {
            return (call, (kind, fault));
        }
    }
}

fn score(play: &Play, client: &Client, fault: &Fault) -> Result<(Score, String)> {
    let mut tracer =
        Process::spawn(&mut play.tracer(&format!("--json --timeout {}s -- cat", play.timeout())))?;
    tracer.await_tracing()?;
    let patience = Duration::from_secs(play.timeout());
    let symptom = client.run(Turn { stage: &play.stage, patience, mended: false })?;
    ensure!(symptom != Symptom::Works, "the fault does no harm: {:?}", fault.names);
    tracer.close_input();
    let trace = tracer.trace()?;
    let is_true = |it: &Finding| fault.causes.split(' ').any(|cause| cause == it.cause);
    let names_it = |it: &Finding| {
        let text = format!("{}\n{}", it.summary, it.evidence.join("\n"));
        is_true(it) && fault.names.iter().all(|name| mentions(&text, name))
    };
    let findings: Vec<_> = trace.flows.iter().flat_map(|flow| &flow.findings).collect();
    let score = match findings.first() {
        _ if findings.iter().any(|it| it.certainty == "proven" && !is_true(it)) => {
            Score::WronglyProven
        }
        Some(first) if names_it(first) => Score::Named,
        Some(_) => Score::Unnamed,
        None => Score::Missed,
    };
    Ok((score, trace.flows.iter().map(|flow| format!("{flow}\n")).collect()))
}

impl Scores {
    fn count(&self, score: Score) -> usize {
        self.0.lock().unwrap().iter().filter(|&&it| it == score).count()
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [named, unnamed, missed, wrong] =
            [Score::Named, Score::Unnamed, Score::Missed, Score::WronglyProven]
                .map(|it| self.count(it));
        write!(
            f,
            "{named} named, {unnamed} found but not named, {missed} missed, {wrong} wrongly proven"
        )
    }
}
