//! Runs the scenarios on this kernel and in the guests, and checks that each ran somewhere.
//!
//! Under emulation a scenario takes ten seconds, most of it to load and attach the probes. So unless
//! everything is asked for, the guests run only what can differ there, and the corpus has the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{fs, thread};

use anyhow::{Result, anyhow, ensure};

use crate::guest::{Guest, Series};
use crate::lab::Lab;
use crate::paths;
use crate::test::phase;

/// The founding reports, which both guests always run.
const FOUNDING: [&str; 5] = [
    "reply/bridged-udp/",
    "tunnel/inner-checksum/",
    "tunnel/node-port-checksum/",
    "tc/node-local-dns-dropped-",
    "service/no-udp-endpoints/bridged",
];

/// These try user space rather than the probes, so another kernel adds little.
const KERNEL_ASIDE: [&str; 12] = [
    "capture/",
    "chain/beside-load",
    "chain/libc",
    "cli/",
    "diff/",
    "habits/",
    "healthy/soak/",
    "large-node/",
    "outage/",
    "probe/",
    "recording/",
    "watch/",
];

/// These try the probes themselves, and have no finding to be chosen by.
const OF_THE_PROBES: [&str; 8] = [
    "busy/default/",
    "change/",
    "confined/",
    "crowded/",
    "doctor/healthy/",
    "harmless/",
    "overload/",
    "packets/",
];

/// What became of the scenarios on one kernel.
#[derive(Default)]
pub struct Outcome {
    passed: BTreeSet<String>,
    /// The causes and certainties that each of those found.
    findings: BTreeMap<String, String>,
    failed: BTreeSet<String>,
    skipped: BTreeSet<String>,
    /// What the lab said of each failure, to be said again at the end of a long log.
    details: Vec<String>,
    status: i32,
}

impl Outcome {
    fn repeat_failures(&self) {
        self.details.iter().take(40).for_each(|line| println!("{line}"));
    }

    fn of(kernel: &str, run: impl FnOnce(&mut dyn FnMut(&str)) -> Result<i32>) -> Result<Self> {
        let mut outcome = Self::default();
        let status = run(&mut |line| {
            println!("[{kernel}] {line}");
            if line.starts_with("FAIL") || line.starts_with("      ") {
                outcome.details.push(format!("[{kernel}] {line:.400}"));
            }
            match line.split("  ").collect::<Vec<_>>()[..] {
                ["pass", name, _, ref found @ ..] => {
                    outcome.findings.insert(name.into(), found.join("; "));
                    outcome.passed.insert(name.into())
                }
                ["FAIL", name, ..] => outcome.failed.insert(format!("{name} on {kernel}")),
                ["skip", name, ..] => outcome.skipped.insert(name.into()),
                _ => false,
            };
        })?;
        Ok(Self { status, ..outcome })
    }
}

/// What to do beyond the usual.
#[derive(Clone, Copy, Default)]
pub struct Plan<'a> {
    /// Both guests run every scenario.
    pub everything: bool,
    pub renews_corpus: bool,
    /// Only the scenarios that match.
    pub filters: &'a [String],
}

impl Plan<'_> {
    /// The lab's arguments on one kernel, and the folder that it writes to.
    fn on(self, kernel: &str) -> Result<(Vec<String>, Option<PathBuf>)> {
        let folder = self
            .renews_corpus
            .then(|| corpus_folder(kernel, self.filters.is_empty()))
            .transpose()?;
        let corpus = folder.iter().map(|folder| format!("--corpus={}", folder.display()));
        Ok((corpus.chain(self.filters.iter().cloned()).collect(), folder))
    }
}

