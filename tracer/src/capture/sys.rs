//! The few things that capturing needs and no crate offers safely.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use aya::programs::ProgramId;
use aya_obj::generated::{bpf_attr__bindgen_ty_4, bpf_cmd, bpf_insn, bpf_prog_type};
use procfs::process::{MMapPath, MemoryMap, Process};

use super::abi::{Layout, MAX_CAPTURE, ModuleLayout, Settings};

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

/// The ring is mapped twice in a row, so that a record can run over its end. Resident memory would
/// count it twice, so this drops the part of the second mapping that no record reaches.
pub fn trim_ring_mapping(ring_size: u32) -> Option<()> {
    /// More than the longest record, and whole pages of any size.
    const REACH: u64 = 4 * (MAX_CAPTURE as u64).next_power_of_two();
    let unreached = u64::from(ring_size).checked_sub(REACH)?;
    let length = procfs::page_size() + 2 * u64::from(ring_size);
    let is_ring = |map: &MemoryMap| {
        map.address.1 - map.address.0 == length
            && map.pathname == MMapPath::Path("anon_inode:bpf-map".into())
    };
    let (_, end) = Process::myself().ok()?.maps().ok()?.into_iter().find(is_ring)?.address;
    let start = std::ptr::with_exposed_provenance_mut((end - unreached) as usize);
    // SAFETY: the mapping stays, and so do the ring's pages. Nothing reads this part of it.
    (unsafe { libc::madvise(start, unreached as usize, libc::MADV_DONTNEED) } == 0).then_some(())
}

/// How often the kernel skipped the program because that CPU was in another.
pub fn program_misses(program: BorrowedFd) -> io::Result<u64> {
    /// `recursion_misses` in `struct bpf_prog_info`.
    const WORD: usize = 26;
    Ok(object_info::<{ WORD + 1 }>(program)?[WORD])
}

/// How often the kernel skipped the kprobe because that CPU was in another.
pub fn kprobe_misses(link_id: u32) -> io::Result<u64> {
    /// `perf_event.kprobe.missed` in `struct bpf_link_info`.
    const WORD: usize = 6;
    // SAFETY: this command's attributes hold no pointer, and it returns a new descriptor.
    let link = unsafe { open(bpf_cmd::BPF_LINK_GET_FD_BY_ID, &mut [link_id]) }?;
    Ok(object_info::<{ WORD + 1 }>(link.as_fd())?[WORD])
}

/// An fentry or fexit program, with its maps and calls linked.
pub struct TracingProgram {
    pub instructions: Vec<bpf_insn>,
    pub license: CString,
    pub attach_type: u32,
}

impl TracingProgram {
    /// For the function that has this id in the kernel's BTF, or in a `module`'s.
    pub fn load(&self, name: &str, id: u32, module: Option<BorrowedFd>) -> io::Result<OwnedFd> {
        // SAFETY: it is all integers.
        let mut attributes: bpf_attr__bindgen_ty_4 = unsafe { std::mem::zeroed() };
        attributes.prog_type = bpf_prog_type::BPF_PROG_TYPE_TRACING as u32;
        attributes.insn_cnt = self.instructions.len() as u32;
        attributes.insns = self.instructions.as_ptr().expose_provenance() as u64;
        attributes.license = self.license.as_ptr().expose_provenance() as u64;
        (attributes.expected_attach_type, attributes.attach_btf_id) = (self.attach_type, id);
        attributes.__bindgen_anon_1.attach_btf_obj_fd =
            module.map_or(0, |it| it.as_raw_fd().cast_unsigned());
        // The last byte ends the name.
        let letters = attributes.prog_name.iter_mut().rev().skip(1).rev().zip(name.bytes());
        letters.for_each(|(place, letter)| *place = letter as _);
        // SAFETY: both pointers are into `self`, and the command returns a new descriptor.
        unsafe { open(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
    }
}

/// The program stays attached until the result is dropped.
pub fn attach_tracing(program: BorrowedFd) -> io::Result<OwnedFd> {
    let (no_name, descriptor) = (0, u64::from(program.as_raw_fd().cast_unsigned()));
    // SAFETY: the one pointer is null, and the command returns a new descriptor.
    unsafe { open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut [no_name, descriptor]) }
}

pub fn module_btf(module: &str) -> io::Result<OwnedFd> {
    let mut id = 0u32;
    loop {
        let mut ids = [id, 0];
        // SAFETY: these attributes hold no pointer.
        unsafe { bpf(bpf_cmd::BPF_BTF_GET_NEXT_ID, &mut ids) }?;
        id = ids[1];
        // SAFETY: nor do these, and the command returns a new descriptor.
        let Ok(types) = (unsafe { open(bpf_cmd::BPF_BTF_GET_FD_BY_ID, &mut [id]) }) else {
            continue;
        };
        let mut name = [0u8; 64];
        // `struct bpf_btf_info`: the types, their size and id, and a name with its length.
        let mut info = [0, 0, name.as_mut_ptr().expose_provenance() as u64, name.len() as u64];
        // SAFETY: its one pointer is to `name`, with that length.
        unsafe { read_info(types.as_fd(), &mut info) }?;
        if events::text::c_string(&name) == module {
            return Ok(types);
        }
    }
}

/// The first words of an object's info. Those that this kernel lacks are 0.
fn object_info<const WORDS: usize>(object: BorrowedFd) -> io::Result<[u64; WORDS]> {
    let mut info = [0; WORDS];
    // SAFETY: its pointers are all null.
    unsafe { read_info(object, &mut info) }.map(|()| info)
}

/// # Safety
///
/// The pointers in `info` must be null or valid.
unsafe fn read_info(object: BorrowedFd, info: &mut [u64]) -> io::Result<()> {
    #[repr(C)]
    struct Attributes(i32, u32, u64);
    let into = info.as_mut_ptr().expose_provenance() as u64;
    let mut attributes = Attributes(object.as_raw_fd(), size_of_val(info) as u32, into);
    // SAFETY: `info` is writable for the length given.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes) }.map(drop)
}

/// # Safety
///
/// As for [`bpf`], and the command must return a new descriptor.
unsafe fn open<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)?)) }
}

/// # Safety
///
/// `attributes` must be the start of `union bpf_attr` for this command, with valid pointers.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the caller's promise.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command as i32, &raw mut *attributes, size_of::<T>())
    } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
