//! Names, and text that may hold names and addresses.
//!
//! A word keeps its length, as DNS messages must, and words that begin alike still do, as globs
//! need. The words of Kubernetes, netfilter and the kernel stay: findings rest on them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use foldhash::HashSet;
use ipnet::IpNet;

use super::{MOST_REMEMBERED, Redact, Redactor};
use crate::observation::Mac;

static VOCABULARY: LazyLock<HashSet<&str>> =
    LazyLock::new(|| include_str!("vocabulary.txt").split_whitespace().collect());
/// Rules match a CNI's devices by these.
const DEVICE_PREFIXES: [&str; 3] = ["veth", "cali", "lxc"];
/// As in `ip-10-0-1-23`.
const NUMBERS_OF_AN_ADDRESS: usize = 4;
/// As an account's is.
const LONG_NUMBER: usize = 8;
const DOCKER_ID: usize = 12;

fn is_known(word: &str) -> bool {
    VOCABULARY.contains(&*word.to_ascii_lowercase())
}

fn is_number(word: &str) -> bool {
    word.bytes().all(|it| it.is_ascii_digit())
}

/// Such as `eth0`, `enp0s3`, `0x4000` and `53`.
fn is_technical(word: &str) -> bool {
    let is_hex = |digits: &str| digits.bytes().all(|it| it.is_ascii_hexdigit());
    let mut letters = word.split(|it: char| it.is_ascii_digit());
    let mut numbers = word.split(|it: char| !it.is_ascii_digit());
    word.strip_prefix("0x").is_some_and(is_hex)
        || word.len() == DOCKER_ID && is_hex(word) && !is_number(word)
        || letters.all(|run| run.len() <= 1 || is_known(run))
            && numbers.all(|run| run.len() < LONG_NUMBER)
}

/// The words, and what is between them, in turn.
fn pieces(text: &str, is_inside: impl Fn(char) -> bool) -> impl Iterator<Item = (&str, bool)> {
    let mut rest = text;
    std::iter::from_fn(move || {
        let is_word = is_inside(rest.chars().next()?);
        let piece;
        (piece, rest) =
            rest.split_at(rest.find(|it| is_inside(it) != is_word).unwrap_or(rest.len()));
        Some((piece, is_word))
    })
}

fn mac(text: &str) -> Option<Mac> {
    let octets =
        text.split(':').map(|it| u8::from_str_radix(it, 16).ok().filter(|_| it.len() == 2));
    Some(Mac(octets.collect::<Option<Vec<_>>>()?.try_into().ok()?))
}

impl Redactor {
    pub fn text(&mut self, text: &str) -> String {
        self.around_addresses(text, Self::names)
    }

    /// For svctrace's own sentences.
    pub fn addresses_in(&mut self, text: &str) -> String {
        self.around_addresses(text, |_, prose| prose.into())
    }

    fn around_addresses(&mut self, text: &str, rest: fn(&mut Self, &str) -> String) -> String {
        let (mut out, mut plain) = (String::new(), String::new());
        let mut from = 0;
        for (piece, _) in pieces(text, |it| it.is_ascii_alphanumeric() || ":.".contains(it)) {
            let whole = [piece, piece.trim_end_matches([':', '.'])]
                .into_iter()
                .find(|it| it.parse::<IpAddr>().is_ok() || mac(it).is_some());
            let parts = match whole {
                Some(whole) => vec![whole, &piece[whole.len()..]],
                None => pieces(piece, |it| it != ':').map(|(part, _)| part).collect(),
            };
            for part in parts {
                from += part.len();
                match self.any_address(part, &text[from..]) {
                    Some(other) => out.extend([rest(self, &std::mem::take(&mut plain)), other]),
                    None => plain.push_str(part),
                }
            }
        }
        out + &rest(self, &plain)
    }

    /// `after` may begin with its prefix's length.
    fn any_address(&mut self, text: &str, after: &str) -> Option<String> {
        if let Some(mac) = mac(text) {
            return Some(self.copy(&mac).to_string());
        }
        if let Some(address) = text.strip_suffix('.').and_then(|it| it.parse::<Ipv4Addr>().ok()) {
            return Some(format!("{}.", self.address(address.into())));
        }
        // In a chain's name, kube-proxy writes dots for colons.
        if let Some(address) =
            text.replace('.', ":").parse::<Ipv6Addr>().ok().filter(|_| !text.contains(':'))
        {
            return Some(self.address(address.into()).to_string().replace(':', "."));
        }
        let address: IpAddr = text.parse().ok()?;
        let length =
            after.strip_prefix('/').and_then(|it| pieces(it, |c| c.is_ascii_digit()).next());
        let net = length.and_then(|(digits, _)| IpNet::new(address, digits.parse().ok()?).ok());
        Some(self.copy(&net.unwrap_or(address.into())).addr().to_string())
    }

    fn names(&mut self, text: &str) -> String {
        let all: Vec<_> = pieces(text, char::is_alphanumeric).collect();
        let is_numeric =
            |(piece, _): &(&str, bool)| is_number(piece) || ["-", ".", "_"].contains(piece);
        let mut out = String::new();
        for run in all.chunk_by(|a, b| is_numeric(a) && is_numeric(b)) {
            let is_address =
                run.iter().filter(|(_, is_word)| *is_word).count() >= NUMBERS_OF_AN_ADDRESS;
            for &(piece, is_word) in run {
                match is_word && (is_address || !is_technical(piece)) {
                    true => out.push_str(&self.scrambled(piece)),
                    false => out.push_str(piece),
                }
            }
        }
        out
    }

