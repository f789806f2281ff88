//! Plays a kernel with the short list of drop reasons of Linux 5.15, on one that has more.

use std::fs;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};

use super::sys::SCRATCH;

const BTF: &str = "/sys/kernel/btf/vmlinux";
const ENUM: u32 = 6;
const SHORT_LIST: &str = "NOT_SPECIFIED NO_SOCKET PKT_TOO_SMALL TCP_CSUM SOCKET_FILTER UDP_CSUM \
    NETFILTER_DROP OTHERHOST IP_CSUM IP_INHDR IP_RPFILTER UNICAST_IN_L2_MULTICAST";

/// Gives this process and its children a copy of the kernel's BTF in which every other reason is
/// called NOT_SPECIFIED. The process must have mounts of its own.
pub fn mask() -> Result<()> {
    let (mut btf, copy) = (fs::read(BTF)?, format!("{SCRATCH}/vmlinux"));
    rename_reasons(&mut btf).context("this kernel has no drop reasons to mask")?;
    fs::write(&copy, btf)?;
    Ok(mount(Some(&*copy), BTF, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
}

fn rename_reasons(btf: &mut [u8]) -> Option<()> {
    let word = |at: usize| Some(u32::from_ne_bytes(*btf.get(at..)?.first_chunk()?));
    let (types, strings) = (word(4)? + word(8)?, word(4)? + word(16)?);
    let name_at = |at| btf.get((strings + word(at)?) as usize..)?.split(|&it| it == 0).next();
    let is_list = |&at: &usize| {
        word(at + 4).is_some_and(|info| info >> 24 & 0x1f == ENUM && word(at + 8) == Some(4))
            && word(at).is_some_and(|name| name < btf.len() as u32)
            && name_at(at) == Some(b"skb_drop_reason")
    };
    let list = (types as usize..strings as usize).step_by(4).find(is_list)?;
    let items = (0..word(list + 4)? as usize & 0xffff).map(|index| list + 12 + 8 * index);
    let bare = |at| str::from_utf8(name_at(at)?).ok()?.strip_prefix("SKB_DROP_REASON_");
    let unspecified = word(items.clone().find(|&at| bare(at) == Some("NOT_SPECIFIED"))?)?;
    let is_masked =
        |&at: &usize| bare(at).is_some_and(|it| !SHORT_LIST.split(' ').any(|kept| kept == it));
    for at in Vec::from_iter(items.filter(is_masked)) {
        btf[at..at + 4].copy_from_slice(&unspecified.to_ne_bytes());
    }
    Some(())
}
