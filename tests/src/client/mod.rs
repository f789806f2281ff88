//! Clients, and what a user would see them do.

mod builtin;
pub mod dns;
mod tools;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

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
        sys::within(&self.from.netns, || (self.behaviour)(turn)).or_else(|error| {
            match error.downcast_ref().map(io::Error::kind) {
                Some(ErrorKind::WouldBlock | ErrorKind::TimedOut) => Ok(Symptom::TimesOut),
                Some(ErrorKind::ConnectionRefused) => Ok(Symptom::Refused),
                Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => Ok(Symptom::Reset),
                Some(
                    ErrorKind::HostUnreachable
                    | ErrorKind::NetworkUnreachable
                    | ErrorKind::PermissionDenied,
                ) => Ok(Symptom::Unreachable),
                _ => Err(error),
            }
        })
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

    /// A run that must work, and whose flow counts as a bystander's.
    pub fn unjudged(self) -> Step {
        Step::action(move |stage| {
            let symptom = self.run(Turn { stage, patience: DEADLINE, mended: false })?;
            ensure!(symptom == Symptom::Works, "{}: {symptom:?}", self.description);
            Ok(())
        })
    }

    /// Whether a flow with these ends is this client's.
    pub fn made(&self, protocol: &str, client: IpAddr, target: SocketAddr) -> bool {
        let is_ping = self.protocol == Protocol::Icmp;
        protocol == self.protocol.to_string()
            && client == self.from.address
            && target.ip() == self.target.ip()
            && (is_ping || target.port() == self.target.port())
    }
}
