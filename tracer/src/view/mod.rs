//! Reports to text: the terminal, JSON, Markdown and HTML.

mod clock;
pub mod diff;
pub mod doctor;
mod doubts;
mod every;
pub mod html;
pub mod json;
pub mod latency;
mod markdown;
pub mod matrix;
mod search_path;
mod status;
mod summary;
mod tallies;
pub mod terminal;
pub mod time;

use std::io::{self, Write};

pub use every::in_every_view;
pub use json::Json;
pub use markdown::Markdown;
pub use status::StatusLine;
pub use summary::{Counts, Inconclusive, Summary};
pub use terminal::Terminal;

use engine::FlowId;
use engine::report::Report;
use events::Start;

/// A form in which results are written as they come.
pub trait View {
    /// Comes first, with the nodes that are known by then.
    fn begin(&mut self, out: &mut dyn Write, nodes: &[Start]) -> io::Result<()>;

    fn add_node(&mut self, out: &mut dyn Write, node: &Start) -> io::Result<()>;

    /// The flow has failed so far, and its final report is still to come.
    fn early(&mut self, out: &mut dyn Write, report: &Report) -> io::Result<()>;

    /// The flow's answer is overdue, and its final report is still to come.
    fn waiting(&mut self, out: &mut dyn Write, report: &Report) -> io::Result<()>;

    /// The flow will have no final report after all.
    fn withdraw(&mut self, _: FlowId) {}

    fn flow(&mut self, out: &mut dyn Write, report: &Report) -> io::Result<()>;

    fn end(&mut self, out: &mut dyn Write, summary: &Summary) -> io::Result<()>;
}

/// Such as "1 flow" or "2 flows".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
