//! Looks through all traced namespaces for an address, or for the other end of a veth.

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use events::holding::{Holding, Sought};
use events::link::Link;
use netlink::{Attributes, put};

use super::{Namespaces, links, rtnetlink};

/// One look at every namespace serves the questions of this long.
const FRESH: Duration = Duration::from_millis(150);
/// Each pod may have an address such as its link-local gateway's.
const MOST_HOLDERS: usize = 16;
const HEADER: usize = 4;
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;

#[derive(Default)]
pub struct Census {
    taken: Option<Instant>,
    links: Vec<(u32, Vec<Link>)>,
}

impl Census {
    /// Their namespaces' names are left to the caller.
    pub fn holders(
        &mut self,
        all: &Namespaces,
        netns: u32,
        of: Sought,
    ) -> io::Result<Vec<Holding>> {
        if self.taken.is_none_or(|time| time.elapsed() > FRESH) {
            all.refresh();
            let read = |id| Some((id, all.enter(id, links::list).ok()?.ok()?));
            self.links = all.ids().into_iter().filter_map(read).collect();
            self.taken = Some(Instant::now());
        }
        let (_, own) =
            self.links.iter().find(|(id, _)| *id == netns).ok_or(io::ErrorKind::NotFound)?;
        let fits = |link: &Link| match of {
            Sought::Address(address) => link.addresses.iter().any(|net| net.addr() == address),
            Sought::Mac(mac) => link.mac == Some(mac),
            Sought::PeerOf(index) => link.peer.is_some_and(|(peer, _)| peer == index),
        };
        let mut found = Vec::new();
        for (id, links) in &self.links {
            for link in links.iter().filter(|link| fits(link)) {
                let peer = link.peer.and_then(|_| Some((link.index, number_of(all, *id, netns)?)));
                let port =
                    own.iter().find(|it| peer.is_some() && it.peer == peer).map(|it| it.index);
                if !matches!(of, Sought::PeerOf(index) if port != Some(index)) {
                    found.push(Holding {
                        netns: *id,
                        name: String::new(),
                        link: link.clone(),
                        port,
                    });
                }
            }
        }
        found.sort_by_key(|it| (it.netns != netns, it.port.is_none()));
        found.truncate(MOST_HOLDERS);
        Ok(found)
    }
}

/// The number by which the namespace `viewer` knows another. Asking assigns none.
fn number_of(all: &Namespaces, netns: u32, viewer: u32) -> Option<u32> {
    let (file, mut request) = (all.open(netns).ok()?, vec![0; HEADER]);
    put(&mut request, NETNSA_FD, &file.as_raw_fd().to_ne_bytes());
    let reply = all.enter(viewer, || rtnetlink::open()?.request(libc::RTM_GETNSID, 0, &request));
    Attributes::after(HEADER, &reply.ok()?.ok()?.pop()?.payload).u32(NETNSA_NSID)
}
