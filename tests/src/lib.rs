//! The lab: network namespaces wired as Kubernetes nodes and pods, and the faults staged in them.
//!
//! A scenario is a pure function that fills in a [`plan::Lab`] and returns a [`case::Case`].
//! [`stage`] carries the plan out, [`play`] runs clients under the tracer, and [`judge`] compares
//! the tracer's JSON with the case. The lab shares no code with the tracer.

pub mod bench;
pub mod case;
pub mod client;
pub mod demo;
pub mod feature;
pub mod inject;
pub mod judge;
mod moods;
pub mod plan;
pub mod play;
pub mod runner;
pub mod scenario;
pub mod scenarios;
pub mod server;
pub mod stage;
pub mod tracer;
