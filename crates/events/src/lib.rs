//! The stream: what probes observed and what was read of a node, and its form in pcapng files.
//!
//! Everything that [`Record`] reaches is a wire type, stored under its serde name. A Rust name
//! that changes keeps the old one in `#[serde(rename)]`, and a new field has a default.

pub mod blind_spot;
pub mod cluster;
pub mod datapath;
pub mod entrance;
pub mod fact;
pub mod filter;
pub mod holding;
pub mod incident;
pub mod kernel;
pub mod link;
pub mod observation;
pub mod packet;
pub mod recording;
pub mod redact;
pub mod rule;
pub mod select;
pub mod snapshot;
pub mod socket;
pub mod stream;
pub mod talk;
pub mod text;
pub mod tuple;

pub use fact::{Answer, Fact, Query};
pub use observation::{Device, Event, Observation};
pub use packet::Packet;
pub use stream::{Entry, NodeId, Record, Start, Timestamp};
pub use tuple::{Protocol, Tuple};

/// Lets serde leave out a field that has its default value.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
