//! Runs many scenarios and reports on them.

use std::fmt;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use crate::feature::Feature;
use crate::play::Settings;
use crate::scenario::Scenario;

#[derive(Default)]
pub struct Tally {
    pub passed: usize,
    pub failed: Vec<String>,
    pub skipped: usize,
}

pub fn run(scenarios: &[Scenario], settings: &Settings, jobs: usize) -> Tally {
    let tally = Mutex::new(Tally::default());
    let (mut solitary, sociable): (Vec<_>, Vec<_>) =
        scenarios.iter().partition(|scenario| scenario.is_solitary());
    solitary.sort_by_key(|scenario| scenario.needs().contains(&Feature::Lockdown));
    for (group, jobs) in [(sociable, jobs), (solitary, 1)] {
        let queue = Mutex::new(group.into_iter());
        let next = || queue.lock().unwrap().next();
        thread::scope(|scope| {
            for _ in 0..jobs {
                scope.spawn(|| {
                    std::iter::from_fn(next).for_each(|it| run_one(it, settings, &tally))
                });
            }
        });
    }
    tally.into_inner().unwrap()
}

fn run_one(scenario: &Scenario, settings: &Settings, tally: &Mutex<Tally>) {
    let (name, start) = (&scenario.name, Instant::now());
    if let Some(feature) = scenario.missing_feature() {
        println!("skip  {name}  (needs {feature:?})");
        tally.lock().unwrap().skipped += 1;
        return;
    }
    let (result, log) = scenario
        .with_play(settings, |play| {
            let found = play.run().map(|()| play.found.lock().unwrap().clone());
            (found, play.log.lock().unwrap().clone())
        })
        .unwrap_or_else(|error| (Err(error), String::new()));
    let seconds = start.elapsed().as_secs_f32();
    let mut tally = tally.lock().unwrap();
    match result {
        Ok(found) => {
            let found: String = found.iter().flat_map(|finding| ["  ", finding]).collect();
            let has_more = !Feature::Kprobes.is_present()
                && scenario.case().attempts().any(|it| it.expect.differs_with_kprobes());
            let more = if has_more { "  (kprobes tell more)" } else { "" };
            println!("{log}pass  {name}  ({seconds:.1} s){found}{more}");
            tally.passed += 1;
        }
        Err(error) => {
            let why = format!("{error:#}").replace('\n', "\n      ");
            println!("{log}FAIL  {name}  ({seconds:.1} s)\n      {why}");
            tally.failed.push(name.clone());
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failed.iter().try_for_each(|name| writeln!(f, "failed: {name}"))?;
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed.len(), self.skipped)
    }
}
