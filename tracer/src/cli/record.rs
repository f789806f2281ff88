//! `-w`: the options, and the recorder's part in a session.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::args::Output;
use crate::analysis::{Placement, Update};
use crate::model::Entry;
use crate::model::report::Verdict;
use crate::model::select::Selection;
use crate::model::trip::Role;
use crate::recording::{Keep, Membership, Recorder, RecorderOptions};

/// Short enough that a recording is never a second behind.
const HOLD: Duration = Duration::from_millis(600);

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Record")]
#[group(id = "record")]
pub struct Args {
    /// Write a pcapng recording; - is standard output
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
    /// Keep this many bytes of each packet, rather than its headers alone; DNS is kept whole
    #[arg(long, value_name = "BYTES", requires = "write")]
    pub snaplen: Option<usize>,
}

impl Args {
    pub fn takes_stdout(&self) -> bool {
        self.write.as_deref() == Some(Path::new("-"))
    }

    pub fn check(&self, output: &Output) -> Result<()> {
        if self.takes_stdout() {
            ensure!(!output.json, "--json and -w - both need standard output; give -w a file");
            ensure!(
                !std::io::stdout().is_terminal(),
                "-w - writes pcapng; pipe it, or give -w a file"
            );
        }
        Ok(())
    }

    /// With no selector every packet is kept: what looks healthy and dull on this node may be
    /// the far end of a flow that fails on another.
    pub fn create(&self, selection: &Selection) -> Result<Option<Recording>> {
        let Some(path) = &self.write else { return Ok(None) };
        let keep = if selection.is_default() { Keep::Everything } else { Keep::SelectedFlows };
        let options = RecorderOptions {
            keep,
            hold: HOLD,
            devices: Vec::new(),
            snaplen: self.snaplen,
            cap: None,
        };
        let recorder = Recorder::create(path, options).with_context(|| cannot_write(path))?;
        Ok(Some(Recording { recorder, path: path.clone() }))
    }
}

pub struct Recording {
    recorder: Recorder,
    path: PathBuf,
}

impl Recording {
    pub fn takes_stdout(&self) -> bool {
        self.path == Path::new("-")
    }

    pub fn push(&mut self, entry: Entry, placement: Option<Placement>) -> Result<()> {
        let membership = placement.map(|Placement { flow, role, selected }| Membership {
            flow: flow.0,
            is_reply: role == Role::Reply,
            selected,
        });
        self.recorder.push(entry, membership).with_context(|| cannot_write(&self.path))
    }

    pub fn take(&mut self, update: &Update) -> Result<()> {
        if let Update::Early(report) | Update::Final(report) = update
            && let Some(finding) = report.findings.first()
        {
            let text =
                format!("{}, {}: {}", finding.cause, finding.certainty.name(), finding.summary);
            let noted = self.recorder.annotate(report.id.0, &text, report.culprit.clone());
            noted.with_context(|| cannot_write(&self.path))?;
        }
        match update {
            Update::Early(_) => Ok(()),
            Update::Final(report) => {
                self.recorder.close(report.id.0, true, report.verdict == Verdict::Failed)
            }
            Update::Unselected(id) => self.recorder.close(id.0, false, false),
        }
        .with_context(|| cannot_write(&self.path))
    }

    pub fn finish(self) -> Result<()> {
        self.recorder.finish().map(drop).with_context(|| cannot_write(&self.path))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the recording {}", path.display())
}