pub fn corpus_folder(name: &str, is_emptied: bool) -> Result<PathBuf> {
    let folder = paths::root().join("tests/corpus").join(name);
    if is_emptied && folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

pub fn run_here(lab: &Lab, plan: Plan) -> Result<Outcome> {
    let (args, _) = plan.on("local")?;
    let here = || Outcome::of("local", |each_line| lab.run_here(&args, each_line));
    let local = phase("scenarios on this kernel", here)?;
    local.repeat_failures();
    ensure!(local.status == 0, "scenarios failed: {:#?}", local.failed);
    Ok(local)
}

pub fn run_in_guests(lab: &Lab, local: Outcome, plan: Plan) -> Result<()> {
    let is_shared = !plan.everything && plan.filters.is_empty();
    let shares =
        [0, 1].map(|guest| Some(if is_shared { share(&local, guest) } else { Vec::new() }));
    let mut outcomes = phase("scenarios in the guests", || in_guests(lab, plan, shares))?;
    // What one guest was dealt and lacks a feature for, the other may have it.
    let passed_on = [1, 0].map(|other: usize| {
        let names =
            outcomes[other].skipped.iter().filter(|it| is_shared && !local.passed.contains(*it));
        Some(Vec::from_iter(names.map(|name| format!("{name}$")))).filter(|it| !it.is_empty())
    });
    outcomes.extend(phase("what they passed on", || in_guests(lab, plan, passed_on))?);
    outcomes.push(local);

    let total =
        |set: fn(&Outcome) -> &BTreeSet<String>| outcomes.iter().flat_map(set).collect::<Vec<_>>();
    let (passed, failed) = (total(|it| &it.passed), total(|it| &it.failed));
    let skipped = total(|it| &it.skipped);
    println!("{} passed, {} failed, {} skipped", passed.len(), failed.len(), skipped.len());
    outcomes.iter().for_each(Outcome::repeat_failures);
    ensure!(outcomes.iter().all(|it| it.status == 0), "scenarios failed: {failed:#?}");
    let nowhere: BTreeSet<_> = skipped.iter().filter(|name| !passed.contains(name)).collect();
    ensure!(nowhere.is_empty(), "these scenarios ran on no kernel: {nowhere:#?}");
    Ok(())
}

/// The guests run side by side, and share out the cores. One with no arguments is not started.
fn in_guests(lab: &Lab, plan: Plan, shares: [Option<Vec<String>>; 2]) -> Result<Vec<Outcome>> {
    let guests = Series::ALL.map(Guest::new);
    guests.iter().try_for_each(Guest::prepare)?;
    thread::scope(|scope| {
        let start = |(guest, share): (Guest, Vec<String>)| {
            let args = [vec![format!("--jobs={}", guest.cpus + 1)], share].concat();
            scope.spawn(move || {
                let (more, writable) = plan.on(guest.series.name())?;
                let (guest, args) = (Guest { writable, ..guest }, [args, more].concat());
                Outcome::of(guest.series.name(), |each| lab.run_in(&guest, &args, each))
            })
        };
        let running: Vec<_> = guests
            .into_iter()
            .zip(shares)
            .filter_map(|(guest, share)| Some((guest, share?)))
            .map(start)
            .collect();
        running
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|_| Err(anyhow!("a thread panicked"))))
            .collect()
    })
}

/// The lab's arguments for one guest.
fn share(local: &Outcome, guest: usize) -> Vec<String> {
    let is_in =
        |families: &[&str], name: &str| families.iter().any(|start| name.starts_with(start));
    let all = local.passed.iter().chain(&local.skipped);
    let founding: Vec<_> = all.filter(|name| is_in(&FOUNDING, name)).collect();
    let (mut kinds, mut repeated) = (BTreeSet::new(), Vec::new());
    for (name, found) in local.findings.iter().filter(|(name, _)| !is_in(&KERNEL_ASIDE, name)) {
        let fault =
            name.rsplit_once('/').map(|(fault, _)| fault).filter(|_| is_in(&OF_THE_PROBES, name));
        let kind = fault.or(Some(&**found).filter(|it| !it.is_empty()));
        if !founding.contains(&name) && kind.is_some_and(|kind| kinds.insert(kind)) {
            repeated.push(name);
        }
    }
    let unstaged = local.skipped.iter().filter(|name| !founding.contains(name));
    let in_full: Vec<_> =
        unstaged.skip(guest).step_by(Series::ALL.len()).chain(founding.clone()).collect();
    let chosen = repeated.into_iter().skip(guest).step_by(Series::ALL.len()).chain(in_full.clone());
    chosen
        .map(|name| format!("{name}$"))
        .chain(in_full.iter().map(|name| format!("--retrace={name}$")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_guests_run_the_founding_reports_and_one_runs_each_finding_and_all_that_was_skipped() {
        let lines = [
            "pass  a/b/one  (1.0 s)  rule-drop, likely",
            "pass  a/b/two  (1.0 s)  rule-drop, likely",
            "pass  a/healthy/one  (1.0 s)",
            "pass  packets/vlan/one  (1.0 s)",
            "skip  a/c/one  (needs Ipvs)",
            "pass  reply/bridged-udp/bridged  (1.0 s)  reply-bridged-past-nat, proven",
        ];
        let local = Outcome::of("local", |each_line| {
            lines.into_iter().for_each(each_line);
            Ok(0)
        });
        let shares = [0, 1].map(|guest| share(local.as_ref().unwrap(), guest)).concat();
        let runs = |line: &str| {
            shares.iter().filter(|it| it.strip_suffix('$') == line.split("  ").nth(1)).count()
        };
        assert_eq!(lines.map(runs), [1, 0, 0, 1, 1, 2]);
    }
}
