//! Traces DNS and Service traffic on a Kubernetes node, and names the cause when it fails.
//!
//! Data flows one way: [`capture`], [`node`] and [`kube`], or [`recording`], make one stream;
//! [`analysis`] turns it into reports with [`flow`] and [`diagnose`]; [`view`] prints them.

pub mod analysis;
pub mod capture;
pub mod cli;
pub mod diagnose;
pub mod doctor;
pub mod flow;
pub mod kube;
pub mod model;
pub mod node;
pub mod probe;
pub mod recording;
pub mod remote;
pub mod text;
pub mod view;
