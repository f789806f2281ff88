//! Plain data shared by every stage: what was observed, what is known, and what was concluded.
//!
//! Everything reachable from [`Record`] is stored in recordings by field and variant name.
//! Never rename one, and give a new field a default.

pub mod blind_spot;
pub mod cluster;
pub mod entrance;
pub mod fact;
pub mod flow;
pub mod link;
pub mod observation;
pub mod packet;
pub mod report;
pub mod rule;
pub mod select;
pub mod socket;
pub mod stream;
pub mod trip;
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
