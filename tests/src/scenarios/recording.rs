//! The promises of `-w`: others can open the file, it replays alike, and nothing is lost.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::command_line::wrapped;
use super::prelude::*;
use super::reply::{SharedBridge, shared_bridge};
use crate::stage::{Process, output_of, poll_until, run_here};

pub fn add(all: &mut Catalogue) {
    all.add("recording/same-output", &[BRIDGED], same_output);
    all.add("recording/standard-output", &[ROUTED], |lab| lookups(lab, 1).drill(standard_output));
    all.add("recording/killed", &[ROUTED], |lab| lookups(lab, 1).drill(killed));
    all.add("recording/full-disk", &[ROUTED], |lab| lookups(lab, 30).drill(full_disk));
    all.add("recording/rotation", &[ROUTED], |lab| lookups(lab, 100).drill(rotation));
    all.add("recording/restart", &[ROUTED], |lab| lookups(lab, 2).drill(restart));
    all.add("recording/privacy", &[ROUTED], privacy);
    all.add("recording/failed-only", &[BRIDGED], failed_only);
    all.add("recording/skewed-clock", &[BRIDGED.vxlan()], |lab| {
        lookups(lab, 3).drill(skewed_clock)
    });
}

fn lookups(lab: &mut Lab, count: usize) -> Case {
    let web = lab.pod(&lab.first_node(), "web");
    let (_, dns) = lab.dns(&lab.last_node());
    Case::healthy().works(web.lookup(dns.target()).times(count))
}

/// Runs the script under a tracer that records, and returns the file and the finished tracer.
fn record(play: &Play, options: &str) -> Result<(String, Process)> {
    let (file, timeout) = (play.stage.file("trace.pcapng"), play.timeout());
    let mut tracer =
        play.start_tracer(&format!("--timeout={timeout}s -w {file} {options} -- cat"))?;
    play.perform(false)?;
    tracer.close_input();
    tracer.wait()?;
    Ok((file, tracer))
}

fn holds(file: &str, text: &str) -> Result<bool> {
    Ok(fs::read(file)?.windows(text.len()).any(|bytes| bytes == text.as_bytes()))
}

fn same_output(lab: &mut Lab) -> Case {
    let SharedBridge { web, dns, off, expect, .. } = shared_bridge(lab);
    Case::fault(off).attempt(web.dig(dns.target()), TimesOut, expect).drill(|play| {
        for format in ["--timelines", "--json"] {
            let pages = ["live.html", "replayed.html"].map(|name| play.stage.file(name));
            let [live_page, page] = pages.each_ref().map(|path| format!("--html={path}"));
            let (file, tracer) = record(play, &format!("{format} {live_page}"))?;
            let (live, replayed) =
                (tracer.stdout.text(), play.render(&[file.clone(), format.into(), page])?);
            ensure!(live.contains("reply-bridged-past-nat"), "{live}");
            ensure!(live == replayed, "live:\n{live}\nreplayed:\n{replayed}");
            ensure!(
                fs::metadata(&file)?.permissions().mode() & 0o777 == 0o600,
                "it is not private"
            );
            ensure!(holds(&file, "reply-bridged-past-nat")?, "no comment has the finding");
            ensure!(holds(&pages[0], "should be")?, "the page shows no wrong source");
            ensure!(fs::read(&pages[0])? == fs::read(&pages[1])?, "the pages differ");
            fs::set_permissions(&file, PermissionsExt::from_mode(0o644))?;
        }
        Ok(())
    })
}

fn standard_output(play: &Play) -> Result<()> {
    let file = play.stage.file("piped");
    let mut command = play.tracer("-w - -- sh -c");
    let output = File::create(&file)?.into();
    let mut tracer = Process::spawn_writing_to(command.arg("echo not pcapng; cat"), output)?;
    tracer.await_tracing()?;
    play.perform(false)?;
    tracer.close_input();
    ensure!(tracer.wait()?.success(), "{}", tracer.stderr.text());
    ensure!(run_here(&["tcpdump", "-Z", "root", "-nr", &file], "")?.contains(dns::NAME));
    play.judge().whole(&play.read(&[file])?)
}

fn killed(play: &Play) -> Result<()> {
    let file = play.stage.file("killed.pcapng");
    let mut tracer = play.start_tracer(&format!("-w {file}"))?;
    play.perform(false)?;
    let answered = Instant::now();
    poll_until("the reply is in the file", || holds(&file, " reply: "))?;
    let waited = answered.elapsed();
    // With room for a busy machine; the unit tests check the second itself.
    ensure!(waited < play.dilated(Duration::from_secs(5)), "it was flushed after {waited:?}");
    tracer.signal(Signal::SIGKILL)?;
    tracer.wait()?;
    cut_short(play, &file)
}

fn cut_short(play: &Play, file: &str) -> Result<()> {
    let output = output_of(&[&*play.settings.svctrace.to_string_lossy(), "read", file], "")?;
    let (results, warning) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    ensure!(output.status.success() && warning.contains("cut short"), "{results}{warning}");
    ensure!(results.contains(dns::NAME), "the lookup is gone: {results}");
    Ok(())
}

fn full_disk(play: &Play) -> Result<()> {
    let (disk, rescued) = (play.stage.file("disk"), play.stage.file("rescued.pcapng"));
    fs::create_dir(&disk)?;
    let script = format!(
        "mount -t tmpfs -o size=32k small {disk} && \"$@\"; s=$?; cp {disk}/file {rescued}; exit $s"
    );
    let tracer = play.tracer(&format!("--duration 100s -w {disk}/file"));
    let wrapper = ["unshare", "--mount", "sh", "-c", &script, "sh"];
    let mut tracer = Process::spawn(&mut wrapped(&wrapper, &tracer))?;
    tracer.await_tracing()?;
    play.perform(false)?;
    let (status, message) = (tracer.wait()?, tracer.stderr.text());
    ensure!(status.code() == Some(2) && message.contains("No space left"), "{status}: {message}");
    cut_short(play, &rescued)
}

