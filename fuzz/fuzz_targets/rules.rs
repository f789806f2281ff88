//! Netfilter rules, which anyone with a network namespace of their own can write.

#![no_main]

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use netfilter::unchecked;
use netlink::{put, put_nested, put_string};

const EXPRESSIONS: &str = "payload meta ct fib numgen hash immediate bitwise byteorder cmp range \
    lookup nat masq redir counter reject limit log dynset notrack queue dup exthdr";
const MATCHES: &str = "comment tcp udp multiport conntrack state mark length addrtype iprange icmp \
    icmp6 limit statistic set physdev";
const TARGETS: &str = "REJECT DNAT SNAT REDIRECT MASQUERADE MARK CONNMARK CT NOTRACK NFQUEUE LOG";

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    Rule { family: u8, expressions: Vec<Expression<'a>>, user_data: &'a [u8] },
    LegacyTable { v6: bool, info: [u8; 84], entries: &'a [u8] },
}

#[derive(Arbitrary, Debug)]
enum Expression<'a> {
    Native(u8, Vec<Value<'a>>),
    Extension { is_match: bool, name: u8, revision: u8, info: &'a [u8] },
}

/// The attributes of a list are numbered from 1.
#[derive(Arbitrary, Debug)]
enum Value<'a> {
    Absent,
    Small(u8),
    Bytes(&'a [u8]),
    Constant(&'a [u8]),
    Verdict(i8, &'a str),
}

fn pick(words: &str, choice: u8) -> &str {
    words.split(' ').cycle().nth(choice.into()).unwrap_or_default()
}

impl Expression<'_> {
    fn put(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Native(name, ref values) => {
                put_string(out, 1, pick(EXPRESSIONS, name));
                put_nested(out, 2, |out| (1..).zip(values).for_each(|(at, it)| it.put(out, at)));
            }
            Self::Extension { is_match, name, revision, info } => {
                let (kind, names) = if is_match { ("match", MATCHES) } else { ("target", TARGETS) };
                put_string(out, 1, kind);
                put_nested(out, 2, |out| {
                    put_string(out, 1, pick(names, name));
                    Value::Small(revision % 4).put(out, 2);
                    put(out, 3, &[info, &[0; 256]].concat());
                });
            }
        }
    }
}

impl Value<'_> {
    fn put(&self, out: &mut Vec<u8>, kind: u16) {
        match *self {
            Self::Absent => {}
            Self::Small(number) => put(out, kind, &u32::from(number % 32).to_be_bytes()),
            Self::Bytes(bytes) => put(out, kind, bytes),
            Self::Constant(bytes) => put_nested(out, kind, |out| put(out, 1, bytes)),
            Self::Verdict(code, chain) => put_nested(out, kind, |out| {
                put_nested(out, 2, |out| {
                    put(out, 1, &i32::from(code % 6).to_be_bytes());
                    put_string(out, 2, chain);
                });
            }),
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::LegacyTable { v6, info, entries } => _ = unchecked::legacy_table(v6, info, entries),
    Input::Rule { family, expressions, user_data } => {
        let mut rule = Vec::new();
        put(&mut rule, 7, user_data);
        put_nested(&mut rule, 4, |out| {
            expressions.iter().for_each(|expression| put_nested(out, 1, |out| expression.put(out)));
        });
        unchecked::rule(family % 11, &rule);
    }
});
