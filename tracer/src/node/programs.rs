//! Other people's BPF programs: where they are attached, and what they are called.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use bytemuck::{bytes_of_mut, cast_slice};
use nix::errno::Errno;

use super::rtnetlink::u32_at;
use events::text::c_string;

// From linux/bpf.h.
const PROG_GET_NEXT_ID: u32 = 11;
const MAP_GET_NEXT_ID: u32 = 12;
const PROG_GET_FD_BY_ID: u32 = 13;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const PROG_QUERY: u32 = 16;
const BTF_GET_FD_BY_ID: u32 = 19;
const TCX_INGRESS: u32 = 46;
const TCX_EGRESS: u32 = 47;
const NETKIT_PRIMARY: u32 = 54;
const NETKIT_PEER: u32 = 55;
/// connect, sendmsg, recvmsg and getpeername, each for IPv4 and IPv6.
const SOCKET_HOOKS: [u32; 8] = [10, 11, 14, 15, 19, 20, 29, 30];
/// The kernel allows no more on one hook.
const MAX_PROGRAMS: usize = 64;

// Fields of `bpf_prog_info`, in 64-bit words.
const INFO_NAME: std::ops::Range<usize> = 8..10;
const INFO_BTF_ID_AND_RECORD_SIZE: usize = 16;
const INFO_FUNCTIONS: usize = 17;
const INFO_FUNCTION_COUNT: usize = 18;

/// The ids of a device's TCX programs, in the order in which they run.
pub fn on_tcx(device: u32, egress: bool) -> io::Result<Vec<u32>> {
    match attached(device, if egress { TCX_EGRESS } else { TCX_INGRESS }) {
        // The kernel is older than TCX.
        Err(Errno::EINVAL) => Ok(Vec::new()),
        result => Ok(result?),
    }
}

/// The same for a netkit pair, by its primary: for what that sends, or for what its peer does.
pub fn on_netkit(device: u32, egress: bool) -> Vec<u32> {
    // Any other device, and an older kernel, refuse the question.
    attached(device, if egress { NETKIT_PRIMARY } else { NETKIT_PEER }).unwrap_or_default()
}

/// The ids of the programs that may change an address in the calls of a cgroup's sockets.
pub fn on_sockets(cgroup: BorrowedFd) -> io::Result<Vec<u32>> {
    let on_hook = |hook| attached(cgroup.as_raw_fd().cast_unsigned(), hook);
    Ok(SOCKET_HOOKS.into_iter().map(on_hook).collect::<Result<Vec<_>, _>>()?.concat())
}

pub fn next_program(after: u32) -> Option<u32> {
    next_id(PROG_GET_NEXT_ID, after)
}

pub fn next_map(after: u32) -> Option<u32> {
    next_id(MAP_GET_NEXT_ID, after)
}

fn next_id(command: u32, after: u32) -> Option<u32> {
    let mut request = [pair(after, 0), 0];
    // SAFETY: there is no pointer.
    unsafe { bpf(command, &mut request) }.ok()?;
    Some(u32_at(cast_slice(&request), 4))
}

/// Its `enum bpf_prog_type`.
pub fn program_type(id: u32) -> Option<u32> {
    let mut info = [0];
    // SAFETY: there is no pointer.
    unsafe { describe(&open(PROG_GET_FD_BY_ID, id)?, &mut info) }?;
    Some(u32_at(cast_slice(&info), 0))
}

fn attached(target: u32, hook: u32) -> nix::Result<Vec<u32>> {
    let mut ids = [0u32; MAX_PROGRAMS];
    let mut request = [0; 8];
    request[..4].copy_from_slice(&[pair(target, hook), 0, at(&mut ids), pair(ids.len() as u32, 0)]);
    // SAFETY: the only pointer is to `ids`, and its length is given.
    unsafe { bpf(PROG_QUERY, &mut request) }?;
    Ok(ids.into_iter().take(u32_at(cast_slice(&request), 24) as usize).collect())
}

