//! Whose turn it is on a connection, and how long its server has taken to answer.
//!
//! The kernel programs keep the same count, of segments that they do not record too. This one is for
//! plain captures, and has exact times where it has missed nothing.

use std::time::Duration;

use events::Timestamp;
use events::packet::Tcp;
use events::talk::{Opening, Talk};

use super::sighting::Sighting;
use super::trip::Role;
use crate::locate::is_at_or_after;

const PAUSE: Duration = Duration::from_millis(500);
/// A burst up to this size may be a protocol's own housekeeping.
const SMALL_BURST: u32 = 100;

#[derive(Clone, Debug, Default)]
pub struct Dialogue {
    /// For each direction, the sequence number after what has been seen.
    next: [Option<u32>; 2],
    speaker: Option<Role>,
    spoke_at: Timestamp,
    burst: Talk,
    waits_ms: [u32; 2],
    has_spoken: [bool; 2],
    has_server_closed: bool,
    /// From the client's last data to the first byte of the server's first answer.
    pub first_wait: Option<Duration>,
    pub longest_wait: Option<Duration>,
}

impl Dialogue {
    /// Takes each segment where it is first seen, and says how things stood before it.
    pub fn follow(&mut self, role: Role, at: &Sighting) -> Option<Talk> {
        let (tcp, length) = (at.packet.tcp()?, at.packet.payload_length);
        let is_ahead = |number, side: Role| {
            self.next[side as usize].is_some_and(|next| !is_at_or_after(next, number))
        };
        if is_ahead(tcp.seq, role) || tcp.has(Tcp::ACK) && is_ahead(tcp.ack, role.opposite()) {
            (self.speaker, self.burst) = (None, Talk::default());
        }
        let silence = at.time - self.spoke_at;
        let own = self.speaker.map(|speaker| Talk {
            is_own: speaker == role,
            silence_ms: silence.as_millis().try_into().unwrap_or(u32::MAX),
            usual_wait_ms: self.waits_ms[speaker.opposite() as usize],
            ..self.burst
        });
        // A device that only one direction passes in the clear has never seen the other end speak.
        let is_one_sided =
            |it: &Talk| it.is_own && it.turns == 0 && self.has_spoken[role.opposite() as usize];
        let kernels =
            at.seen.gist.as_ref().and_then(|gist| gist.talk).filter(|it| !is_one_sided(it));
        let refined = |it: Talk| {
            let Talk { silence_ms, opening, .. } = own.unwrap_or(it);
            Talk {
                silence_ms,
                opening: if it.opening == Opening::Unknown { opening } else { it.opening },
                ..it
            }
        };
        let talk = kernels.map(refined).or(own);
        let next = &mut self.next[role as usize];
        let is_fresh = length > 0 && next.is_none_or(|next| is_at_or_after(tcp.seq, next));
        let end = tcp.seq.wrapping_add(length).wrapping_add(tcp.has(Tcp::SYN | Tcp::FIN).into());
        *next = Some(next.filter(|&next| is_at_or_after(next, end)).unwrap_or(end));
        self.has_server_closed |= role == Role::Reply && tcp.has(Tcp::FIN | Tcp::RST);
        if !is_fresh {
            return talk;
        }
        if let Some(asked) = talk.filter(|it| role == Role::Reply && !it.is_own) {
            let wait = Some(if own.is_some() { silence } else { asked.silence() });
            (self.first_wait, self.longest_wait) =
                (self.first_wait.or(wait), self.longest_wait.max(wait));
        }
        self.speak(role, at, talk);
        talk
    }

    fn speak(&mut self, role: Role, at: &Sighting, before: Option<Talk>) {
        let length = at.packet.payload_length;
        let opening = match at.seen.gist.as_ref().map(|gist| gist.opening) {
            None if at.seen.expects_answer => Opening::HttpRequest,
            known => known.unwrap_or_default(),
        };
        let fresh = Talk { bytes: length, opening, ..Talk::default() };
        self.burst = match before {
            None => fresh,
            Some(it) if it.is_own && it.silence() < PAUSE => {
                Talk { bytes: it.bytes.saturating_add(length), ..it }
            }
            Some(it) if it.is_own => {
                Talk { turns: it.turns, is_spread: it.is_spread || it.bytes > SMALL_BURST, ..fresh }
            }
            Some(it) => {
                self.waits_ms[role as usize] = it.silence_ms;
                Talk { turns: it.turns.saturating_add(1), ..fresh }
            }
        };
        (self.speaker, self.spoke_at) = (Some(role), at.time);
        self.has_spoken[role as usize] = true;
    }

    fn has_server_spoken(&self) -> bool {
        self.has_spoken[Role::Reply as usize]
    }

    /// As far as the recorded segments show.
    pub fn is_servers_turn(&self) -> bool {
        !self.has_server_closed
            && (self.speaker == Some(Role::Request) || !self.has_server_spoken())
    }

    pub fn has_closed_without_a_word(&self) -> bool {
        self.has_server_closed && !self.has_server_spoken()
    }
}
