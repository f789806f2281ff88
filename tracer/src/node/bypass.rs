//! Things that change or hide traffic where no probe looks.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use netlink_sys::protocols::NETLINK_XFRM;

use super::modules::is_in_kernel;
use super::processes::HOST_ROOT;
use super::{Namespaces, links, programs};
use events::blind_spot::{BlindSpot, Hidden};
use events::stream::Coverage;
use netlink::{Attributes, Netlink};

// From linux/xfrm.h.
const XFRM_MSG_GETSADINFO: u16 = 0x23;
const XFRMA_SAD_CNT: u16 = 1;

/// The programs on the root cgroup that may change the address in any socket's calls.
pub fn socket_programs() -> Vec<String> {
    let folders = [HOST_ROOT, ""].into_iter().flat_map(|root| {
        ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/run/cilium/cgroupv2", "/run/calico/cgroup"]
            .map(|folder| format!("{root}{folder}"))
    });
    let attached =
        folders.filter_map(|path| programs::on_sockets(File::open(path).ok()?.as_fd()).ok());
    let mut ids: Vec<u32> = attached.flatten().collect();
    ids.sort_unstable();
    ids.dedup();
    ids.into_iter().map(|id| programs::name(id).unwrap_or(format!("program {id}"))).collect()
}

/// How many IPsec security associations the calling thread's namespace has.
pub fn ipsec_associations() -> io::Result<u32> {
    // Nobody can have made one without this module.
    if !is_in_kernel("xfrm_user") {
        return Ok(0);
    }
    let reply = Netlink::open(NETLINK_XFRM)?.request(XFRM_MSG_GETSADINFO, 0, &[0; 4])?;
    Ok(reply.iter().find_map(|m| Attributes::after(4, &m.payload).u32(XFRMA_SAD_CNT)).unwrap_or(0))
}

/// Everything in these namespaces that hides part of a packet's way. What cannot be read is left out.
pub fn blind_spots(namespaces: &Namespaces, coverage: &Coverage) -> Vec<BlindSpot> {
    let mut spots = Vec::new();
    for netns in namespaces.ids() {
        let links = namespaces.enter(netns, links::list).flatten().unwrap_or_default();
        spots.extend(BlindSpot::among(netns, &links));
        if namespaces.enter(netns, ipsec_associations).flatten().is_ok_and(|count| count > 0) {
            spots.push(BlindSpot { kind: Hidden::Ipsec, netns, names: Vec::new() });
        }
    }
    let names = socket_programs();
    if !names.is_empty() {
        spots.push(BlindSpot { kind: Hidden::SocketLoadBalancing, netns: 0, names });
    }
    spots.retain(|spot| spot.kind.remains_with(coverage));
    spots
}
