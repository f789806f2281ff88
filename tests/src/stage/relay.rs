//! The nodes' network cards and the switch between them, played in user space.
//!
//! A veth never computes a checksum: it passes the packet on as trusted. A real card is told where
//! the sum starts and where to put it, and so is this relay. Its broken cards fail as some virtual
//! ones do: they manage the outermost transport header, but not one inside a tunnel.

use std::collections::HashMap;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Socket, Type};

use super::{Stage, sys};
use crate::plan::{Node, Step};

/// Has a packet socket put a `struct virtio_net_hdr`, with the checksum request, before each frame.
const PACKET_VNET_HDR: i32 = 15;
const HEADER: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
/// Where the transport header of a plain IPv4 frame starts.
const OUTER_TRANSPORT: usize = 14 + 20;

/// What a card does with a frame whose inner checksum it is asked to finish.
#[derive(Clone, Copy, PartialEq)]
pub enum Card {
    Sound,
    LeavesUnfinished,
    Swallows,
}

struct Relay {
    cards: Arc<Mutex<Vec<Card>>>,
    /// Closing it ends the relay's thread.
    _alive: UnixStream,
}

impl Node {
    pub fn fit_card(&self, card: Card) -> Step {
        let index = self.index;
        Step::action(move |stage| {
            stage.with("relay", |relay: &mut Relay| {
                relay.cards.lock().unwrap()[index] = card;
                Ok(())
            })
        })
    }
}

impl Stage {
    pub fn start_relay(&self, netns: &str, ports: &[String]) -> Result<()> {
        let open = |port: &String| {
            let socket = packet_socket(port)?;
            sys::set_option(&socket, libc::SOL_PACKET, PACKET_VNET_HDR, &1_i32.to_ne_bytes())?;
            Ok(socket)
        };
        let sockets: Vec<_> = sys::within(netns, || ports.iter().map(open).collect())?;
        let cards = Arc::new(Mutex::new(vec![Card::Sound; ports.len()]));
        let (alive, watched) = UnixStream::pair()?;
        self.keep("relay", Relay { cards: cards.clone(), _alive: alive });
        thread::spawn(move || switch(&sockets, &cards, &watched));
        Ok(())
    }
}

/// A socket for whole frames on a device of this thread's namespace.
fn packet_socket(device: &str) -> Result<Socket> {
    let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol.into()))?;
    let link = nix::ifaddrs::getifaddrs()?
        .filter(|found| found.interface_name == device)
        .find_map(|found| found.address?.as_link_addr().copied())
        .with_context(|| format!("no device {device}"))?;
    nix::sys::socket::bind(socket.as_raw_fd(), &link)?;
    Ok(socket)
}

fn switch(ports: &[Socket], cards: &Mutex<Vec<Card>>, owner: &UnixStream) {
    let mut port_of = HashMap::new();
    let mut buffer = vec![0; HEADER + 65_536];
    loop {
        let watched = ports.iter().map(AsFd::as_fd).chain([owner.as_fd()]);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let _ = poll(&mut watched, PollTimeout::NONE);
        for from in (0..watched.len()).filter(|&index| watched[index].any() == Some(true)) {
            let Some(mut port) = ports.get(from) else { return };
            let Ok(length @ 24..) = port.read(&mut buffer) else { continue };
            let (header, frame) = buffer[..length].split_at_mut(HEADER);
            if !transmit(cards.lock().unwrap()[from], header, frame) {
                continue;
            }
            port_of.insert(frame[6..12].to_vec(), from);
            let known = port_of.get(&frame[..6]).copied();
            for to in (0..ports.len()).filter(|&to| to != from && known.is_none_or(|it| it == to)) {
                let _ = ports[to].send(&buffer[..length]);
            }
        }
    }
}

/// Does the card's work on a frame, and tells whether it reaches the wire.
fn transmit(card: Card, header: &mut [u8], frame: &mut [u8]) -> bool {
    let field = |at: usize| usize::from(u16::from_ne_bytes([header[at], header[at + 1]]));
    let (offloaded, start, offset) = (header[0] & NEEDS_CHECKSUM != 0, field(6), field(8));
    header.fill(0);
    if offloaded && start > OUTER_TRANSPORT && card != Card::Sound {
        return card == Card::LeavesUnfinished;
    }
    if offloaded {
        let sum = checksum(&frame[start..]);
        frame[start + offset..][..2].copy_from_slice(&sum);
    }
    true
}

/// The Internet checksum, never zero, since UDP takes zero for "none".
pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    let sum = bytes.chunks(2).map(word).sum::<u64>() % 0xffff;
    (!(sum as u16)).to_be_bytes()
}
