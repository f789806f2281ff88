//! The ordinary clients: dig, curl and ping.

use std::net::{IpAddr, SocketAddr};

use anyhow::bail;

use super::{Client, Symptom, Turn, dns};
use crate::plan::{Host, Protocol};
use crate::server::LARGE_PATH;
use crate::stage::output_of;

/// Words in a tool's output, and what they mean. The first match counts.
const SIGNS: [(&str, Symptom); 15] = [
    ("timed out", Symptom::TimesOut),
    ("timeout was reached", Symptom::TimesOut),
    ("connection refused", Symptom::Refused),
    ("unreachable", Symptom::Unreachable),
    ("no route to host", Symptom::Unreachable),
    ("permission denied", Symptom::Unreachable),
    ("connection reset", Symptom::Reset),
    ("status: servfail", Symptom::ServerError),
    ("status: refused", Symptom::ServerError),
    ("status: noerror", Symptom::Works),
    ("status: nxdomain", Symptom::Works),
    ("200 ok", Symptom::Works),
    (" 0% packet loss", Symptom::Works),
    ("100% packet loss", Symptom::TimesOut),
    ("no servers could be reached", Symptom::TimesOut),
];

impl Host {
    pub fn dig(&self, server: SocketAddr) -> Client {
        self.dig_for(server, dns::NAME)
    }

    pub fn dig_tcp(&self, server: SocketAddr) -> Client {
        self.dig_for(server, &format!("+tcp {}", dns::NAME)).over(Protocol::Tcp)
    }

    /// `question` is a name, with any record type and options.
    pub fn dig_for(&self, server: SocketAddr, question: &str) -> Client {
        let port =
            if server.port() == 53 { String::new() } else { format!("-p {} ", server.port()) };
        let command = format!("dig @{} {port}{question}", server.ip());
        self.tool(Protocol::Udp, server, command, "-r +tries=1 +timeout=")
    }

    pub fn curl(&self, server: SocketAddr) -> Client {
        self.curl_path(server, "/")
    }

    pub fn curl_tls(&self, server: SocketAddr) -> Client {
        let options =
            "--insecure --noproxy * --verbose --silent --show-error --output /dev/null --max-time ";
        self.tool(Protocol::Tcp, server, format!("curl https://{server}/"), options)
    }

    pub fn download(&self, server: SocketAddr, bytes: usize) -> Client {
        self.curl_path(server, &format!("{LARGE_PATH}{bytes}"))
    }

    pub fn ping(&self, address: IpAddr) -> Client {
        self.ping_with(address, "-c 1")
    }

    pub fn ping_with(&self, address: IpAddr, options: &str) -> Client {
        let command = format!("ping {options} {address}");
        self.tool(Protocol::Icmp, SocketAddr::new(address, 0), command, "-n -W ")
    }

    fn curl_path(&self, server: SocketAddr, path: &str) -> Client {
        let options = "--noproxy * --verbose --silent --show-error --output /dev/null --max-time ";
        self.tool(Protocol::Tcp, server, format!("curl http://{server}{path}"), options)
    }

    /// `options` end with the one that takes the seconds to wait.
    fn tool(
        &self,
        protocol: Protocol,
        target: SocketAddr,
        command: String,
        options: &'static str,
    ) -> Client {
        Client::new(self, protocol, target, command.clone(), move |turn: Turn| {
            let line = format!("{command} {options}{}", turn.patience.as_secs());
            let output = output_of(&line.split(' ').collect::<Vec<_>>(), "")?;
            let text =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).to_lowercase();
            match SIGNS.iter().find(|(words, _)| text.contains(words)) {
                Some(&(_, symptom)) => Ok(symptom),
                None => bail!("cannot tell how `{line}` fared:\n{text}"),
            }
        })
    }
}
