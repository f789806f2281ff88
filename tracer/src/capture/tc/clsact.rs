//! tc filters for kernels without TCX, in the calling thread's namespace.
//!
//! A filter outlives a killed process, and a qdisc records no owner. So a filter's name says who
//! made it and whether svctrace made the qdisc: `svctrace:OWNER` or `svctrace:OWNER:qdisc`.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use aya::maps::{MapError, MapInfo};
use aya::programs::ProgramFd;

use crate::node::rtnetlink::{open, u32_at};
use crate::node::tc::{
    CLSACT, CLSACT_EGRESS, CLSACT_INGRESS, HEADER, TCA_BPF_NAME, clsact_devices, header,
};
use netlink::{Attributes, DUMP, Netlink, put, put_nested, put_string};

const CLSACT_HANDLE: u32 = 0xffff_0000;
const DIRECTIONS: [u32; 2] = [CLSACT_INGRESS, CLSACT_EGRESS];
/// Priority 1, all protocols.
const FIRST_FOR_ALL: u32 = 1 << 16 | (libc::ETH_P_ALL as u16).to_be() as u32;
const HANDLE_PREFIX: u32 = 0x5c00_0000;
const CREATE: u16 = (libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_FLAGS: u16 = 8;
const DIRECT_ACTION: u32 = 1;

/// One run's pair of filters on one device.
#[derive(Clone, Copy, PartialEq)]
pub struct Filters {
    device: u32,
    owner: u32,
    owns_qdisc: bool,
}

impl Filters {
    /// Fails, leaving nothing, beside an `ingress` qdisc or another kind of filter at priority 1.
    pub fn add(device: u32, owner: u32, programs: [&ProgramFd; 2]) -> io::Result<Self> {
        let mut netlink = open()?;
        let owns_qdisc = match netlink.request(libc::RTM_NEWQDISC, CREATE, &qdisc(device)) {
            Ok(_) => true,
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Err(_) if !clsact_devices(&mut netlink)?.contains(&device) => {
                return Err(io::Error::other("it has an ingress qdisc"));
            }
            // Whichever tracer leaves last removes a qdisc that one of them made.
            Err(_) => list(&mut netlink, device)?.iter().flatten().any(|other| other.owns_qdisc),
        };
        let filters = Self { device, owner, owns_qdisc };
        for (direction, program) in DIRECTIONS.into_iter().zip(programs) {
            let mut request = filters.request(direction);
            put_nested(&mut request, libc::TCA_OPTIONS, |options| {
                put(options, TCA_BPF_FD, &program.as_fd().as_raw_fd().to_ne_bytes());
                put_string(options, TCA_BPF_NAME, &filters.name());
                put(options, TCA_BPF_FLAGS, &DIRECT_ACTION.to_ne_bytes());
            });
            if let Err(error) = netlink.request(libc::RTM_NEWTFILTER, CREATE, &request) {
                filters.remove()?;
                return Err(error);
            }
        }
        Ok(filters)
    }

    pub fn remove(self) -> io::Result<()> {
        let mut netlink = open()?;
        for direction in DIRECTIONS {
            if let Err(error) = netlink.request(libc::RTM_DELTFILTER, 0, &self.request(direction)) {
                log::debug!("a tc filter on device {} was gone already: {error}", self.device);
            }
        }
        if self.owns_qdisc && list(&mut netlink, self.device)?.is_empty() {
            netlink.request(libc::RTM_DELQDISC, 0, &qdisc(self.device))?;
        }
        Ok(())
    }

    fn request(self, direction: u32) -> Vec<u8> {
        let handle = HANDLE_PREFIX | self.owner & 0xff_ffff;
        let mut request = header(self.device, handle, direction, FIRST_FOR_ALL);
        put_string(&mut request, libc::TCA_KIND, "bpf");
        request
    }

    fn name(self) -> String {
        format!("svctrace:{}{}", self.owner, if self.owns_qdisc { ":qdisc" } else { "" })
    }

    fn from_name(device: u32, name: &str) -> Option<Self> {
        let rest = name.strip_prefix("svctrace:")?;
        let owner = rest.trim_end_matches(":qdisc");
        Some(Self { device, owner: owner.parse().ok()?, owns_qdisc: owner != rest })
    }

    /// A map's id, unlike a process id, means the same in every container.
    fn is_abandoned(self) -> bool {
        matches!(MapInfo::from_id(self.owner), Err(MapError::SyscallError(error))
            if error.io_error.kind() == io::ErrorKind::NotFound)
    }
}

/// Removes what killed runs left behind.
pub fn remove_abandoned() -> io::Result<()> {
    let mut netlink = open()?;
    for device in clsact_devices(&mut netlink)? {
        let mut abandoned: Vec<Filters> =
            list(&mut netlink, device)?.into_iter().flatten().collect();
        abandoned.retain(|filters| filters.is_abandoned());
        abandoned.sort_by_key(|filters| filters.owner);
        abandoned.dedup();
        abandoned.into_iter().try_for_each(Filters::remove)?;
    }
    Ok(())
}

fn qdisc(device: u32) -> Vec<u8> {
    let mut request = header(device, CLSACT_HANDLE, CLSACT, 0);
    put_string(&mut request, libc::TCA_KIND, "clsact");
    request
}

/// Every filter on the device; `None` for other people's.
fn list(netlink: &mut Netlink, device: u32) -> io::Result<Vec<Option<Filters>>> {
    let mut found = Vec::new();
    for direction in DIRECTIONS {
        let dump = netlink.request(libc::RTM_GETTFILTER, DUMP, &header(device, 0, direction, 0))?;
        // A handle of 0 is only the heading of a priority.
        for filter in dump.iter().filter(|filter| u32_at(&filter.payload, 8) != 0) {
            let options = Attributes::after(HEADER, &filter.payload).nested(libc::TCA_OPTIONS);
            let name = options.string(TCA_BPF_NAME);
            found.push(name.and_then(|name| Filters::from_name(device, &name)));
        }
    }
    Ok(found)
}
