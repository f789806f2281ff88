//! What only a real processor can tell. These figures need a machine that is otherwise idle.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::megabytes;
use super::rig::{Action, DNS_PORT, Rig};

const PODS: u8 = 250;
const STARTS: usize = 5;
const RATE: u32 = 20_000;
const SHORT_RUN: Duration = Duration::from_secs(3);

pub fn run(svctrace: &Path) -> Result<()> {
    let mut rig = Rig::new()?;
    rig.grow_to(PODS)?;
    let flat_out = || rig.with_new_flows(DNS_PORT, |lookup| load(lookup, u32::MAX, SHORT_RUN));
    println!("\nWith {PODS} pods. Load average: {}", fs::read_to_string("/proc/loadavg")?.trim());
    println!("no tracer: {:.0} exchanges a second flat out", flat_out()?);
    let tcpdump = rig.tcpdump()?;
    println!("tcpdump: {:.0} exchanges a second flat out", flat_out()?);
    drop(tcpdump);
    for name in ["trace --port 53", "trace"] {
        let start = || rig.svctrace(svctrace, name);
        let (mut ready, mut exit) = (Vec::new(), Vec::new());
        for _ in 0..STARTS {
            let began = Instant::now();
            let tracer = start()?;
            ready.push(began.elapsed());
            let interrupted = Instant::now();
            rig.totals(tracer)?;
            exit.push(interrupted.elapsed());
        }
        println!("{name}:\n  ready after {:.2?}, exits after {:.2?}", median(ready), median(exit));

        let tracer = start()?;
        println!("  idle: {} MB", megabytes(&tracer)?);
        for span in [SHORT_RUN, 9 * SHORT_RUN] {
            let rate = rig.with_new_flows(DNS_PORT, |lookup| load(lookup, RATE, span))?;
            let megabytes = megabytes(&tracer)?;
            println!("  {span:?} at {rate:.0} exchanges a second: {megabytes} MB");
        }
        println!("    {}", rig.totals(tracer)?);

        let tracer = start()?;
        let (rate, megabytes) = (flat_out()?, megabytes(&tracer)?);
        println!("  flat out at {rate:.0} exchanges a second: {megabytes} MB");
        println!("    {}", rig.totals(tracer)?);
    }
    Ok(())
}

/// Returns the rate that it reached.
fn load(lookup: &Action, rate: u32, span: Duration) -> Result<f64> {
    let (start, mut done) = (Instant::now(), 0.0);
    while start.elapsed() < span {
        if done < start.elapsed().as_secs_f64() * f64::from(rate) {
            lookup()?;
            done += 1.0;
        } else {
            sleep(Duration::from_millis(1));
        }
    }
    Ok(done / start.elapsed().as_secs_f64())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
