//! Facts about this node, from netlink, /proc and /sys.

pub mod netlink;
