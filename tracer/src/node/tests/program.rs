//! A two-instruction tc program with BTF, made by hand so that it can have any name.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use bytemuck::cast_slice;
use nix::errno::Errno;

const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const BTF_LOAD: u32 = 18;
const SCHED_CLS: u32 = 3;
const TCX_INGRESS: u32 = 46;

/// `fields` are the offsets and values of the members of `bpf_attr` that are not zero.
fn bpf(command: u32, fields: &[(usize, &[u8])]) -> nix::Result<i32> {
    let mut request = [0u8; 128];
    for (offset, value) in fields {
        request[*offset..][..value.len()].copy_from_slice(value);
    }
    // SAFETY: these commands only read through their pointers, which the kernel checks.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut request, request.len()) };
    Errno::result(result).map(|value| value as i32)
}

fn load(command: u32, fields: &[(usize, &[u8])]) -> OwnedFd {
    // SAFETY: both commands that load return a new descriptor.
    unsafe { OwnedFd::from_raw_fd(bpf(command, fields).unwrap()) }
}

fn at<T>(buffer: &[T]) -> [u8; 8] {
    (buffer.as_ptr().expose_provenance() as u64).to_ne_bytes()
}

/// Appends it to the device's TCX ingress. Fails on a kernel that has no TCX.
pub fn attach(device: u32, name: &str) -> nix::Result<()> {
    let strings = format!("\0int\0{name}\0");
    let (integer, prototype, function) = ([1, 1 << 24, 4, 32], [0, 13 << 24, 1], [5, 12 << 24, 2]);
    let header = [0x0001_eb9f, 24, 0, 40, 40, strings.len() as u32];
    let words = [&header[..], &integer, &prototype, &function].concat();
    let btf = [cast_slice(&words), strings.as_bytes()].concat();
    let btf = load(BTF_LOAD, &[(0, &at(&btf)), (16, &(btf.len() as u32).to_ne_bytes())]);

    let (return_zero, functions, licence) = ([0xb7u64, 0x95], [0u32, 3], *b"GPL\0");
    let program = load(
        PROG_LOAD,
        &[
            (0, cast_slice(&[SCHED_CLS, 2])),
            (8, &at(&return_zero)),
            (16, &at(&licence)),
            (48, &name.as_bytes()[..name.len().min(15)]),
            (72, cast_slice(&[btf.as_raw_fd(), 8])),
            (80, &at(&functions)),
            (88, &1u32.to_ne_bytes()),
        ],
    );
    let request = [device, program.as_raw_fd().cast_unsigned(), TCX_INGRESS];
    bpf(PROG_ATTACH, &[(0, cast_slice(&request))]).map(drop)
}
