//! The few things that capturing needs and no crate offers safely.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use aya::programs::ProgramId;

use super::abi::{Layout, ModuleLayout, Settings};

// SAFETY: bytemuck's derive has checked that these are plain integers without padding.
unsafe impl aya::Pod for Layout {}
// SAFETY: as above.
unsafe impl aya::Pod for ModuleLayout {}
// SAFETY: as above.
unsafe impl aya::Pod for Settings {}

pub fn program_id(id: u32) -> ProgramId {
    // SAFETY: the id is only passed to the kernel, which answers a stale one with an error.
    unsafe { ProgramId::new(id) }
}

/// The calling thread's network namespace, by a number that is never reused. From Linux 5.14.
pub fn namespace_cookie() -> io::Result<u64> {
    let socket = UnixDatagram::unbound()?;
    let (mut cookie, mut length) = (0u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: `cookie` is writable for the `length` given.
    let result = unsafe {
        let into = (&raw mut cookie).cast();
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_NETNS_COOKIE,
            into,
            &mut length,
        )
    };
    if result == 0 { Ok(cookie) } else { Err(io::Error::last_os_error()) }
}
