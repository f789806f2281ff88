//! Keeps count of whose turn it is on each TCP connection.
//!
//! Most requests of a busy connection are not recorded. The next packet that is, such as the FIN of
//! a client that gives up, tells user space who spoke last and how long ago.

use crate::abi::{PAUSES_PER_SECOND, RawTalk, SMALL_BURST, talk};
use crate::follow::Interest;
use crate::headers::{Headers, Source};
use crate::kernel::{jiffies, setting};

/// An HTTP answer that fills its first segment this far may be a download.
const LARGE: u32 = 1000;
const SHORTEST_QUESTION: u32 = 17;

/// What a segment's data means for its connection.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Segment {
    /// 0 for one that repeats earlier data.
    pub fresh: u32,
    pub is_second_end: bool,
    /// Nothing has been recorded in its direction for a trouble lately.
    pub has_room: bool,
}

impl RawTalk {
    /// As an event about the segment has it.
    #[inline(always)]
    fn seen_from(&self, is_second_end: bool, now: u32) -> Self {
        let mut seen = Self { spoke_at: now.wrapping_sub(self.spoke_at), ..*self };
        if is_second_end && self.speaker != 0 {
            (seen.speaker, seen.waits) = (3 - self.speaker, [self.waits[1], self.waits[0]]);
        }
        seen
    }

    /// Notes in `headers` how things stood before the segment, and gives a reason to record it.
    #[inline(never)]
    pub fn follow(
        &mut self,
        headers: &mut Headers,
        segment: Segment,
        source: impl Source,
    ) -> Interest {
        let (now, second) = (jiffies(), setting!(jiffies_per_second));
        headers.talk = self.seen_from(segment.is_second_end, now);
        let (silence, own) = (headers.talk.spoke_at, 1 + u8::from(segment.is_second_end));
        let has_paused = self.speaker != 0 && silence >= second / PAUSES_PER_SECOND;
        if segment.fresh == 0 {
            let is_blocked = headers.has_zero_window() && has_paused && segment.has_room;
            return if is_blocked { Interest::Packet } else { Interest::None };
        }
        self.spoke_at = now;
        let mut is_notable = false;
        if self.speaker == own && !has_paused {
            self.bytes = self.bytes.saturating_add(segment.fresh);
        } else {
            let is_spread =
                self.speaker == own && (self.flags & talk::SPREAD != 0 || self.bytes > SMALL_BURST);
            self.flags =
                self.flags & (talk::DNS | talk::RECORDED) | (u8::from(is_spread) * talk::SPREAD);
            if self.speaker == 3 - own {
                self.turns = self.turns.saturating_add(1);
                self.waits[usize::from(segment.is_second_end) & 1] =
                    silence.min(u16::MAX.into()) as u16;
                is_notable = silence >= setting!(slow);
            }
            (self.speaker, self.bytes, self.opening) = (own, segment.fresh, [0; 4]);
            if self.flags & talk::RECORDED != 0 {
                is_notable |= self.look_at_payload(headers, segment, source);
            }
        }
        headers.talk.flags |= self.flags & talk::DNS;
        match self.flags & talk::DNS != 0 {
            true => Interest::Exchange,
            false if is_notable => Interest::Packet,
            false => Interest::None,
        }
    }

    /// Returns whether it is worth recording.
    #[inline(never)]
    fn look_at_payload(
        &mut self,
        headers: &mut Headers,
        segment: Segment,
        source: impl Source,
    ) -> bool {
        source.load_payload(headers.payload_start(), &mut headers.payload);
        let [first, second, third] = headers.payload;
        self.opening = first.to_ne_bytes();
        // Its length, its id, a standard query's flags, one question and no answer.
        let length = u32::from_be(first) >> 16;
        let is_question = (SHORTEST_QUESTION..=1024).contains(&length)
            && length + 2 <= segment.fresh
            && u32::from_be(second) & 0xfe4f_ffff == 1
            && third == 0;
        self.flags |= u8::from(is_question && self.turns == 0) * talk::DNS;
        let is_server_error = third.to_ne_bytes()[1] == b'5';
        // What a TLS server sends first after the handshake may be a session ticket, and no answer.
        let may_be_ticket = self.turns == 3 && self.opening[..2] == [0x17, 3];
        // A close_notify alert, in TLS 1.2 or 1.3.
        let is_farewell =
            self.opening[..2] == [0x15, 3] || self.opening[0] == 0x17 && segment.fresh == 24;
        may_be_ticket
            || is_farewell
            || self.opening == *b"HTTP"
                && (is_server_error || segment.fresh >= LARGE && segment.has_room)
    }
}
