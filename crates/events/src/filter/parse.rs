//! Text to [`Filter`], with pcap's grammar: `and` and `or` bind alike, from the left, and a bare
//! value takes the qualifiers of the test before it.

use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;

use super::{End, Family, Filter, Value};
use crate::text::printable;

const MOST_TESTS: usize = 256;
const DEEPEST: usize = 64;
const KNOWN: &str = "a filter has host, net, port, portrange, src, dst, tcp, udp, sctp, icmp, icmp6, ip, ip6, and, or and not";
const PORT_NAMES: [(&str, u16); 5] =
    [("ssh", 22), ("domain", 53), ("http", 80), ("ntp", 123), ("https", 443)];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Host,
    Net,
    Port,
    PortRange,
}

struct Parser<'a> {
    words: &'a [&'a str],
    qualifiers: Option<(Option<Family>, End, Kind)>,
    tests: usize,
}

impl FromStr for Filter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(mark) = text.replace("!=", "=").chars().find(|it| "[]<>=+*".contains(*it)) {
            return Err(format!(
                "'{mark}' is not supported, as bytes and lengths are not tested; {KNOWN}"
            ));
        }
        let spelled = [("(", " ( "), (")", " ) "), ("!", " not "), ("&&", " and "), ("||", " or ")];
        let text =
            spelled.iter().fold(text.to_owned(), |text, (mark, word)| text.replace(mark, word));
        let words: Vec<_> = text.split_whitespace().collect();
        let mut parser = Parser { words: &words, qualifiers: None, tests: 0 };
        let filter = parser.expression(0)?;
        match parser.words.first() {
            None => Ok(filter),
            Some(&")") => Err("a ')' has no '('".into()),
            Some(word) => Err(misplaced(word)),
        }
    }
}

fn misplaced(word: &str) -> String {
    let is_known = ["host", "net", "port", "portrange", "src", "dst", "not", "("].contains(&word)
        || Family::NAMES.iter().any(|(name, _)| *name == word)
        || word.starts_with(|it: char| it.is_ascii_digit());
    if is_known {
        format!("'{}' needs `and` or `or` before it", printable(word))
    } else {
        unsupported(word)
    }
}

fn unsupported(word: &str) -> String {
    format!("'{}' is not supported here; {KNOWN}", printable(word))
}

impl<'a> Parser<'a> {
    fn takes(&mut self, words: &[&str]) -> bool {
        let fits =
            self.words.len() >= words.len() && self.words.iter().zip(words).all(|(a, b)| a == b);
        self.words = &self.words[if fits { words.len() } else { 0 }..];
        fits
    }

    fn choice<T: Copy>(&mut self, among: &[(&str, T)]) -> Option<T> {
        among.iter().find(|(word, _)| self.takes(&[word])).map(|(_, meaning)| *meaning)
    }

    fn word(&mut self) -> Result<&'a str, String> {
        let (word, rest) = self.words.split_first().ok_or("it ends too early")?;
        self.words = rest;
        Ok(word)
    }

    fn expression(&mut self, depth: usize) -> Result<Filter, String> {
        let mut left = self.term(depth)?;
        while let Some(is_and) = self.choice(&[("and", true), ("or", false)]) {
            let both = Box::new([left, self.term(depth)?]);
            left = if is_and { Filter::And(both) } else { Filter::Or(both) };
        }
        Ok(left)
    }

    fn term(&mut self, depth: usize) -> Result<Filter, String> {
        if depth > DEEPEST || self.tests >= MOST_TESTS {
            return Err(format!("it may have {MOST_TESTS} tests, nested {DEEPEST} deep"));
        }
        if self.takes(&["not"]) {
            return Ok(Filter::Not(Box::new(self.term(depth + 1)?)));
        }
        if self.takes(&["("]) {
            let inner = self.expression(depth + 1)?;
            return match self.words.first() {
                _ if self.takes(&[")"]) => Ok(inner),
                Some(word) => Err(misplaced(word)),
                None => Err("a '(' has no ')'".into()),
            };
        }
        let kinds = [
            ("host", Kind::Host),
            ("net", Kind::Net),
            ("port", Kind::Port),
            ("portrange", Kind::PortRange),
        ];
        let (family, end, kind) = (self.choice(&Family::NAMES), self.end(), self.choice(&kinds));
        if let (Some(family), None, None) = (family, end, kind) {
            (self.qualifiers, self.tests) = (None, self.tests + 1);
            return Ok(Filter::Is(family));
        }
        if end.is_some() || kind.is_some() {
            self.qualifiers =
                Some((family, end.unwrap_or(End::Either), kind.unwrap_or(Kind::Host)));
            if matches!(self.words.first(), Some(&("(" | "not"))) {
                return self.term(depth);
            }
        }
        let word = self.word()?;
        let (family, end, kind) = self.qualifiers.ok_or_else(|| match word.parse::<IpAddr>() {
            Ok(_) => format!("write `host {word}`"),
            Err(_) => unsupported(word),
        })?;
        self.tests += 1;
        Ok(Filter::Has(family, end, self.value(kind, word)?))
    }

    fn end(&mut self) -> Option<End> {
        let pairs = [("or", End::Either), ("and", End::Both)];
        let both = pairs.into_iter().find(|(word, _)| {
            self.takes(&["src", word, "dst"]) || self.takes(&["dst", word, "src"])
        });
        both.map(|(_, end)| end)
            .or_else(|| self.choice(&[("src", End::Source), ("dst", End::Destination)]))
    }

    fn value(&mut self, kind: Kind, word: &str) -> Result<Value, String> {
        let (value, what) = match kind {
            Kind::Port => (port(word).map(|port| Value::Ports(port..=port)), "a port's number"),
            Kind::PortRange => {
                let (low, high) = word.split_once('-').unwrap_or((word, word));
                let ends = port(low).zip(port(high));
                (ends.map(|(a, b)| Value::Ports(a.min(b)..=a.max(b))), "a range such as 80-89")
            }
            Kind::Net if self.takes(&["mask"]) => {
                let (address, mask) = (word.parse().ok(), self.word()?.parse().ok());
                let net =
                    address.zip(mask).and_then(|(at, mask)| IpNet::with_netmask(at, mask).ok());
                (net.map(|net| Value::Net(net.trunc())), "an address with a netmask after it")
            }
            Kind::Net => (net(word).map(Value::Net), "a range such as 10.96.0.0/12"),
            Kind::Host => {
                let address = word.parse::<IpAddr>().ok();
                (
                    address.map(|it| Value::Net(it.into())),
                    "an address. No name is looked up; see --dns-name and --pod",
                )
            }
        };
        value.ok_or_else(|| {
            format!("'{}' is not supported here, and is not {what}", printable(word))
        })
    }
}

