//! The iptables and nft commands that list a rule, remove it, or make an exception to it.

use super::Manager;
use super::traffic::Traffic;
use crate::report::ShownRule;
use events::entrance::Entrance;
use events::rule::{Backend, Rule};
use events::text::{iptables_comment, shell_word};

const FAMILIES: [&str; 5] = ["ip", "ip6", "inet", "bridge", "netdev"];
/// What a rule that is printed in full can hold. iptables has other options that run a program.
const OPTIONS: &str = "-s -d -i -o -p -m -j -g --sport --dport --sports --dports --ports --tcp-flags \
    --src-range --dst-range --icmp-type --icmpv6-type --mark --length --state --ctstate --ctstatus \
    --ctorigsrc --ctorigdst --ctorigsrcport --ctorigdstport --src-type --dst-type --reject-with \
    --notrack --to-destination --to-source --to-ports --random --random-fully --persistent";
/// A rule that tests one of these picks certain traffic out, and leaves the rest to other rules.
const SELECTORS: &str = "-s -d --sport --dport --sports --dports --ports --src-range --dst-range saddr daddr sport dport";

pub fn shown(rule: &Rule, entrance: &Entrance) -> ShownRule {
    let remove = remove(rule).map(|command| format!("{entrance}{command}"));
    ShownRule {
        rule: rule.clone(),
        list_command: list_command(rule, entrance),
        remove_command: remove.unwrap_or_default(),
    }
}

pub fn list_command(rule: &Rule, entrance: &Entrance) -> String {
    let command = match (rule.backend, named_map(rule)) {
        (Backend::Nftables, Some(map)) => format!("nft list map {map}"),
        (Backend::Nftables, None) => match nft_place(rule, &rule.chain) {
            Some(chain) => format!("nft -a list chain {chain}"),
            None => "nft -a list ruleset".into(),
        },
        _ => iptables(rule, "-L")
            .map_or_else(|| format!("{}-save", tool(rule)), |list| list + " -n -v --line-numbers"),
    };
    format!("{entrance}{command}")
}

/// Accepts the traffic just ahead of the rule. Ahead of a policy is the chain's end, so that the
/// chain's guards still see the packet.
pub fn insert_exception(rule: &Rule, traffic: Traffic) -> Option<String> {
    if rule.backend != Backend::Nftables {
        let place = match rule.position {
            Some(position) => format!("{} {position}", iptables(rule, "-I")?),
            None => iptables(rule, "-A")?,
        };
        return Some(format!("{place} {} -j ACCEPT", traffic.iptables()));
    }
    // ebtables can no longer read its table once nft has written there.
    let is_ebtables =
        rule.family == "bridge" && matches!(&*rule.table, "filter" | "nat" | "broute");
    // These families see packets that conntrack has not.
    let lacks_state = matches!(&*rule.family, "bridge" | "netdev") && traffic.established_only;
    let chain = nft_place(rule, &rule.chain).filter(|_| !is_ebtables && !lacks_state)?;
    Some(match rule.handle {
        Some(handle) => {
            format!("nft insert rule {chain} position {handle} {} accept", traffic.nft())
        }
        None => format!("nft add rule {chain} {} accept", traffic.nft()),
    })
}

/// Never for a policy, a default deny, a guard, or a rule that a program would put back.
fn remove(rule: &Rule) -> Option<String> {
    if rule.position.is_none() || rule.matches_invalid || Manager::of(rule).is_some() {
        return None;
    }
    if let Some(element) = &rule.element {
        let key = element.text.split(" comment ").next()?.split(" : ").next()?;
        let is_key = key.chars().all(|c| c.is_ascii_alphanumeric() || " .:/-_\"".contains(c));
        let map = named_map(rule).filter(|_| is_key)?;
        return Some(format!("nft delete element {map} {}", shell_word(&format!("{{ {key} }}"))));
    }
    if rule.backend == Backend::Nftables {
        let matches = rule.text.split(" comment ").next()?;
        let chain = nft_place(rule, &rule.chain).filter(|_| is_selective(matches))?;
        return Some(format!("nft delete rule {chain} handle {}", rule.handle?));
    }
    // By the time that the command is run, the position may be another rule's.
    let arguments = rule.text.strip_prefix(&format!("-A {} ", rule.chain))?;
    let (before, comment, after) = match &rule.comment {
        Some(text) => {
            let (before, after) =
                arguments.split_once(&format!("--comment {}", iptables_comment(text)))?;
            (before, format!("--comment {}", shell_word(text)), after)
        }
        None => (arguments, String::new(), ""),
    };
    let is_known = |word: &str| match word.starts_with('-') {
        true => OPTIONS.split(' ').any(|option| option == word),
        false => word == "!" || shell_word(word) == word,
    };
    let matches = [before, after].join(" ");
    (matches.split(' ').filter(|word| !word.is_empty()).all(is_known) && is_selective(&matches))
        .then_some(format!("{} {before}{comment}{after}", iptables(rule, "-D")?))
}

fn is_selective(matches: &str) -> bool {
    let words: Vec<_> = std::iter::once("").chain(matches.split(' ')).collect();
    let selects = |window: &[&str]| {
        let [before, field, value] = *window else { return false };
        SELECTORS.split(' ').any(|selector| selector == field)
            && !matches!(before, "!" | "fib")
            && !matches!(value, "!=" | "vmap")
    };
    words.windows(3).any(selects) && !words.contains(&"vmap")
}

fn tool(rule: &Rule) -> String {
    let six = if rule.family == "ip6" { "6" } else { "" };
    let variant = if rule.backend == Backend::IptablesLegacy { "legacy" } else { "nft" };
    format!("ip{six}tables-{variant}")
}

/// Such as `iptables-nft -t filter -I INPUT`. iptables itself lets no name begin like an option.
fn iptables(rule: &Rule, verb: &str) -> Option<String> {
    let [table, chain] =
        [&rule.table, &rule.chain].map(|name| (!name.starts_with('-')).then(|| shell_word(name)));
    Some(format!("{} -t {} {verb} {}", tool(rule), table?, chain?))
}

/// nft gives a map that is written inside a rule a name such as `__map0`, which no command takes.
fn named_map(rule: &Rule) -> Option<String> {
    nft_place(rule, &rule.element.as_ref().filter(|it| !it.map.starts_with("__"))?.map)
}

/// A chain or a map, such as `inet filter input`. nft joins its arguments and parses them again,
/// so quoting for the shell would not make an odd name safe.
fn nft_place(rule: &Rule, name: &str) -> Option<String> {
    let is_identifier = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_' || c == '.')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c))
    };
    (FAMILIES.contains(&&*rule.family) && is_identifier(&rule.table) && is_identifier(name))
        .then(|| format!("{} {} {name}", rule.family, rule.table))
}
