//! A scenario told as a story: health, the fault, its diagnosis, the fix, and health again.

use anyhow::{Context, Result};

use crate::case::Act;
use crate::client::Symptom;
use crate::play::Play;
use crate::stage::Process;
use crate::tracer::UNTIL_INPUT_ENDS;

pub fn tell(play: &Play) -> Result<()> {
    play.stage.apply(&play.lab.build()).context("cannot build the cluster")?;
    println!("== A throwaway cluster, made of network namespaces");
    for node in &play.lab.nodes {
        println!("{:<14}{}", node.netns, node.address);
        for pod in play.lab.pods.iter().filter(|pod| pod.node == node.index) {
            println!("  {:<12}{} on {}", pod.netns, pod.address, pod.veth);
        }
    }

    println!("\n== While it is healthy");
    trace(play, true)?;

    println!("\n== After the fault is put in");
    play.case.fault.iter().try_for_each(|fault| play.stage.apply(fault))?;
    let recordings = trace(play, false)?;

    println!("\n== The fix");
    let commands = play.mend(Some(&play.read(&recordings)?))?;
    commands.iter().for_each(|command| println!("$ {command}"));
    if commands.is_empty() {
        println!("The lab undoes the fault, as the finding advises.");
    }

    println!("\n== Healthy again");
    trace(play, true).map(drop)
}

/// Runs the clients under a tracer on each node, shows what a user would see, and returns the
/// recordings.
fn trace(play: &Play, healthy: bool) -> Result<Vec<String>> {
    let (fences, recordings) = (play.fences(), play.recordings(healthy));
    let timeout = format!("--timeout={}s", if healthy { 5 } else { play.timeout() });
    let mut tracers = Vec::new();
    for (fence, recording) in fences.iter().zip(&recordings) {
        let _ = std::fs::remove_file(recording);
        let mut command = fence.command(&play.settings.svctrace);
        command.args(&play.case.options).args([&timeout, "-w", recording]).args(UNTIL_INPUT_ENDS);
        let tracer = Process::spawn(&mut command)?;
        tracer.await_tracing()?;
        tracers.push(tracer);
    }
    for act in &play.case.script {
        match act {
            Act::Try(attempt) => {
                let symptom = if healthy { Symptom::Works } else { attempt.symptom };
                play.attempt(&attempt.client, symptom, healthy)?;
                let client = &attempt.client;
                println!("{}$ {}    # {}", client.from.netns, client.description, words(symptom));
            }
            Act::Change(_) if healthy => {}
            Act::Change(step) => play.stage.apply(step)?,
        }
    }
    tracers.iter_mut().try_for_each(|tracer| {
        tracer.close_input();
        tracer.wait().map(drop)
    })?;
    match &tracers[..] {
        [only] => print!("$ svctrace trace\n{}{}", only.stderr.text(), only.stdout.text()),
        _ => print!("$ svctrace read node1.pcapng node2.pcapng\n{}", play.render(&recordings)?),
    }
    Ok(recordings)
}

fn words(symptom: Symptom) -> &'static str {
    match symptom {
        Symptom::Works => "works",
        Symptom::Slow => "works, after a delay",
        Symptom::TimesOut => "times out",
        Symptom::Refused => "connection refused",
        Symptom::Unreachable => "unreachable",
        Symptom::NoPort => "it finds no source port",
        Symptom::Reset => "connection reset",
        Symptom::WrongSource => "reply from an unexpected source",
        Symptom::ServerError => "the server answers with an error",
    }
}
