//! Loads real rulesets with nft and both kinds of iptables, each test in a network namespace of
//! its own, and checks what is read back. Needs root.

mod firewalls;
mod kernel_account;
mod kube_proxy;
mod lab;
mod scale;
mod wording;
