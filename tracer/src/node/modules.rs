//! Kernel modules, which svctrace must never cause to load.

use std::fs;
use std::path::Path;

use super::processes::HOST_ROOT;

/// Whether using this module is sure to load nothing.
pub fn is_in_kernel(module: &str) -> bool {
    let is_built_in = |root: &str| {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        fs::read_to_string(format!("{root}/lib/modules/{}/modules.builtin", release.trim()))
            .is_ok_and(|list| list.contains(&format!("/{module}.ko")))
    };
    !Path::new("/proc/modules").exists()
        || Path::new("/sys/module").join(module).exists()
        || ["", HOST_ROOT].into_iter().any(is_built_in)
}