/// The kernel keeps 15 characters of a program's name. Its BTF, if it has any, keeps all.
pub fn name(id: u32) -> Option<String> {
    let program = open(PROG_GET_FD_BY_ID, id)?;
    let mut first_function = [0u32; 2];
    let mut info = [0; INFO_FUNCTION_COUNT + 1];
    info[INFO_BTF_ID_AND_RECORD_SIZE] = pair(0, size_of_val(&first_function) as u32);
    info[INFO_FUNCTIONS] = at(&mut first_function);
    info[INFO_FUNCTION_COUNT] = pair(1, 0);
    // SAFETY: the only pointer is to `first_function`, given as one record of its size.
    unsafe { describe(&program, &mut info) }?;
    let short = c_string(cast_slice(&info[INFO_NAME])).into_owned();
    let btf_id = u32_at(cast_slice(&info[INFO_BTF_ID_AND_RECORD_SIZE..]), 0);
    let full = btf(btf_id).and_then(|btf| type_name(&btf, first_function[1]));
    full.filter(|full| full.starts_with(&short)).or(Some(short)).filter(|name| !name.is_empty())
}

fn btf(id: u32) -> Option<Vec<u8>> {
    let object = open(BTF_GET_FD_BY_ID, id)?;
    let mut info = [0; 2];
    // SAFETY: there is no pointer; this asks for the size only.
    unsafe { describe(&object, &mut info) }?;
    let size = u32_at(cast_slice(&info), 8);
    let mut bytes = vec![0u8; size as usize];
    // SAFETY: the only pointer is to `bytes`, and its length is given.
    unsafe { describe(&object, &mut [at(&mut bytes), pair(size, 0)]) }?;
    Some(bytes)
}

fn type_name(btf: &[u8], id: u32) -> Option<String> {
    let section = |field| btf.get(u32_at(btf, 4) as usize + u32_at(btf, field) as usize..);
    let mut types = section(8)?;
    for _ in 0..id.checked_sub(1)? {
        let info = u32_at(types, 4) as usize;
        let members = info & 0xffff;
        let extra = match (info >> 24) & 0x1f {
            // Integer, variable and declaration tag.
            1 | 14 | 17 => 4,
            // Array.
            3 => 12,
            // Struct, union, data section and 64-bit enum.
            4 | 5 | 15 | 19 => 12 * members,
            // Enum and function prototype.
            6 | 13 => 8 * members,
            _ => 0,
        };
        types = types.get(12 + extra..)?;
    }
    Some(c_string(section(16)?.get(u32_at(types, 0) as usize..)?).into_owned())
}

fn open(command: u32, id: u32) -> Option<OwnedFd> {
    // SAFETY: there is no pointer, and both commands return a new descriptor.
    unsafe { bpf(command, &mut [pair(id, 0), 0]).ok().map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// # Safety
/// Each pointer in `info` must lead to as much writable memory as its length field says.
unsafe fn describe(object: &OwnedFd, info: &mut [u64]) -> Option<()> {
    let head = pair(object.as_raw_fd().cast_unsigned(), size_of_val(info) as u32);
    // SAFETY: the length of `info` is given, and the caller vouches for the pointers in it.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut [head, at(info)]) }.ok().map(drop)
}

/// # Safety
/// Each pointer in `request` must lead to as much writable memory as its length field says.
unsafe fn bpf(command: u32, request: &mut [u64]) -> nix::Result<i32> {
    let size = size_of_val(request);
    // SAFETY: the length of `request` is given, and the caller vouches for the pointers in it.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, request.as_mut_ptr(), size) };
    Errno::result(result).map(|value| value as i32)
}

/// Two neighbouring 32-bit fields.
fn pair(first: u32, second: u32) -> u64 {
    let mut word = 0u64;
    bytes_of_mut(&mut word).copy_from_slice(cast_slice(&[first, second]));
    word
}

fn at<T>(buffer: &mut [T]) -> u64 {
    buffer.as_mut_ptr().expose_provenance() as u64
}
