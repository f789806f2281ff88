//! The causes, a file for each family.

mod general;

use super::cause::{Cause, Family};

/// The most specific first: a cause may rely on the earlier ones having been ruled out.
pub const IN_ORDER: &[&Cause] =
    &[&general::LATE_REPLY, &general::PACKET_DROPPED, &general::REFUSED, &general::NO_REPLY];

pub const FAMILIES: &[Family] = &[Family { name: "Anything else", causes: IN_ORDER }];

/// What every family uses.
mod prelude {
    pub(super) use crate::diagnose::case::{Case, ask, list, on_device, outer};
    pub use crate::diagnose::cause::{Cause, Draft};
    pub use crate::model::flow::Symptom;
    pub use crate::model::link::Link;
    pub use crate::model::trip::{Place, Role, Sighting, Trip};
    pub use crate::model::{Event, Packet, Protocol};
    pub use crate::text::shell_word;
}
