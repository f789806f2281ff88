//! Traces DNS and Service traffic on a Kubernetes node, and names the cause when it fails.

pub mod kube;
pub mod model;
pub mod node;
pub mod recording;
pub mod text;
