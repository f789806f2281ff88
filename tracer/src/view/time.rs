//! Times as a person reads them: in this machine's zone, as tcpdump's are.

use std::sync::LazyLock;

use events::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

pub static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

pub fn instant(time: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_nanosecond(time.0.into()).unwrap_or_default()
}

pub fn local(time: Timestamp) -> DateTime {
    ZONE.to_datetime(instant(time))
}

/// Such as `03:12:09.481`. A replay writes one for each flow, which `fmt` would make slow.
pub fn push_time_of_day(out: &mut String, time: Timestamp) {
    let at = local(time);
    let digit = |value: i16| char::from(b'0' + (value % 10) as u8);
    for (value, mark) in [(at.hour(), ':'), (at.minute(), ':'), (at.second(), '.')] {
        out.extend([digit(i16::from(value) / 10), digit(value.into()), mark]);
    }
    out.extend([100, 10, 1].map(|unit| digit(at.millisecond() / unit)));
}

/// Such as "first 2026-03-01 03:12:09, last 03:14:40 UTC".
pub fn first_and_last([first, last]: [Timestamp; 2]) -> String {
    let format = if local(first).date() == local(last).date() { "%T %Z" } else { "%F %T %Z" };
    let last = instant(last).to_zoned_datetime(ZONE.clone());
    format!("first {}, last {}", local(first).strftime("%F %T"), last.strftime(format))
}
