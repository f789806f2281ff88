//! Decodes the note that a packet's first event carries.

use events::socket::Process;
use events::talk::{Opening, Talk};
use events::text::c_string;

use super::abi::{RawEvent, RawTalk, flag, talk};

pub fn process(raw: &RawEvent) -> Option<Process> {
    let name = || c_string(bytemuck::cast_slice(&raw.note[..4])).into();
    (raw.flags & flag::PROCESS != 0 && raw.note[4] != 0)
        .then(|| Process { pid: raw.note[4], name: name() })
}

fn raw_talk(raw: &RawEvent) -> Option<&RawTalk> {
    (raw.flags & flag::TALK != 0)
        .then(|| bytemuck::from_bytes(bytemuck::cast_slice(&raw.note[..5])))
}

pub fn is_of_dns_connection(raw: &RawEvent) -> bool {
    raw_talk(raw).is_some_and(|note| note.flags & talk::DNS != 0)
}

pub fn talk(raw: &RawEvent, jiffies_per_second: u32) -> Option<Talk> {
    let note = raw_talk(raw)?;
    let millis =
        |jiffies: u32| (u64::from(jiffies) * 1000 / u64::from(jiffies_per_second.max(1))) as u32;
    let is_own = note.speaker == 1;
    (note.speaker != 0).then(|| Talk {
        is_own,
        silence_ms: millis(note.spoke_at),
        turns: note.turns,
        bytes: note.bytes,
        opening: Opening::of(&note.opening),
        usual_wait_ms: millis(note.waits[usize::from(is_own)].into()),
        is_spread: note.flags & talk::SPREAD != 0,
    })
}
