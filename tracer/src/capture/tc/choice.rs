//! Which devices get tc programs.

use events::kernel::LinkKind;
use events::link::Link;

const FEW_VETHS: usize = 8;

/// The most useful first. A pod's one device is left out, since its node has the other end.
pub fn among(links: &[Link], all: bool) -> Vec<&Link> {
    let carries_packets =
        |link: &&Link| link.up && !matches!(link.kind, LinkKind::Loopback | LinkKind::Dummy);
    let (pod_ends, mut devices): (Vec<_>, Vec<_>) =
        links.iter().filter(carries_packets).partition(|link| link.leads_to_pod());
    if !all && pod_ends.len() > FEW_VETHS {
        return devices;
    }
    devices.extend(pod_ends);
    match devices[..] {
        [only] if only.is_virtual_pair() && !all => Vec::new(),
        _ => devices,
    }
}
