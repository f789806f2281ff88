//! Writes a rule as `iptables -S` does.

use super::names::{self, by_end, by_side};
use super::{device, nat_range, network, span};
use crate::field::{End, Field, Test, address};
use crate::statement::{Entry, Nat, NatKind, Statement, Verdict};
use events::text::iptables_comment;

/// A rule's arguments after the chain's name.
pub struct Arguments {
    words: Vec<String>,
    protocol: String,
    module: String,
}

impl Arguments {
    pub fn of(entry: &Entry) -> Self {
        let protocol = names::name(names::PROTOCOLS, entry.protocol().unwrap_or(0).into());
        let mut arguments = Self { words: Vec::new(), protocol, module: String::new() };
        let mut header: Vec<_> = entry.tests().filter_map(header_option).collect();
        header.sort_by_key(|(option, ..)| {
            ["-s", "-d", "-i", "-o", "-p"].iter().position(|o| o == option)
        });
        for (option, negated, value) in header {
            arguments.option(negated, option, value);
        }
        let mut comment = entry.comment.as_deref();
        let mut statements: Vec<_> = entry.statements.iter().collect();
        // iptables-nft tests a TCP match's flags before its ports, and prints them after.
        for run in statements.chunk_by_mut(|a, b| tcp_rank(a).and(tcp_rank(b)).is_some()) {
            run.sort_by_key(|statement| tcp_rank(statement));
        }
        for statement in statements {
            match statement {
                Statement::Test(test) if header_option(test).is_some() => {}
                Statement::Comment => arguments.comment(comment.take()),
                Statement::Counter if comment.is_some() => arguments.comment(comment.take()),
                other => arguments.statement(other),
            }
        }
        arguments
    }

    pub fn text(&self, chain: &str) -> String {
        let mut text = format!("-A {chain}");
        let mut previous = "";
        for word in &self.words {
            text.push(' ');
            if previous == "--comment" {
                text.push_str(&iptables_comment(word));
            } else {
                text.push_str(word);
            }
            previous = word;
        }
        text
    }

    fn add(&mut self, words: &str) {
        self.words.extend(words.split(' ').map(String::from));
    }

    fn option(&mut self, negated: bool, option: &str, value: String) {
        if negated {
            self.add("!");
        }
        self.add(option);
        self.words.push(value);
    }

    fn module(&mut self, module: &str) {
        // These take one option each time they are named.
        if self.module != module || matches!(module, "multiport" | "mark") {
            self.add(&format!("-m {module}"));
            self.module = module.into();
        }
    }

    /// Several comments are kept as one, which the first of them takes.
    fn comment(&mut self, text: Option<&str>) {
        if let Some(text) = text {
            self.module("comment");
            self.option(false, "--comment", text.into());
        }
    }