    /// A name in DNS has no number that is harmless.
    pub fn dns_name(&mut self, name: &str) -> String {
        let replace =
            |(piece, is_word): (&str, bool)| match is_word && !is_known(piece) && piece != "ip6" {
                true => self.scrambled(piece),
                false => piece.into(),
            };
        pieces(name, char::is_alphanumeric).map(replace).collect()
    }

    /// Its last word goes on in another segment, and must come out as it would whole.
    pub(super) fn start_of_dns_name(&mut self, name: &str) -> String {
        let (whole, cut) = name.split_at(name.trim_end_matches(char::is_alphanumeric).len());
        let may_be_known = VOCABULARY.iter().any(|it| it.starts_with(cut))
            && (cut.len() > 2 || !self.words.keys().any(|it| it.starts_with(cut)));
        if !may_be_known {
            return self.dns_name(name);
        }
        self.kept_start = cut.into();
        self.dns_name(whole) + cut
    }

    /// It matches all that the pattern did, and more where a wildcard is in the middle of a word.
    pub(super) fn glob(&mut self, pattern: &str, whole: fn(&mut Self, &str) -> String) -> String {
        let is_wild = |it: char| "*?".contains(it);
        let replace = |(piece, _): (&str, bool)| match piece.split_once(is_wild) {
            None => whole(self, piece),
            Some((start, _))
                if start.len() < 2
                    || is_technical(start)
                    || VOCABULARY.iter().any(|it| it.starts_with(start)) =>
            {
                "*".into()
            }
            Some((start, _)) => self.scrambled(start) + "*",
        };
        match pattern.contains(is_wild) {
            true => {
                pieces(pattern, |it| it.is_alphanumeric() || is_wild(it)).map(replace).collect()
            }
            false => whole(self, pattern),
        }
    }

    fn scrambled(&mut self, word: &str) -> String {
        if let Some(known) = self.words.get(word) {
            return known.clone();
        }
        if self.words.len() >= MOST_REMEMBERED {
            self.words.clear();
        }
        let starts = DEVICE_PREFIXES.into_iter().chain([&*self.kept_start]);
        let kept = starts.filter(|it| word.starts_with(it)).map(str::len).max().unwrap_or(0);
        let (mut other, mut before) = (word[..kept].to_owned(), self.random(kept));
        for byte in word[kept..].bytes() {
            other.push(char::from(match byte {
                b'0'..=b'9' => b'0' + self.successor(before, byte - b'0', 10),
                b'a'..=b'z' => b'a' + self.successor(before, byte - b'a', 26),
                b'A'..=b'Z' => b'A' + self.successor(before, byte - b'A', 26),
                _ => b'a' + (self.random((before, byte)) % 26) as u8,
            }));
            before = self.random((before, byte.to_ascii_lowercase()));
        }
        if kept > 0 {
            self.kept_start.clear();
        }
        self.words.insert(word.into(), other.clone());
        other
    }

    /// In a cycle through all `count` values that `seed` chooses, so no value is its own.
    fn successor(&self, seed: u64, value: u8, count: u8) -> u8 {
        let place = |it: &u8| (self.random((seed, count, *it)), *it);
        let own = place(&value);
        (0..count).min_by_key(|it| Some(place(it)).map(|at| (at <= own, at))).unwrap_or(value)
    }
}

impl Redact for String {
    fn redact(&mut self, with: &mut Redactor) {
        *self = with.text(self);
    }
}

impl Redact for compact_str::CompactString {
    fn redact(&mut self, with: &mut Redactor) {
        *self = with.text(self).into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_keeps_its_syntax_and_loses_its_names_and_addresses() {
        let with = &mut Redactor::new(&[7; 16]);
        let rule = |net: &str, name: &str, to: &str| {
            format!(
                "-A KUBE-SERVICES -s {net} -i eth0 -m comment --comment \"{name}:http\" -j DNAT --to [{to}]:80"
            )
        };
        let net = with.copy(&"10.96.0.0/12".parse::<IpNet>().unwrap()).to_string();
        let (name, to) =
            (with.text("shop/cart2"), with.address("fd00::a".parse().unwrap()).to_string());
        assert_eq!(
            with.text(&rule("10.96.0.0/12", "shop/cart2", "fd00::a")),
            rule(&net, &name, &to)
        );
        assert!(!name.contains("shop") && !name.contains("cart") && net != "10.96.0.0/12");
        assert!(!with.text("ip-10-0-1-23.ec2.internal").contains("10-0-1-23"));
    }

    #[test]
    fn a_glob_still_matches() {
        let with = &mut Redactor::new(&[7; 16]);
        for (glob, name) in
            [("shop/web*", "shop/webapp-0"), ("*/k?be-*", "a/kube-dns"), ("s*p/*app", "shop/myapp")]
        {
            assert!(
                crate::select::means(&with.glob(glob, Redactor::text), &with.text(name)),
                "{glob}"
            );
        }
    }
}
