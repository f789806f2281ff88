//! Standard output's part in a session.

use std::io::{self, BufWriter, Stdout, Write};

use anyhow::Result;
use engine::{Placement, Update};
use events::{Entry, Record, Start};

use super::args::Output;
use super::sink::Sink;
use super::unless_unread;
use crate::view::terminal::Page;
use crate::view::{Json, Markdown, Summary, Terminal, View};

pub struct Printer {
    view: Box<dyn View>,
    out: BufWriter<Stdout>,
    /// Its reader has gone.
    pub is_unread: bool,
    shows_timelines: bool,
    pub shows_flows: bool,
    /// How many more nodes that start in the stream were named at the beginning.
    announced: usize,
}

impl Printer {
    pub fn begin(output: &Output, nodes: &[Start]) -> Result<Self> {
        let mut printer = Self {
            view: match output.json {
                true => Box::new(Json { hide_healthy: output.failed }),
                false if output.markdown => Box::new(Markdown::default()),
                false => {
                    Box::new(Terminal::new(Page::of_stdout(), output.timelines, output.failed))
                }
            },
            out: BufWriter::with_capacity(1 << 16, io::stdout()),
            is_unread: false,
            shows_timelines: (output.json || output.timelines)
                && !output.failed
                && !output.is_summary_only,
            shows_flows: !output.is_summary_only,
            announced: nodes.len(),
        };
        printer.show(|view, out| view.begin(out, nodes))?;
        Ok(printer)
    }

    pub fn has_unflushed(&self) -> bool {
        !self.out.buffer().is_empty()
    }

    pub fn show(
        &mut self,
        write: impl FnOnce(&mut dyn View, &mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        if self.is_unread {
            return Ok(());
        }
        let written = write(self.view.as_mut(), &mut self.out);
        self.is_unread = written.is_err();
        unless_unread(written)
    }
}

impl Sink for Printer {
    fn entry(&mut self, entry: &Entry, _: Option<Placement>) -> Result<()> {
        let Record::Start(start) = &entry.record else { return Ok(()) };
        match self.announced.checked_sub(1) {
            Some(left) => self.announced = left,
            None => self.show(|view, out| view.add_node(out, start))?,
        }
        Ok(())
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        if !self.shows_flows {
            return Ok(());
        }
        self.show(|view, out| match update {
            Update::Early(report) => view.early(out, report),
            Update::Waiting(report) => view.waiting(out, report),
            Update::Final(report) => view.flow(out, report),
            Update::Diagnosed(_)
            | Update::Shelved { .. }
            | Update::Witness(_)
            | Update::Linked(_) => Ok(()),
            Update::Unselected(id) => {
                view.withdraw(*id);
                Ok(())
            }
        })
    }

    fn wants_healthy_timelines(&self) -> bool {
        self.shows_timelines
    }

    fn finish(mut self: Box<Self>, summary: &Summary) -> Result<()> {
        self.show(|view, out| view.end(out, summary).and_then(|()| out.flush()))
    }
}
