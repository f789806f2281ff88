//! What this process is allowed to do, checked before the kernel gets to refuse it obscurely.

use super::Error;

const NET_ADMIN: u32 = 12;
const SYS_ADMIN: u32 = 21;

/// CAP_SYS_ADMIN is needed to enter namespaces, and covers CAP_BPF and CAP_PERFMON.
pub fn check_capabilities() -> Result<(), Error> {
    let status = std::fs::read_to_string("/proc/self/status").map_err(Error::NoProc)?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()).unwrap_or(0);
    let needed = [(SYS_ADMIN, "CAP_SYS_ADMIN"), (NET_ADMIN, "CAP_NET_ADMIN")];
    let missing = needed.iter().filter(|(bit, _)| effective >> bit & 1 == 0);
    match missing.map(|&(_, name)| name).collect::<Vec<_>>().join(" and ") {
        names if names.is_empty() => Ok(()),
        names => Err(Error::NoPrivilege(names)),
    }
}
