//! Reads the tables of iptables-legacy, which the kernel hands over whole.

mod decode;

use std::os::fd::OwnedFd;
use std::{fs, io};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

pub use self::decode::decode_table;
use super::sockopt;
use super::table::Table;
use super::xt::Struct;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
const INFO_LEN: usize = 84;
const ENTRIES_HEADER_LEN: usize = 40;
const ATTEMPTS: usize = 8;

/// A table's `ipt_getinfo`. Most changes to the table change it, but not all.
#[derive(Clone, Debug, PartialEq)]
pub struct Outline {
    pub name: String,
    pub v6: bool,
    pub info: [u8; INFO_LEN],
}

impl Outline {
    /// Where the chain on this hook starts among the entries.
    fn hook_entry(&self, hook: usize) -> Option<usize> {
        let info = Struct(&self.info);
        (info.u32(NAME_LEN)? & 1 << hook != 0).then_some(info.u32(36 + 4 * hook)? as usize)
    }

    fn size(&self) -> u32 {
        Struct(&self.info).u32(80).unwrap_or(0)
    }
}

/// The tables that exist. Asking about any other would create it.
pub fn outlines(v6: bool) -> io::Result<Vec<Outline>> {
    let path = format!("/proc/thread-self/net/ip{}_tables_names", if v6 { "6" } else { "" });
    match fs::read_to_string(path) {
        Ok(names) => names.lines().map(|name| outline(name, v6)).collect(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

pub fn read(listed: &Outline) -> io::Result<Table> {
    for _ in 0..ATTEMPTS {
        let outline = outline(&listed.name, listed.v6)?;
        let mut buffer = vec![0; ENTRIES_HEADER_LEN + outline.size() as usize];
        buffer[NAME_LEN..][..4].copy_from_slice(&outline.size().to_ne_bytes());
        match ask(&outline.name, outline.v6, GET_ENTRIES, &mut buffer) {
            // The table was replaced by one of another size.
            Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => continue,
            result => result?,
        }
        return decode_table(&outline, &buffer[ENTRIES_HEADER_LEN..]).ok_or_else(|| {
            let message = format!("the iptables-legacy table {} is malformed", outline.name);
            io::Error::new(io::ErrorKind::InvalidData, message)
        });
    }
    Err(io::Error::other(format!("the iptables-legacy table {} keeps changing", listed.name)))
}

fn outline(name: &str, v6: bool) -> io::Result<Outline> {
    let mut info = [0; INFO_LEN];
    ask(name, v6, GET_INFO, &mut info)?;
    // The kernel leaves the bytes after the name as they come.
    info[..NAME_LEN].fill(0);
    Ok(Outline { name: name.into(), v6, info })
}

fn ask(table: &str, v6: bool, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    buffer[..NAME_LEN - 1].iter_mut().zip(table.bytes()).for_each(|(slot, byte)| *slot = byte);
    let (family, level) = if v6 {
        (AddressFamily::Inet6, libc::SOL_IPV6)
    } else {
        (AddressFamily::Inet, libc::SOL_IP)
    };
    let socket: OwnedFd = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    sockopt::get(socket, level, option, buffer)
}
