//! Observations to flows, and how each flow fared. No facts and no wall clock are used here.

mod compact;
mod dns;
pub mod fragments;
mod index;
pub mod flow;
mod purpose;
pub mod trip;
mod lookalikes;
mod selection;
mod tracker;
mod trips;

pub use purpose::Purpose;
pub use selection::Selector;
pub use tracker::{Placed, Tracker};
