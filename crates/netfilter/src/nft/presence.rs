//! Whether nf_tables is in the kernel already. Asking it anything would otherwise load it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind};
use std::sync::OnceLock;

const NETLINK_NETFILTER: &str = "12";

pub fn is_present() -> bool {
    let modules = match fs::read_to_string("/proc/modules") {
        Ok(modules) => modules,
        // A kernel without module support has nothing to load.
        Err(error) if error.kind() == ErrorKind::NotFound => return has_nfnetlink(),
        Err(_) => String::new(),
    };
    // nf_tables needs nfnetlink, so it is built in only if that is.
    is_live(&modules, "nf_tables")
        || (!is_live(&modules, "nfnetlink") && has_nfnetlink() && is_built_in())
}

fn is_live(modules: &str, name: &str) -> bool {
    modules.lines().any(|line| line.split(' ').next() == Some(name) && line.contains(" Live "))
}

/// nfnetlink keeps a socket of its own in every namespace.
fn has_nfnetlink() -> bool {
    let sockets = fs::read_to_string("/proc/thread-self/net/netlink").unwrap_or_default();
    sockets.lines().any(|line| line.split_whitespace().nth(1) == Some(NETLINK_NETFILTER))
}

/// Built-in nf_tables leaves no trace in /sys/module. A module's symbols end in `[name]`.
fn is_built_in() -> bool {
    static BUILT_IN: OnceLock<bool> = OnceLock::new();
    *BUILT_IN.get_or_init(|| {
        File::open("/proc/kallsyms").is_ok_and(|file| {
            let mut lines = BufReader::new(file).lines().map_while(Result::ok);
            lines.any(|line| line.ends_with(" nft_do_chain"))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_live_module_of_that_very_name_counts() {
        let modules = "nfnetlink 20480 1 nf_tables, Live 0x0\nnf_tables 303104 0 - Unloading 0x0\n\
                       nf_tables_set 4096 0 - Live 0x0\n";
        assert!(is_live(modules, "nfnetlink"));
        assert!(!is_live(modules, "nf_tables"));
    }
}