    fn verbatim(&mut self, words: &str) {
        self.add(words);
        self.module.clear();
    }

    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::Test(test) => self.test(test),
            Statement::Ports { end, ranges, negated } => {
                let option = end.map_or("--ports", |end| by_end(end, "--sports", "--dports"));
                let ranges: Vec<_> = ranges.iter().map(|range| span(*range, ':')).collect();
                self.module("multiport");
                self.option(*negated, option, ranges.join(","));
            }
            Statement::Limit { rate, seconds, burst, .. } => {
                let units = &[(1, "sec"), (60, "min"), (3600, "hour"), (86_400, "day")];
                self.verbatim(&format!(
                    "-m limit --limit {rate}/{}",
                    names::name(units, (*seconds).into())
                ));
                if *burst != 5 {
                    self.option(false, "--limit-burst", burst.to_string());
                }
            }
            Statement::Undecided(text)
            | Statement::Effect(text)
            | Statement::Queue(text)
            | Statement::Proxy(text)
            | Statement::Divert(text)
            | Statement::LoadMark { text, .. } => self.verbatim(text),
            Statement::SetMark { keep, flip } => {
                self.add(&format!("-j MARK --set-xmark {flip:#x}/{:#x}", !keep));
            }
            Statement::Notrack(text) => self.add(text),
            Statement::Reject(text) => self.add(text),
            Statement::Nat(nat) => self.nat(nat),
            Statement::Verdict(Verdict::Accept) => self.add("-j ACCEPT"),
            Statement::Verdict(Verdict::Drop) => self.add("-j DROP"),
            Statement::Verdict(Verdict::Return) => self.add("-j RETURN"),
            Statement::Verdict(Verdict::Jump(chain)) => self.option(false, "-j", chain.to_string()),
            Statement::Verdict(Verdict::Goto(chain)) => self.option(false, "-g", chain.to_string()),
            Statement::Member { .. } | Statement::VerdictMap(_) => self.verbatim("[lookup]"),
            Statement::Verdict(Verdict::Continue) | Statement::Counter | Statement::Comment => {}
        }
    }

    fn test(&mut self, test: &Test) {
        let Test { field, negated, mask, low, high } = *test;
        let upper = |names, bits| names::flags(names, bits).to_uppercase().replace('-', "_");
        let range = || span((low, high), ':');
        let icmp = |v6, value| match v6 {
            true => ("icmp6", negated, "--icmpv6-type", value),
            false => ("icmp", negated, "--icmp-type", value),
        };
        // "Any of these bits" is stored as "not none of them".
        let (module, negated, option, value) = match field {
            Field::Port(end) => {
                (&*self.protocol, negated, by_end(end, "--sport", "--dport"), range())
            }
            Field::TcpFlags => {
                let set =
                    |bits| if bits == 0 { "NONE".into() } else { upper(names::TCP_FLAGS, bits) };
                self.module("tcp");
                self.option(negated, "--tcp-flags", set(mask));
                return self.words.push(set(low));
            }
            Field::Address { end, v6 } => {
                let option = by_end(end, "--src-range", "--dst-range");
                ("iprange", negated, option, format!("{}-{}", address(low, v6), address(high, v6)))
            }
            Field::IcmpType { v6 } => icmp(v6, range()),
            Field::IcmpTypeAndCode { v6 } => icmp(v6, format!("{}/{}", low >> 8, low & 0xff)),
            Field::Mark if mask == field.full_mask() => {
                ("mark", negated, "--mark", format!("{low:#x}"))
            }
            Field::Mark => ("mark", negated, "--mark", format!("{low:#x}/{mask:#x}")),
            Field::Length => ("length", negated, "--length", range()),
            Field::State => ("state", !negated, "--state", upper(names::STATES, mask)),
            Field::XtState { alias: true } => {
                ("state", !negated, "--state", upper(names::XT_STATES, mask))
            }
            Field::XtState { .. } => {
                ("conntrack", !negated, "--ctstate", upper(names::XT_STATES, mask))
            }
            Field::Status => ("conntrack", !negated, "--ctstatus", upper(names::STATUSES, mask)),
            Field::OriginalAddress { end, v6 } => {
                let option = by_end(end, "--ctorigsrc", "--ctorigdst");
                ("conntrack", negated, option, subnet(low, mask, v6))
            }
            Field::OriginalPort(end) => {
                ("conntrack", negated, by_end(end, "--ctorigsrcport", "--ctorigdstport"), range())
            }
            Field::AddressType(end) => {
                let types =
                    names::ROUTE_TYPES.iter().enumerate().filter(|(bit, _)| mask >> bit & 1 != 0);
                let types: Vec<_> = types.map(|(_, name)| name.to_uppercase()).collect();
                ("addrtype", !negated, by_end(end, "--src-type", "--dst-type"), types.join(","))
            }
            _ => {
                let (field, not) =
                    (names::nft_field(field, None), if negated { "!= " } else { "" });
                return self.verbatim(&format!("[{field} {not}{}]", span((low, high), '-')));
            }
        };
        self.module(&String::from(module));
        self.option(negated, option, value);
    }

    fn nat(&mut self, nat: &Nat) {
        let ports = nat.to.ports.map(|ports| span(ports, '-'));
        let (target, option, value) = match nat.kind {
            NatKind::Dnat => ("DNAT", "--to-destination", Some(nat_range(nat.to))),
            NatKind::Snat => ("SNAT", "--to-source", Some(nat_range(nat.to))),
            NatKind::Redirect => ("REDIRECT", "--to-ports", ports),
            NatKind::Masquerade => ("MASQUERADE", "--to-ports", ports),
        };
        self.option(false, "-j", target.into());
        if let Some(value) = value {
            self.option(false, option, value);
        }
        for (.., option) in names::NAT_FLAGS.iter().filter(|(flag, ..)| nat.flags & flag != 0) {
            self.add(option);
        }
    }
}

fn tcp_rank(statement: &Statement) -> Option<u8> {
    match statement {
        Statement::Test(Test { field: Field::Port(_), .. }) => Some(0),
        Statement::Test(Test { field: Field::TcpFlags, .. }) => Some(1),
        _ => None,
    }
}

fn subnet(value: u128, mask: u128, v6: bool) -> String {
    network(value, mask, v6)
        .unwrap_or_else(|| format!("{}/{}", address(value, v6), address(mask, v6)))
}

/// The tests that need no `-m`.
fn header_option(test: &Test) -> Option<(&'static str, bool, String)> {
    let (option, value) = match test.field {
        _ if test.low != test.high => return None,
        Field::Address { end, v6 } => {
            (if end == End::Source { "-s" } else { "-d" }, subnet(test.low, test.mask, v6))
        }
        Field::DeviceName(side) => {
            let (name, is_prefix) = device(test.low, test.mask);
            (by_side(side, "-i", "-o"), if is_prefix { name + "+" } else { name })
        }
        Field::Protocol | Field::NextHeader { .. } => {
            ("-p", names::name(names::PROTOCOLS, test.low))
        }
        _ => return None,
    };
    Some((option, test.negated, value))
}
