//! Traces DNS and Service traffic on a Kubernetes node, and names the cause when it fails.
//!
//! `capture`, `node` and `kube`, or a recording, make one stream. The engine turns it into reports,
//! and `view` prints them. Only the binary and the fuzzer use this library.

mod capture;
mod cli;
mod diff;
mod doctor;
mod kube;
mod node;
mod probe;
mod remote;
mod view;
mod watch;

pub use cli::main;
pub use view::in_every_view;
