//! What every output of a run is to its session.

use anyhow::Result;
use engine::{Placement, Update};
use events::Entry;

use crate::view::Summary;

pub trait Sink {
    /// Takes each entry of the stream, after the analysis has.
    fn entry(&mut self, entry: &Entry, placement: Option<Placement>) -> Result<()>;

    fn update(&mut self, update: &Update) -> Result<()>;

    fn warn(&mut self, _warning: &str) {}

    /// A probe has come or gone since the start.
    fn coverage(&mut self, _: &events::stream::Coverage) {}

    /// They are costly, and are made only while some sink wants them.
    fn wants_healthy_timelines(&self) -> bool {
        false
    }

    fn finish(self: Box<Self>, summary: &Summary) -> Result<()>;
}
