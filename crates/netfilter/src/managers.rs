//! What a ruleset shows of the programs that keep it, beyond the chains on the packet's way.

use std::io;

use super::nft::Reader;
use super::table::{Chain, Table};
use super::walk::Hit;

const MOST_POLICIES: usize = 16;

/// `ufw disable` leaves the jumps to its chains, and empties the chains.
pub fn leads_to_ufw(hit: &Hit, reader: &mut Reader) -> io::Result<bool> {
    let base = hit.table.chain(&hit.base.chain, reader)?;
    for name in jumps(&base).filter(|name| name.starts_with("ufw")) {
        if jumps(&*hit.table.chain(name, reader)?).any(|next| next.contains("-user-")) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// kube-router names a policy on the jump to its chain, and Calico on that chain's first rule.
pub fn policies(chain: &Chain, table: &Table, reader: &mut Reader) -> io::Result<Vec<String>> {
    let is_calicos = |name: &&str| name.contains("cali-pi-") || name.contains("cali-po-");
    let mut names = names_in(chain);
    for name in jumps(chain).filter(is_calicos).take(MOST_POLICIES) {
        names.extend(names_in(&*table.chain(name, reader)?));
    }
    names.dedup();
    names.truncate(MOST_POLICIES);
    Ok(names)
}

fn jumps(chain: &Chain) -> impl Iterator<Item = &str> {
    chain.entries.iter().filter_map(|entry| entry.verdict()?.chain())
}

fn names_in(chain: &Chain) -> Vec<String> {
    let comments = chain.entries.iter().filter_map(|entry| entry.comment.as_deref());
    comments.flat_map(|comment| comment.split("; ")).filter_map(policy_name).collect()
}

fn policy_name(comment: &str) -> Option<String> {
    match comment.split(' ').collect::<Vec<_>>()[..] {
        ["run", "through", "nw", "policy", name] => Some(name.into()),
        // Calico puts a Kubernetes policy's name behind this prefix.
        [kind, name, "ingress" | "egress"] if kind.ends_with("Policy") => {
            Some(name.replace("knp.default.", ""))
        }
        _ => None,
    }
}
