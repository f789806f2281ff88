//! Decodes the matches that can be decided from a packet. The others keep only their name.

use compact_str::format_compact;

use super::{Extension, Struct};
use crate::field::{End, Field, Test};
use crate::statement::Statement;
use events::text::c_string;

const ENDS: [End; 2] = [End::Source, End::Destination];

/// What one match adds to its rule.
struct Conditions<'a> {
    statements: &'a mut Vec<Statement>,
    info: Struct<'a>,
    v6: bool,
}

impl Extension<'_> {
    pub fn decode_match(&self, statements: &mut Vec<Statement>, comment: &mut Option<Box<str>>) {
        if self.name == "comment" {
            let text = c_string(self.info);
            // Calico puts its own hash first, and the words for people in a second comment.
            *comment = Some(match comment.take() {
                Some(earlier) => format!("{earlier}; {text}").into(),
                None => text.into(),
            });
            return statements.push(Statement::Comment);
        }
        let before = statements.len();
        let mut conditions = Conditions { statements, info: Struct(self.info), v6: self.v6 };
        if conditions.decode(self.name, self.revision).is_none() {
            statements.push(Statement::Undecided(format_compact!("-m {} [options]", self.name)));
        } else if statements.len() == before {
            statements.push(Statement::Effect(format_compact!("-m {}", self.name)));
        }
    }
}

