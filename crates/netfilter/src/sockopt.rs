//! The socket options that no crate wraps.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;

/// Passes `buffer` to the kernel, which may read it and then overwrites it.
pub fn get(socket: impl AsFd, level: i32, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    let mut len = libc::socklen_t::try_from(buffer.len()).map_err(io::Error::other)?;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel touches at most `len` bytes of `buffer`, and both outlive the call.
    let status =
        unsafe { libc::getsockopt(fd, level, option, buffer.as_mut_ptr().cast(), &mut len) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A number for this thread's namespace that, unlike its inode, is never used again. Linux 5.14.
pub fn namespace_cookie() -> Option<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let mut cookie = [0; 8];
    get(UnixDatagram::unbound().ok()?, libc::SOL_SOCKET, SO_NETNS_COOKIE, &mut cookie).ok()?;
    Some(u64::from_ne_bytes(cookie))
}
