//! What `svctrace probe` was asked to reach.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use events::Protocol;

const FORMS: &str =
    "give a DNS name, HOST:PORT[/udp], an address, or NAMESPACE/SERVICE[:PORT][/udp]";

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Lookup(String),
    Ping(IpAddr),
    /// The protocol is absent unless it was given.
    Address(SocketAddr, Option<Protocol>),
    /// A name to look up, and a port to connect to there.
    Host(String, u16, Option<Protocol>),
    /// `namespace/name`, and the name or number of one of its ports.
    Service(String, Option<String>, Option<Protocol>),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err(FORMS.into());
        }
        let (rest, protocol) = match text.rsplit_once('/') {
            Some((rest, "tcp")) => (rest, Some(Protocol::Tcp)),
            Some((rest, "udp")) => (rest, Some(Protocol::Udp)),
            _ => (text, None),
        };
        let rest = rest.strip_prefix("svc/").filter(|rest| rest.contains('/')).unwrap_or(rest);
        if let Ok(address) = rest.parse::<SocketAddr>() {
            port(&address.port().to_string())?;
            return Ok(Self::Address(single(address.ip()).map(|_| address)?, protocol));
        }
        let (host, port_text) = rest.split_once(':').map_or((rest, None), |(h, p)| (h, Some(p)));
        match (rest.parse::<IpAddr>(), host.split_once('/'), port_text) {
            (Ok(address), ..) if protocol.is_none() => single(address).map(Self::Ping),
            (Err(_), Some((namespace, name)), _) if [namespace, name].into_iter().all(is_label) => {
                Ok(Self::Service(host.into(), port_text.map(Into::into), protocol))
            }
            (Err(_), None, Some(number)) if is_name(host) => {
                Ok(Self::Host(host.into(), port(number)?, protocol))
            }
            (Err(_), None, None) if is_name(host) && protocol.is_none() => {
                Ok(Self::Lookup(host.into()))
            }
            _ => Err(FORMS.into()),
        }
    }
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port != 0).ok_or("a port is a number from 1 to 65535".into())
}

fn single(address: IpAddr) -> Result<IpAddr, String> {
    let is_broadcast = matches!(address, IpAddr::V4(address) if address.is_broadcast());
    match address.is_multicast() || address.is_unspecified() || is_broadcast {
        true => Err(format!("{address} is not the address of one host")),
        false => Ok(address),
    }
}

fn is_label(label: &str) -> bool {
    (1..=63).contains(&label.len())
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// A name that ends in digits only is a mistyped address.
pub fn is_name(name: &str) -> bool {
    let name = name.strip_suffix('.').unwrap_or(name);
    let last = name.rsplit('.').next().unwrap_or(name);
    name.len() <= 253 && name.split('.').all(is_label) && !last.bytes().all(|b| b.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_told_apart() {
        let udp = Some(Protocol::Udp);
        for (text, target) in [
            ("db.shop", Target::Lookup("db.shop".into())),
            ("db.shop.:5432", Target::Host("db.shop.".into(), 5432, None)),
            ("fd00::1", Target::Ping("fd00::1".parse().unwrap())),
            ("[fd00::1]:53/udp", Target::Address("[fd00::1]:53".parse().unwrap(), udp)),
            ("shop/db", Target::Service("shop/db".into(), None, None)),
            ("svc/shop/db:sql/udp", Target::Service("shop/db".into(), Some("sql".into()), udp)),
        ] {
            assert_eq!(text.parse(), Ok(target));
        }
    }

    #[test]
    fn nonsense_is_refused() {
        let long = "a".repeat(64);
        for text in [
            "",
            "a..b",
            "a b",
            "db:0",
            "db:http",
            "10.0.0.1:0",
            "10.0.0.256",
            "10.0.0.1/udp",
            "224.0.0.1:53",
            "10.0.0.0/8",
            "a/b/c",
            "http://db",
            &long,
        ] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
