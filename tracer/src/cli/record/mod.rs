//! `-w` and its options.

mod recording;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

pub use self::recording::{Recording, finding_comment};
use super::args::Output;
use super::{report, say};
use engine::DEFAULT_TIMEOUT;
use events::recording::{
    Existing, Keep, Moved, RecorderOptions, SMALLEST_CAP, check_creatable, is_same_file,
    is_same_output, older_part,
};
use events::select::Selection;

const STDOUT: &str = "-";

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Record")]
#[group(id = "record")]
pub struct Args {
    /// Write a pcapng recording; - is standard output
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
    /// Keep this many bytes of each packet, rather than its headers alone; DNS is kept whole
    #[arg(long, value_name = "BYTES", requires = "write")]
    snaplen: Option<usize>,
    #[arg(short = 's', hide = true, conflicts_with = "snaplen", value_parser = super::habits::snaplen)]
    tcpdump_snaplen: Option<usize>,
    /// Record only the flows that failed or were degraded
    #[arg(long, requires = "write")]
    pub write_failed: bool,
    /// Rotate between FILE and FILE.1, which together stay within this size, such as 50M
    #[arg(long, value_name = "SIZE", requires = "write", value_parser = size)]
    pub max_size: Option<u64>,
    /// Replace FILE if it exists, rather than move it aside
    #[arg(long, requires = "write")]
    pub overwrite: bool,
}

pub fn tell_of_move(Moved { from, to }: &Moved) {
    say(format_args!("{} existed already, and is now {}.", from.display(), to.display()));
}

/// K, M and G are powers of 1024.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    bytes.filter(|&bytes| bytes >= SMALLEST_CAP).ok_or("give a size of 64K or more, such as 50M")
}

impl Args {
    pub fn snaplen(&self) -> Option<usize> {
        self.snaplen.or(self.tcpdump_snaplen).filter(|_| self.write.is_some())
    }

    pub fn takes_stdout(&self) -> bool {
        self.write.as_deref().is_some_and(|path| is_same_output(path, STDOUT.as_ref()))
    }

    /// Refuses outputs that cannot be written or would spoil each other, before any of them is touched.
    pub fn check(&self, output: &Output) -> Result<()> {
        if self.takes_stdout() {
            ensure!(!output.json, "--json and -w - both need standard output; give -w a file");
            ensure!(
                !output.markdown,
                "--markdown and -w - both need standard output; give -w a file"
            );
            ensure!(self.max_size.is_none(), "--max-size cannot rotate standard output");
            ensure!(
                !std::io::stdout().is_terminal(),
                "-w - writes pcapng; pipe it, or give -w a file"
            );
        }
        if let Some(page) = &output.html {
            ensure!(
                !is_same_output(page, STDOUT.as_ref()),
                "standard output has the results; give --html a file of its own"
            );
            ensure!(
                !self.files().any(|file| is_same_output(&file, page)),
                "-w and --html name the same file, {}",
                page.display()
            );
            report::check(page)?;
        }
        if let Some(path) = &self.write {
            check_creatable(path, self.existing())
                .with_context(|| recording::cannot_write(path))?;
        }
        Ok(())
    }

    pub fn check_against(&self, inputs: &[PathBuf], output: &Output) -> Result<()> {
        for written in self.files().chain(output.html.clone()).chain([STDOUT.into()]) {
            if let Some(input) = inputs.iter().find(|input| is_same_file(input, &written)) {
                bail!("{} is an input, and would be overwritten; write elsewhere", input.display());
            }
        }
        self.check(output)
    }

    fn existing(&self) -> Existing {
        if self.overwrite { Existing::Overwrite } else { Existing::MoveAside }
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        let older = self.write.as_deref().filter(|_| self.max_size.is_some()).map(older_part);
        self.write.clone().into_iter().chain(older)
    }

    /// For a live stream, whose packets the capture has cut already.
    pub fn create(&self, selection: &Selection, output: &Output) -> Result<Option<Recording>> {
        let timeout = output.judging.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let options = RecorderOptions::live(self.keep(selection, output), timeout);
        self.open(
            RecorderOptions { carries_on: Some(selection.clone()), ..options },
            selection,
            output,
        )
    }

    /// For a replay, in which packets can wait for their verdict.
    pub fn create_subset(
        &self,
        selection: &Selection,
        output: &Output,
        devices: Vec<String>,
    ) -> Result<Option<Recording>> {
        let timeout = output.judging.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let keep = if output.failed { Keep::FailedFlows } else { self.keep(selection, output) };
        let snaplen = Some(self.snaplen().unwrap_or(0));
        let options =
            RecorderOptions { devices, snaplen, ..RecorderOptions::replay(keep, timeout) };
        self.open(options, selection, output)
    }

    /// With no selector every packet is kept: what looks healthy and dull on this node may be
    /// the far end of a flow that fails on another.
    fn keep(&self, selection: &Selection, output: &Output) -> Keep {
        match (self.write_failed, selection.is_default() && !output.narrows()) {
            (true, _) => Keep::FailedFlows,
            (false, true) => Keep::Everything,
            (false, false) => Keep::SelectedFlows,
        }
    }

    fn open(
        &self,
        options: RecorderOptions,
        selection: &Selection,
        output: &Output,
    ) -> Result<Option<Recording>> {
        let options = RecorderOptions { cap: self.max_size, existing: self.existing(), ..options };
        self.write
            .as_ref()
            .map(|path| Recording::create(path, options, selection, output))
            .transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_are_taken_as_people_write_them() {
        assert_eq!(["50M", "50mb", "50 MiB", "51200k"].map(size), [Ok(50 << 20); 4]);
        assert_eq!(size("1.5G"), Ok(3 << 29));
        assert!(["", "50", "63K", "-1G", "inf", "5 parsecs"].map(size).iter().all(Result::is_err));
    }
}
