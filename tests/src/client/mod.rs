//! Clients, and what a user would see them do.

mod builtin;
pub mod dns;
mod tools;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use crate::plan::{Host, Protocol, Step};
use crate::stage::{DEADLINE, Stage, sys};
pub use builtin::{connect, http_get, udp_socket};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Symptom {
    Works,
    /// It works, after a retransmission.
    Slow,
    TimesOut,
    Refused,
    Unreachable,
    Reset,
    /// `connect()` finds no source port.
    NoPort,
    /// The answer came from another address than the one asked.
    WrongSource,
    /// SERVFAIL or REFUSED.
    ServerError,
}

/// The circumstances of one run of a client.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub stage: &'a Stage,
    /// How long to wait for an answer.
    pub patience: Duration,
    /// The fault has been undone.
    pub mended: bool,
}

type Behaviour = dyn Fn(Turn) -> Result<Symptom> + Send + Sync;

#[derive(Clone)]
pub struct Client {
    pub from: Host,
    pub protocol: Protocol,
    /// The port of a ping is 0.
    pub target: SocketAddr,
    /// The command line, or words for what a built-in client does.
    pub description: String,
    behaviour: Arc<Behaviour>,
}

impl Client {
    /// `behaviour` runs in the namespace of `from`. A socket error that it returns is its symptom.
    pub fn new(
        from: &Host,
        protocol: Protocol,
        target: SocketAddr,
        description: impl Into<String>,
        behaviour: impl Fn(Turn) -> Result<Symptom> + Send + Sync + 'static,
    ) -> Self {
        let (from, description) = (from.clone(), description.into());
        Self { from, protocol, target, description, behaviour: Arc::new(behaviour) }
    }

    pub fn run(&self, turn: Turn) -> Result<Symptom> {
        // Another scenario's child may end at any time, and a read with a timeout is not restarted.
        let child_ended = SigSet::from(Signal::SIGCHLD);
        let mask = child_ended.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let result = sys::within(&self.from.netns, || (self.behaviour)(turn));
        mask.thread_set_mask()?;
        result.or_else(|error| match error.downcast_ref().map(io::Error::kind) {
            Some(ErrorKind::WouldBlock | ErrorKind::TimedOut) => Ok(Symptom::TimesOut),
            Some(ErrorKind::AddrNotAvailable) => Ok(Symptom::NoPort),
            Some(ErrorKind::ConnectionRefused) => Ok(Symptom::Refused),
            Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => Ok(Symptom::Reset),
            Some(
                ErrorKind::HostUnreachable
                | ErrorKind::NetworkUnreachable
                | ErrorKind::PermissionDenied,
            ) => Ok(Symptom::Unreachable),
            _ => Err(error),
        })
    }

    pub fn over(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    /// The same client, run this many times in a row. Its symptom is the first that is not `Works`.
    pub fn times(self, count: usize) -> Self {
        let once = self.behaviour.clone();
        let repeated = move |turn: Turn| {
            let mut symptoms = (0..count).map(|_| once(turn));
            symptoms.find(|it| !matches!(it, Ok(Symptom::Works))).unwrap_or(Ok(Symptom::Works))
        };
        Self { behaviour: Arc::new(repeated), ..self }
    }

    /// A run that is part of the staging. If it is traced, its flow counts as a bystander's.
    pub fn aside(self, due: Symptom) -> Step {
        let patience = if due == Symptom::TimesOut { Duration::from_millis(100) } else { DEADLINE };
        Step::action(move |stage| {
            let symptom = self.run(Turn { stage, patience, mended: false })?;
            ensure!(symptom == due, "{}: {symptom:?}, not {due:?}", self.description);
            Ok(())
        })
    }

    /// The same client, whose symptom is `Slow` if it had to send its SYN again.
    pub fn noticing_retries(self) -> Self {
        let inner = self.behaviour.clone();
        let noticing = move |turn: Turn| {
            let (before, symptom) = (syn_retransmissions()?, inner(turn)?);
            let retried = symptom == Symptom::Works && syn_retransmissions()? != before;
            Ok(if retried { Symptom::Slow } else { symptom })
        };
        Self { behaviour: Arc::new(noticing), ..self }
    }

    /// Whether a flow with these ends is this client's.
    pub fn made(&self, protocol: &str, client: IpAddr, target: SocketAddr) -> bool {
        let is_ping = self.protocol == Protocol::Icmp;
        protocol == self.protocol.to_string()
            && (client == self.from.address || client.is_unspecified())
            && target.ip() == self.target.ip()
            && (is_ping || target.port() == self.target.port())
    }
}

/// The count for this thread's namespace.
fn syn_retransmissions() -> Result<String> {
    let table = std::fs::read_to_string("/proc/thread-self/net/netstat")?;
    let mut rows = table.lines().filter(|row| row.starts_with("TcpExt:")).map(|row| row.split(' '));
    let (names, values) = rows.next().zip(rows.next()).context("no TCP counters")?;
    let count = names.zip(values).find(|(name, _)| *name == "TCPSynRetrans");
    Ok(count.context("no count of SYN retransmissions")?.1.into())
}
