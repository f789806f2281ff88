//! `svctrace cluster --incidents`, at both ends. Each file travels behind its length, and a length of 0 ends them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cli::args::{Output, Select};
use crate::cli::signals::Stop;
use crate::cli::{Outcome, read, record, say};
use crate::node::HOST_ROOT;
use crate::remote::{Fleet, News, Orders};
use crate::watch::incident_files;

const MOST_OF_A_NODE: u64 = 4 << 30;

/// `folder` is the node's.
pub fn send(folder: &str) -> Result<()> {
    let path = Path::new(HOST_ROOT).join(folder.trim_start_matches('/'));
    let files = incident_files(&path)
        .with_context(|| format!("cannot read {folder}; does `svctrace watch` run there?"))?;
    let mut out = io::stdout().lock();
    for (_, mut file) in files {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        out.write_all(&[&(bytes.len() as u64).to_be_bytes(), &bytes[..]].concat())?;
    }
    out.write_all(&0u64.to_be_bytes())?;
    Ok(out.flush()?)
}

fn receive(stream: impl Read, name: impl Fn(usize) -> PathBuf) -> io::Result<Vec<PathBuf>> {
    let (mut stream, mut files) = (stream.take(MOST_OF_A_NODE), Vec::new());
    loop {
        let mut length = [0; 8];
        stream.read_exact(&mut length)?;
        let length @ 1.. = u64::from_be_bytes(length) else { return Ok(files) };
        let path = files.push_mut(name(files.len()));
        io::copy(&mut (&mut stream).take(length), &mut File::create(path)?)?;
    }
}

pub fn run(
    orders: Orders,
    select: &Select,
    output: Output,
    record: &record::Args,
) -> Result<Outcome> {
    let stop = Stop::listen(|| (), "the tracer pods will end by themselves")?;
    let (names, folder) =
        (orders.nodes.clone(), tempfile::tempdir().context("cannot make a temporary folder")?);
    let (path, (tell, received)) = (folder.path().to_owned(), channel());
    let fleet = Fleet::launch(orders, move |id, _, stream| {
        let (path, tell) = (path.clone(), tell.clone());
        std::thread::spawn(move || {
            tell.send((id, receive(stream, |number| path.join(format!("{}-{number}", id.0)))))
        });
    })?;
    let name = |id: events::NodeId| {
        if output.judging.redact { "a node" } else { &names[usize::from(id.0)] }
    };
    loop {
        match fleet.news.recv_timeout(Duration::from_millis(100)) {
            Ok(News::Ended(id, Some(why))) => say(format_args!("warning: {}: {why}", name(id))),
            Ok(News::Warning(text)) => say(format_args!("warning: {text}")),
            Err(RecvTimeoutError::Disconnected) => break,
            _ if stop.is_asked() => fleet.stop(),
            _ => {}
        }
    }
    drop(fleet);
    let whole: Vec<_> = received.iter().filter_map(|(_, files)| files.ok()).collect();
    let (is_complete, files) = (whole.len() == names.len(), whole.concat());
    ensure!(!whole.is_empty(), "no node's incidents could be fetched");
    let outcome = match files[..] {
        [] => {
            say("The nodes have kept no incident.");
            Outcome::NoFailure
        }
        _ => read::replay(&files, select, output, record, Vec::new(), None)?,
    };
    Ok(match outcome {
        Outcome::NoFailure if !is_complete => {
            Outcome::Inconclusive("some nodes' incidents could not be fetched")
        }
        other => other,
    })
}
