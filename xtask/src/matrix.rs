//! Runs the scenarios on this kernel and in the guests, and checks that each ran somewhere.
//!
//! Under emulation a scenario takes ten seconds, most of it to load and attach the probes. So unless
//! everything is asked for, the guests share out what this kernel has run already.

use std::collections::BTreeSet;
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
    "diff/",
    "habits/",
    "watch/",
    "capture/",
    "chain/beside-load",
    "chain/libc",
    "cli/",
    "healthy/soak/",
    "large-node/",
    "outage/",
    "probe/",
    "recording/",
];

/// Only a guest can stage these, and either of the two can.
const FOR_EITHER_GUEST: [&str; 7] = [
    "healthy/ipsec/",
    "healthy/socket-",
    "healthy/wireguard/",
    "ipsec/",
    "ovs/",
    "socket/",
    "wireguard/",
];

/// What became of the scenarios on one kernel.
#[derive(Default)]
pub struct Outcome {
    passed: BTreeSet<String>,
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
                ["pass", name, ..] => outcome.passed.insert(name.into()),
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
    let share = |guest| if is_shared { share(&local, guest) } else { Vec::new() };
    let mut outcomes = phase("scenarios in the guests", || in_guests(lab, plan, share))?;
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

/// The guests run side by side, and share out the cores.
fn in_guests(lab: &Lab, plan: Plan, share: impl Fn(usize) -> Vec<String>) -> Result<Vec<Outcome>> {
    let guests = Series::ALL.map(Guest::new);
    guests.iter().try_for_each(Guest::prepare)?;
    thread::scope(|scope| {
        let start = |(number, guest): (usize, Guest)| {
            let args = [vec![format!("--jobs={}", guest.cpus + 1)], share(number)].concat();
            scope.spawn(move || {
                let (more, writable) = plan.on(guest.series.name())?;
                let (guest, args) = (Guest { writable, ..guest }, [args, more].concat());
                Outcome::of(guest.series.name(), |each| lab.run_in(&guest, &args, each))
            })
        };
        let running: Vec<_> = guests.into_iter().enumerate().map(start).collect();
        running
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|_| Err(anyhow!("a thread panicked"))))
            .collect()
    })
}

/// The lab's arguments for one guest: all that is not left to the other. A fault's layouts take
/// turns, so that both kernels meet it.
fn share(local: &Outcome, guest: usize) -> Vec<String> {
    let is_founding = |name: &&String| FOUNDING.iter().any(|start| name.starts_with(start));
    let is_for_either =
        |name: &&String| FOR_EITHER_GUEST.iter().any(|start| name.starts_with(start));
    let (dealt, skipped): (Vec<_>, Vec<_>) = local.skipped.iter().partition(is_for_either);
    let (founding, rest): (Vec<_>, Vec<_>) =
        local.passed.iter().chain(dealt.clone()).partition(is_founding);
    let fault = |name: &str| {
        name.rsplit_once('/').map_or(0, |(fault, _)| fault.bytes().map(usize::from).sum())
    };
    let layouts =
        rest.chunk_by(|a, b| fault(a) == fault(b)).flat_map(|names| names.iter().enumerate());
    let theirs = layouts.filter(|(turn, name)| {
        KERNEL_ASIDE.iter().any(|family| name.starts_with(family))
            || (fault(name) + turn) % Series::ALL.len() != guest
    });
    let skipped = skipped.into_iter().skip(guest).step_by(Series::ALL.len()).chain(dealt);
    let retraced = founding.into_iter().chain(skipped).map(|name| format!("--retrace={name}$"));
    theirs.map(|(_, name)| format!("--except={name}$")).chain(retraced).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_scenario_is_left_out_by_both_guests_and_no_founding_one_by_either() {
        let names = ["a/b/one", "a/b/two", "a/c/one", "reply/bridged-udp/bridged"];
        let local = Outcome { passed: names.map(String::from).into(), ..Outcome::default() };
        let shares = [0, 1].map(|guest| share(&local, guest));
        let left_out =
            names.map(|name| shares.each_ref().map(|it| it.contains(&format!("--except={name}$"))));
        assert!(left_out[..3].iter().all(|[first, second]| first != second));
        assert_ne!(left_out[0], left_out[1]);
        assert_eq!(left_out[3], [false, false]);
    }
}