fn rotation(play: &Play) -> Result<()> {
    let (newest, _) = record(play, "--max-size 64K")?;
    let parts = [format!("{newest}.1"), newest];
    let size = fs::metadata(&parts[0])?.len() + fs::metadata(&parts[1])?.len();
    ensure!((30_000..=65_536).contains(&size), "the parts hold {size} bytes");
    let (older, both) = (play.read(&parts[..1])?, play.read(&parts)?);
    ensure!((1..=both.count("ok")).contains(&older.count("ok")), "{}", older.summary);
    ensure!(both.count("ok") < 100 && both.count("failed") == 0, "{}", both.summary);
    let output = output_of(&[&*play.settings.svctrace.to_string_lossy(), "read", &parts[0]], "")?;
    ensure!(!String::from_utf8(output.stderr)?.contains("cut short"), "the older part is whole");
    Ok(())
}

/// A rotating recording carries on, after a kill too. Any other is moved aside.
fn restart(play: &Play) -> Result<()> {
    let file = play.stage.file("trace.pcapng");
    let lookups_in = |file: &str| anyhow::Ok(play.read(&[file.into()])?.count("ok"));
    let mut killed = play.start_tracer(&format!("-w {file} --max-size 10M"))?;
    play.perform(false)?;
    poll_until("both are in the file", || Ok(lookups_in(&file).is_ok_and(|count| count == 2)))?;
    killed.signal(Signal::SIGKILL)?;
    killed.wait()?;
    for due in [4, 6] {
        record(play, "--max-size 10M")?;
        ensure!(lookups_in(&file)? == due, "{due} lookups are due after the restart");
    }
    let (aside, (_, tracer)) = (format!("{file}.old1"), record(play, "")?);
    ensure!(tracer.stderr.text().contains(&aside), "{}", tracer.stderr.text());
    ensure!((lookups_in(&aside)?, lookups_in(&file)?) == (6, 2), "a recording was lost");
    Ok(())
}

/// Payloads and flows that nobody asked for stay out of the file.
fn privacy(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (_, dns), (_, app)) = (lab.pod(&node, "web"), lab.dns(&node), lab.app(&node));
    Case::healthy().works(web.curl(app.target())).works(web.dig(dns.target())).drill(move |play| {
        let by_address = format!("--host {}", app.address);
        for (options, has_payload, has_name) in [
            ("", false, true),
            ("--snaplen 1500", true, true),
            (&by_address, false, false),
            ("--dns-name nobody.*", false, false),
        ] {
            let (file, _) = record(play, options)?;
            ensure!(holds(&file, "User-Agent")? == has_payload, "the payload, with `{options}`");
            ensure!(
                holds(&file, "\x07cluster\x05local")? == has_name,
                "the name, with `{options}`"
            );
        }
        Ok(())
    })
}

fn failed_only(lab: &mut Lab) -> Case {
    let SharedBridge { web, dns, off, expect, .. } = shared_bridge(lab);
    Case::healthy()
        .attempt(web.dig_tcp(dns.target()), Works, Expect::unreported())
        .meanwhile(off)
        .attempt(web.dig(dns.target()), TimesOut, expect)
        .drill(|play| {
            let (file, mut tracer) = record(play, "--json --write-failed")?;
            let (live, kept) = (tracer.trace()?, play.read(&[file])?);
            ensure!(live.count("ok") == 1 && kept.flows.len() == 1, "{}", kept.summary);
            play.judge().whole(&kept)
        })
}

fn skewed_clock(play: &Play) -> Result<()> {
    play.round(false)?;
    let files = play.recordings(false);
    fs::write(&files[1], shifted(fs::read(&files[1])?, 187_250_000_000))?;
    let merged = play.read(&files)?;
    play.judge().whole(&merged)?;
    ensure!(merged.flows.len() == 3, "3 lookups make {} flows", merged.flows.len());
    let text = play.render(&files)?;
    ensure!(text.contains("187.25") || text.contains("187.24"), "no offset is stated: {text}");
    let mut command = Command::new("sh");
    let piped = format!("gzip < {} | \"$0\" read --json - {}", files[1], files[0]);
    let reversed =
        Process::spawn(command.args(["-c", &piped]).arg(&play.settings.svctrace))?.trace()?;
    ensure!(reversed.flows == merged.flows, "the order of the files matters");
    Ok(())
}

/// The recording as a node whose clock is ahead would have made it; see docs/recording.md.
fn shifted(mut file: Vec<u8>, nanos: u64) -> Vec<u8> {
    let mut rest = &mut file[..];
    while !rest.is_empty() {
        let word = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|byte| rest[at + byte]));
        let (kind, length) = (word(0), word(4));
        let halves = match kind {
            6 => Some((12, 16)),
            0x8053_5601 => Some((12, 8)),
            _ => None,
        };
        if let Some((high, low)) = halves {
            let time = (u64::from(word(high)) << 32 | u64::from(word(low))) + nanos;
            rest[high..high + 4].copy_from_slice(&((time >> 32) as u32).to_le_bytes());
            rest[low..low + 4].copy_from_slice(&(time as u32).to_le_bytes());
        }
        rest = &mut rest[length as usize..];
    }
    file
}