/// pcap reads a number as C does.
fn port(word: &str) -> Option<u16> {
    let named = PORT_NAMES.iter().find(|(name, _)| *name == word).map(|(_, port)| *port);
    named.or_else(|| match (word.strip_prefix("0x"), word.starts_with('0')) {
        (Some(digits), _) => u16::from_str_radix(digits, 16).ok(),
        (None, is_octal) => u16::from_str_radix(word, if is_octal { 8 } else { 10 }).ok(),
    })
}

/// `10.96` is `10.96.0.0/16`.
fn net(word: &str) -> Option<IpNet> {
    let (address, length) = word.split_once('/').map_or((word, None), |(a, b)| (a, Some(b)));
    let (address, bits) =
        address.parse().map(|it: IpAddr| (it, IpNet::from(it).prefix_len())).ok().or_else(
            || {
                let given: Vec<u8> =
                    address.split('.').map(|it| it.parse().ok()).collect::<Option<_>>()?;
                let mut octets = [0; 4];
                octets.get_mut(..given.len())?.copy_from_slice(&given);
                Some((Ipv4Addr::from(octets).into(), 8 * given.len() as u8))
            },
        )?;
    Some(IpNet::new(address, length.map_or(Some(bits), |it| it.parse().ok())?).ok()?.trunc())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_stored_reads_back_the_same() {
        for text in [
            "udp and not port 8125",
            "!(tcp port (80 or https) || src net 10.96) && ip6",
            "src and dst net 10.0.0.0 mask 255.0.0.0 or (icmp and not not dst fd00::1)",
        ] {
            let filter: Filter = text.parse().unwrap();
            assert_eq!(filter.to_string().parse(), Ok(filter));
        }
    }

    #[test]
    fn the_rest_of_the_language_is_refused_by_name() {
        for (text, words) in [
            ("vlan 7", "'vlan'"),
            ("ether host 0:1:2:3:4:5", "'ether'"),
            ("ip proto 17", "'proto'"),
            ("port 53 and greater 100", "'greater'"),
            ("tcp[13] & 2 != 0", "'['"),
            ("host db.example", "'db.example'"),
            ("port 65536", "'65536'"),
            ("udp tcp", "needs `and`"),
            ("(udp", "no ')'"),
            ("", "ends too early"),
            (&"(".repeat(100_000), "nested"),
            (&"udp or ".repeat(100_000), "256 tests"),
        ] {
            let error = text.parse::<Filter>().unwrap_err();
            assert!(error.contains(words), "{text:.40}: {error}");
        }
    }

    #[test]
    fn the_kernel_is_given_only_what_every_match_has() {
        let ports = |text: &str| text.parse::<Filter>().unwrap().ports();
        assert_eq!(ports("udp and (port 53 or 5353)"), [53, 5353]);
        assert!(
            ["port 53 or icmp", "not port 53", "portrange 1-9"]
                .map(ports)
                .iter()
                .all(Vec::is_empty)
        );
    }
}
