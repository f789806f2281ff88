//! Counts instructions. Under QEMU's `-icount shift=0` a nanosecond is one of them, so the figures
//! do not depend on the machine or on what else it is doing.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::SELECTIONS;
use super::rig::{Action, Rig};
use crate::feature::Feature;
use crate::stage::Process;

/// With few pods their veths have tc programs; with more, the tracepoints cover them.
const POD_COUNTS: [u8; 2] = [2, 12];
const WARM_UP: u32 = 100;
const LOOKUPS: u32 = 500;
/// Lets a tracer on the same processor keep up.
const BETWEEN_LOOKUPS: Duration = Duration::from_millis(4);
/// Long enough for a tracer to finish with all that came before.
const AFTERMATH: Duration = Duration::from_secs(6);

struct Costs {
    round_trip: f64,
    bulk: f64,
    lookup: f64,
}

pub fn run(svctrace: &Path) -> Result<()> {
    ensure!(
        Feature::Guest.is_present(),
        "instructions are counted in a guest: run `cargo xtask bench`"
    );
    // Or fetching its pages from outside the guest would count as its work.
    fs::read(svctrace)?;
    let mut rig = Rig::new()?;
    for pods in POD_COUNTS {
        rig.grow_to(pods)?;
        println!(
            "\n| Instructions, {pods} pods | To attach | Unrelated round trip | Bulk TCP, 32 kB | Traced DNS exchange |"
        );
        println!("|---|---|---|---|---|");
        let bare = Costs::measure(&rig)?;
        println!(
            "| no tracer | | {:.0} | {:.0} | {:.0} |",
            bare.round_trip, bare.bulk, bare.lookup
        );
        let row = |name: &str, tracer: &Process| {
            let (attach, costs) = (spent_by(tracer)? / 1_000_000, Costs::measure(&rig)?);
            println!(
                "| {name} | {attach} million | {:.2}× | {:.2}× | {:.2}× |",
                costs.round_trip / bare.round_trip,
                costs.bulk / bare.bulk,
                costs.lookup / bare.lookup
            );
            anyhow::Ok(())
        };
        row("tcpdump -i any port 53", &rig.tcpdump()?)?;
        for (name, selection) in SELECTIONS {
            let tracer = rig.svctrace(svctrace, selection)?;
            row(name, &tracer)?;
            let totals = rig.totals(tracer)?;
            let flows: u32 = totals.split(' ').next().unwrap_or_default().parse().unwrap_or(0);
            let is_whole = flows >= LOOKUPS && totals.contains("No events lost");
            ensure!(is_whole, "svctrace did not do all the work: {totals}");
        }
    }
    Ok(())
}

impl Costs {
    fn measure(rig: &Rig) -> Result<Self> {
        rig.stage.apply(&rig.node.run("conntrack --flush"))?;
        rig.with_lookups(|lookup| (0..WARM_UP).try_for_each(|_| lookup()))?;
        sleep(AFTERMATH);
        let round_trip = rig.with_round_trips(|action| mean(action, 3000))?;
        let bulk = rig.with_bulk(|action| mean(action, 500))?;
        sleep(AFTERMATH);
        let idle = spent_on(|| Ok(()), BETWEEN_LOOKUPS * LOOKUPS + AFTERMATH)?;
        let busy = rig.with_lookups(|lookup| {
            let all = || (0..LOOKUPS).try_for_each(|_| lookup().map(|()| sleep(BETWEEN_LOOKUPS)));
            spent_on(all, AFTERMATH)
        })?;
        Ok(Self { round_trip, bulk, lookup: (busy - idle) / f64::from(LOOKUPS) })
    }
}

/// The processor is never idle meanwhile, so the time that passes is all that was done.
fn mean(action: &Action, count: u32) -> Result<f64> {
    (0..WARM_UP).try_for_each(|_| action())?;
    let start = Instant::now();
    (0..count).try_for_each(|_| action())?;
    Ok(start.elapsed().as_nanos() as f64 / f64::from(count))
}

/// By every task on the machine, during `work` and the pause after it.
fn spent_on(work: impl FnOnce() -> Result<()>, pause: Duration) -> Result<f64> {
    let so_far = || -> Result<f64> {
        let table = fs::read_to_string("/proc/schedstat")?;
        let row = table.lines().find(|row| row.starts_with("cpu0 "));
        Ok(row
            .and_then(|row| row.split(' ').nth(7))
            .context("no run time in schedstat")?
            .parse()?)
    };
    let before = so_far()?;
    work()?;
    sleep(pause);
    Ok(so_far()? - before)
}

fn spent_by(process: &Process) -> Result<u64> {
    let of_thread = |thread: std::io::Result<fs::DirEntry>| -> Result<u64> {
        let numbers = fs::read_to_string(thread?.path().join("schedstat"))?;
        Ok(numbers.split(' ').next().unwrap_or_default().parse()?)
    };
    fs::read_dir(format!("/proc/{}/task", process.id()))?.map(of_thread).sum()
}
