//! The system calls that have no safe wrapper. None of them changes the node.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

nix::ioctl_none!(namespace_type, 0xb7, 3);

/// `file` must be a namespace of some kind.
pub fn is_network_namespace(file: &File) -> bool {
    // SAFETY: NS_GET_NSTYPE takes no argument, and the descriptor is open.
    unsafe { namespace_type(file.as_raw_fd()) == Ok(libc::CLONE_NEWNET) }
}

/// For a static binary, which would otherwise load the machine's plugins to look a name up, and
/// crash on those of another C library. Call it before any thread starts.
pub fn avoid_name_service_plugins() {
    #[cfg(target_env = "gnu")]
    for (database, sources) in
        [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                sources: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: both are C strings that live forever, as <nss.h> declares the function to take.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}
