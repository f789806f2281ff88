//! Observations to flows, and how each flow fared. No facts and no wall clock are used here.

mod compact;
mod dns;
mod index;
pub mod judge;
pub mod reply;
mod rivals;
mod selection;
mod tracker;
mod trips;

pub use selection::Selector;
pub use tracker::{Placed, Tracker};