impl Conditions<'_> {
    /// `None` unless all of it was understood. The tests added by then still hold.
    fn decode(&mut self, name: &str, revision: u8) -> Option<()> {
        let info = self.info;
        match (name, revision) {
            ("tcp", 0) => self.tcp(),
            ("udp", 0) => self.ports(info.u8(8)?),
            ("sctp", 0) => self.sctp(),
            ("multiport", 1) => self.multiport(),
            ("conntrack", 2 | 3) => self.conntrack(revision),
            ("state", 0) => self.test(Test::any_bit(Field::State, info.u32(0)?.into(), false)),
            ("mark", 1) => {
                let (value, mask) = (info.u32(0)?.into(), info.u32(4)?.into());
                self.test(Test::masked(Field::Mark, mask, value, info.u8(8)? != 0))
            }
            ("length", 0) => {
                let (low, high) = (info.u16(0)?.into(), info.u16(2)?.into());
                self.test(Test::range(Field::Length, low, high, info.u8(4)? != 0))
            }
            ("addrtype", 1) => self.address_type(),
            ("iprange", 1) => self.address_range(),
            ("icmp" | "icmp6", 0) => self.icmp(),
            ("limit", 0) => self.limit(),
            ("statistic", 0) if info.u16(0)? == 0 && info.u16(2)? == 0 => {
                let chance = f64::from(info.u32(4)?) / f64::from(1u32 << 31);
                let text = format_compact!("-m statistic --mode random --probability {chance:.11}");
                self.push(Statement::Undecided(text))
            }
            _ => None,
        }
    }

    fn push(&mut self, statement: Statement) -> Option<()> {
        self.statements.push(statement);
        Some(())
    }

    fn test(&mut self, test: Test) -> Option<()> {
        self.push(Statement::Test(test))
    }

    fn ports(&mut self, inverted: u8) -> Option<()> {
        for (index, end) in ENDS.into_iter().enumerate() {
            let (low, high) = (self.info.u16(4 * index)?, self.info.u16(4 * index + 2)?);
            let negated = inverted & 1 << index != 0;
            if negated || (low, high) != (0, u16::MAX) {
                self.test(Test::range(Field::Port(end), low.into(), high.into(), negated));
            }
        }
        Some(())
    }

    fn tcp(&mut self) -> Option<()> {
        let [option, mask, flags, inverted] = self.info.array(8)?;
        self.ports(inverted)?;
        if mask != 0 {
            self.test(Test::masked(Field::TcpFlags, mask.into(), flags.into(), inverted & 4 != 0));
        }
        (option == 0).then_some(())
    }

    fn sctp(&mut self) -> Option<()> {
        const CHUNK_TYPES: u32 = 4;
        let (wanted, inverted) = (self.info.u32(284)?, self.info.u32(288)?);
        for (bit, end, at) in [(1, End::Source, 4), (2, End::Destination, 0)] {
            if wanted & bit != 0 {
                let (low, high) = (self.info.u16(at)?.into(), self.info.u16(at + 2)?.into());
                self.test(Test::range(Field::Port(end), low, high, inverted & bit != 0));
            }
        }
        (wanted & CHUNK_TYPES == 0).then_some(())
    }

    fn multiport(&mut self) -> Option<()> {
        let info = self.info;
        let (mut index, mut ranges) = (0, Vec::new());
        while index < usize::from(info.u8(1)?) {
            let last = index + usize::from(info.u8(32 + index)? != 0);
            ranges.push((info.u16(2 + 2 * index)?, info.u16(2 + 2 * last)?));
            index = last + 1;
        }
        let end = ENDS.get(usize::from(info.u8(0)?)).copied();
        self.push(Statement::Ports { end, ranges: ranges.into(), negated: info.u8(47)? != 0 })
    }

    fn conntrack(&mut self, revision: u8) -> Option<()> {
        const STATE: u16 = 1;
        const ORIGINAL_ADDRESS: [u16; 2] = [1 << 2, 1 << 3];
        const STATUS: u16 = 1 << 6;
        const ORIGINAL_PORT: [u16; 2] = [1 << 8, 1 << 9];
        const STATE_ALIAS: u16 = 1 << 13;
        let (info, v6) = (self.info, self.v6);
        let (mut wanted, inverted) = (info.u16(146)?, info.u16(148)?);
        let mut take = |flag: u16| {
            let was_wanted = wanted & flag != 0;
            wanted &= !flag;
            was_wanted.then_some(inverted & flag != 0)
        };
        let alias = take(STATE_ALIAS).is_some();
        if let Some(negated) = take(STATE) {
            let states = info.u16(150)?;
            self.test(Test::any_bit(Field::XtState { alias }, states.into(), negated));
        }
        for (index, end) in ENDS.into_iter().enumerate() {
            if let Some(negated) = take(ORIGINAL_ADDRESS[index]) {
                let (value, mask) =
                    (info.address(32 * index, v6)?, info.address(32 * index + 16, v6)?);
                self.test(Test::masked(
                    Field::OriginalAddress { end, v6 },
                    mask,
                    value & mask,
                    negated,
                ));
            }
            if revision == 3
                && let Some(negated) = take(ORIGINAL_PORT[index])
            {
                let (low, high) = (info.u16(138 + 2 * index)?, info.u16(154 + 2 * index)?);
                self.test(Test::range(Field::OriginalPort(end), low.into(), high.into(), negated));
            }
        }
        if let Some(negated) = take(STATUS) {
            self.test(Test::any_bit(Field::Status, info.u16(152)?.into(), negated));
        }
        (wanted == 0).then_some(())
    }

    fn address_type(&mut self) -> Option<()> {
        // Higher flags limit the lookup to one device.
        let inverted = self.info.u32(4).filter(|flags| *flags < 4)?;
        for (index, end) in ENDS.into_iter().enumerate() {
            let (types, negated) = (self.info.u16(2 * index)?, inverted & 1 << index != 0);
            if types != 0 {
                self.test(Test::any_bit(Field::AddressType(end), types.into(), negated));
            }
        }
        Some(())
    }

    fn address_range(&mut self) -> Option<()> {
        let (info, v6, flags) = (self.info, self.v6, self.info.u8(64)?);
        for (index, end) in
            ENDS.into_iter().enumerate().filter(|(index, _)| flags & 1 << index != 0)
        {
            let (low, high) = (info.address(32 * index, v6)?, info.address(32 * index + 16, v6)?);
            self.test(Test::range(Field::Address { end, v6 }, low, high, flags & 16 << index != 0));
        }
        Some(())
    }

    fn icmp(&mut self) -> Option<()> {
        const ANY_TYPE: u8 = 0xff;
        let [kind, first_code, last_code, inverted] = self.info.array(0)?;
        let (v6, negated) = (self.v6, inverted != 0);
        if kind == ANY_TYPE && !v6 {
            return (!negated).then_some(());
        }
        let (field, value) = match (first_code, last_code) {
            (0, 0xff) => (Field::IcmpType { v6 }, kind.into()),
            (code, last) if code == last => {
                (Field::IcmpTypeAndCode { v6 }, u16::from_be_bytes([kind, code]).into())
            }
            _ => return None,
        };
        self.test(Test::range(field, value, value, negated))
    }

    fn limit(&mut self) -> Option<()> {
        const TICKS_PER_SECOND: u64 = 10_000;
        let interval = u64::from(self.info.u32(0).filter(|ticks| *ticks != 0)?);
        let mut units = [1, 60, 3600, 86_400].into_iter();
        let seconds = units.find(|seconds| seconds * TICKS_PER_SECOND >= interval)?;
        let rate = seconds * TICKS_PER_SECOND / interval;
        self.push(Statement::Limit { rate, seconds, burst: self.info.u32(4)?, over: false })
    }
}
