//! A device's queues, in the calling thread's namespace.

use std::io;
use std::time::Duration;

use events::fact::Qdisc;
use netlink::{Attributes, DUMP};

use super::rtnetlink::{self, u32_at};
use super::tc::{HEADER, header};

/// These hold no packet themselves.
const QUEUELESS: [&str; 4] = ["noqueue", "clsact", "ingress", "mq"];
/// In `struct tc_stats`.
const QUEUE_LENGTH: usize = 28;
const NANOS_PER_TICK: u64 = 64;

pub fn of(device: u32) -> io::Result<Vec<Qdisc>> {
    let messages = rtnetlink::open()?.request(libc::RTM_GETQDISC, DUMP, &header(0, 0, 0, 0))?;
    let own = messages.iter().map(|it| &it.payload).filter(|it| u32_at(it, 4) == device);
    Ok(own.filter_map(|it| qdisc(Attributes::after(HEADER, it))).collect())
}

fn qdisc(attributes: Attributes) -> Option<Qdisc> {
    let kind = attributes.string(libc::TCA_KIND).filter(|it| !QUEUELESS.contains(&&**it))?;
    let word = |attribute, at| attributes.get(attribute).map_or(0, |bytes| u32_at(bytes, at));
    let ticks = if kind == "netem" { word(libc::TCA_OPTIONS, 0) } else { 0 };
    let delay = Duration::from_nanos(u64::from(ticks) * NANOS_PER_TICK);
    Some(Qdisc { kind: kind.into(), delay, queued_packets: word(libc::TCA_STATS, QUEUE_LENGTH) })
}
