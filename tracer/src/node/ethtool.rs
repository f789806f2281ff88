//! A device's driver and offloads, in the calling thread's namespace.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use events::link::Offload;
use events::text::c_string;

// From linux/ethtool.h. Every structure used here is a run of 32-bit words.
const GDRVINFO: u32 = 0x03;
const GSTRINGS: u32 = 0x1b;
const GSSET_INFO: u32 = 0x37;
const GFEATURES: u32 = 0x3a;
const FEATURE_NAMES: u32 = 4;
const DRVINFO_WORDS: usize = 49;
const NAME_WORDS: usize = 8;

pub fn offload(device: u32) -> io::Result<Offload> {
    let mut device = Device::open(device)?;
    let mut checksum_features = device.active_features()?;
    checksum_features.retain(|name| name.contains("checksum") || name.contains("csum"));
    Ok(Offload { driver: device.driver(), checksum_features })
}

pub fn active_features(device: u32) -> io::Result<Vec<String>> {
    Device::open(device)?.active_features()
}

struct Device {
    socket: OwnedFd,
    request: libc::ifreq,
}

impl Device {
    fn open(index: u32) -> io::Result<Self> {
        let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_ifindex: index.cast_signed() };
        let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru };
        // SAFETY: SIOCGIFNAME reads the index and writes the name, both within `request`.
        Errno::result(unsafe {
            libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFNAME as _, &raw mut request)
        })?;
        Ok(Self { socket, request })
    }

    /// Runs the command that `header` begins, and gives the `reply_words` after the header.
    ///
    /// # Safety
    /// The kernel's reply to this command must fit.
    unsafe fn ask(&mut self, header: &[u32], reply_words: usize) -> io::Result<Vec<u32>> {
        let mut words = header.to_vec();
        words.resize(header.len() + reply_words, 0);
        self.request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: `words` outlives the call, and the caller vouches for its size.
        Errno::result(unsafe {
            libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut self.request)
        })?;
        Ok(words.split_off(header.len()))
    }

    /// Empty for a device that names none, such as the loopback.
    fn driver(&mut self) -> String {
        // SAFETY: `ethtool_drvinfo` is DRVINFO_WORDS long.
        let info = unsafe { self.ask(&[GDRVINFO], DRVINFO_WORDS) };
        info.map(|words| name(&words[..NAME_WORDS])).unwrap_or_default()
    }

    fn active_features(&mut self) -> io::Result<Vec<String>> {
        let [first, second] = bytemuck::cast(1u64 << FEATURE_NAMES);
        // SAFETY: the reply is one word for each bit in the mask.
        let count = unsafe { self.ask(&[GSSET_INFO, 0, first, second], 1) }?[0];
        // SAFETY: the reply is `count` names, and that number is fixed when the kernel is built.
        let names =
            unsafe { self.ask(&[GSTRINGS, FEATURE_NAMES, count], count as usize * NAME_WORDS) }?;
        let blocks = count.div_ceil(32);
        // SAFETY: the reply is at most `blocks` blocks of four words. The third is `active`.
        let states = unsafe { self.ask(&[GFEATURES, blocks], blocks as usize * 4) }?;
        let is_active = |bit: usize| states[bit / 32 * 4 + 2] & (1 << (bit % 32)) != 0;
        let active = names.chunks(NAME_WORDS).enumerate().filter(|&(bit, _)| is_active(bit));
        Ok(active.map(|(_, words)| name(words)).collect())
    }
}

fn name(words: &[u32]) -> String {
    c_string(bytemuck::cast_slice(words)).into_owned()
}
