//! Just enough DNS for the lab's own clients and servers.

use super::Symptom;

pub const NAME: &str = "db.default.svc.cluster.local";
pub const EXTERNAL_NAME: &str = "api.example.test";
pub const MISSING_NAME: &str = "nobody.default.svc.cluster.local";
pub const ALIAS: &str = "sql.default.svc.cluster.local";
/// Its TXT record fills two kilobytes.
pub const LARGE_NAME: &str = "large.default.svc.cluster.local";

pub const A: u8 = 1;
pub const AAAA: u8 = 28;
pub const SERVFAIL: u8 = 2;
pub const REFUSED: u8 = 5;

pub fn query(name: &str, record: u8) -> Vec<u8> {
    let mut message = fastrand::u16(..).to_be_bytes().to_vec();
    message.extend([1, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
    for label in name.split('.') {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend([0, 0, record, 0, 1]);
    message
}

pub fn error_reply(query: &[u8], code: u8) -> Vec<u8> {
    let mut reply = query.to_vec();
    if let [_, _, flags, status, ..] = &mut reply[..] {
        *flags |= 0x80;
        *status = 0x80 | code;
    }
    reply
}

pub fn symptom(reply: &[u8]) -> Symptom {
    match reply.get(3).map(|status| status & 0xf) {
        Some(0 | 3) => Symptom::Works,
        _ => Symptom::ServerError,
    }
}

pub fn answers(reply: &[u8], query: &[u8]) -> bool {
    reply[..2] == query[..2] && reply[2] & 0x80 != 0
}
