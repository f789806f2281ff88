//! Counts instructions. Under QEMU's `-icount shift=0` a nanosecond is one of them, so the figures
//! do not depend on the machine or on what else it is doing.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::rig::{Action, DNS_PORT, OTHER_PORT, Rig};
use crate::feature::Feature;
use crate::stage::Process;

const WARM_UP: u32 = 50;
const NEW_FLOWS: u32 = 2500;
/// Lets a tracer on the same processor keep up.
const BETWEEN_FLOWS: Duration = Duration::from_millis(1);
/// Long enough for a tracer to finish with all that came before.
const AFTERMATH: Duration = Duration::from_secs(6);

const LOADS: [&str; 6] = [
    "Unrelated round trip",
    "Bulk TCP, 32 kB",
    "Request on an open connection",
    "New UDP flow",
    "Short TCP connection",
    "DNS exchange",
];

const SELECTED: &str = "trace --port 53";

pub fn run(svctrace: &Path) -> Result<()> {
    ensure!(
        Feature::Guest.is_present(),
        "instructions are counted in a guest: run `cargo xtask bench`"
    );
    // Or fetching its pages from outside the guest would count as its work.
    fs::read(svctrace)?;
    let mut rig = Rig::new()?;
    println!("| Node | Tracer | To attach, millions | {} |", LOADS.join(" | "));
    println!("|---|---|---|{}", "---|".repeat(LOADS.len()));
    let measure = |rig: &Rig, node: &str, commands: &[&str]| compare(rig, svctrace, node, commands);
    // With few pods their veths have tc programs; with more, the tracepoints cover them.
    rig.grow_to(2)?;
    measure(&rig, "2 pods", &[SELECTED, "trace", "watch"])?;
    rig.grow_to(10)?;
    measure(&rig, "10 pods", &[SELECTED])?;
    for count in [100, 1000, 10_000] {
        rig.have_services(count)?;
        measure(&rig, &format!("10 pods, {count} Services"), &[SELECTED])?;
    }
    rig.have_services(0)?;
    rig.grow_to(250)?;
    measure(&rig, "250 pods", &[SELECTED])?;
    rig.balance_at_the_socket()?;
    measure(&rig, "250 pods, DNS balanced at the socket", &[SELECTED])
}

fn compare(rig: &Rig, svctrace: &Path, node: &str, commands: &[&str]) -> Result<()> {
    let bare = costs(rig)?;
    println!(
        "| {node} | none, in instructions | | {} |",
        bare.map(|it| format!("{it:.0}")).join(" | ")
    );
    let row = |name: &str, tracer: &Process| {
        let (attach, costs) = (spent_by(tracer)? / 1_000_000, costs(rig)?);
        let ratios = costs.iter().zip(bare).map(|(cost, bare)| format!("{:.2}×", cost / bare));
        println!("| | `{name}` | {attach} | {} |", Vec::from_iter(ratios).join(" | "));
        anyhow::Ok(())
    };
    row("tcpdump", &rig.tcpdump()?)?;
    for command in commands {
        let tracer = rig.svctrace(svctrace, command)?;
        row(command, &tracer)?;
        let totals = rig.totals(tracer)?;
        let flows: u32 = totals.split(' ').next().unwrap_or_default().parse().unwrap_or(0);
        let is_whole = flows >= NEW_FLOWS && totals.contains("No events lost");
        ensure!(is_whole, "svctrace did not do all the work: {totals}");
    }
    Ok(())
}

/// One for each of [`LOADS`].
fn costs(rig: &Rig) -> Result<[f64; 6]> {
    rig.stage.apply(&rig.node.run("conntrack --flush"))?;
    let warm_up = |action: &Action| (0..WARM_UP).try_for_each(|_| action());
    rig.with_new_flows(DNS_PORT, warm_up)?;
    rig.with_new_flows(OTHER_PORT, warm_up)?;
    rig.with_connections(warm_up)?;
    sleep(AFTERMATH);
    let round_trip = rig.with_round_trips(|action| mean(action, 3000))?;
    let bulk = rig.with_stream(32 << 10, 0, |action| mean(action, 500))?;
    let request = rig.with_stream(100, 500, |action| mean(action, 1000))?;
    sleep(AFTERMATH);
    let idle = spent_on(|| Ok(()), BETWEEN_FLOWS * NEW_FLOWS + AFTERMATH)?;
    let with_aftermath = |action: &Action| {
        let all = || (0..NEW_FLOWS).try_for_each(|_| action().map(|()| sleep(BETWEEN_FLOWS)));
        Ok((spent_on(all, AFTERMATH)? - idle) / f64::from(NEW_FLOWS))
    };
    let new_flow = rig.with_new_flows(OTHER_PORT, with_aftermath)?;
    let connection = rig.with_connections(with_aftermath)?;
    Ok([
        round_trip,
        bulk,
        request,
        new_flow,
        connection,
        rig.with_new_flows(DNS_PORT, with_aftermath)?,
    ])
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
