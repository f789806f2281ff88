//! The system calls that have no safe wrapper. All of them only read.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

nix::ioctl_none!(namespace_type, 0xb7, 3);

/// `file` must be a namespace of some kind.
pub fn is_network_namespace(file: &File) -> bool {
    // SAFETY: NS_GET_NSTYPE takes no argument, and the descriptor is open.
    unsafe { namespace_type(file.as_raw_fd()) == Ok(libc::CLONE_NEWNET) }
}
