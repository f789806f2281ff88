//! The facts that `node` reads, checked against namespaces that `ip` sets up. Needs root.

mod devices;
mod namespaces;
mod program;
mod routing;
mod sandbox;
mod sockets;
mod tc;
