//! Changes of a packet's addresses that neither conntrack, IPVS nor Open vSwitch is seen to make.

use events::Event;
use events::observation::Tracking;

use super::sighting::Sighting;
use super::trip::Trip;

/// Two sightings in a row, of which the first is a hop.
#[derive(Clone, Copy)]
pub struct Rewrite<'a> {
    pub before: &'a Sighting,
    pub after: &'a Sighting,
}

impl Rewrite<'_> {
    /// Nothing but a device's programs can have had the packet in between.
    pub fn is_at_device(self) -> bool {
        let Self { before, after } = self;
        let is_at_hook = matches!(after.seen.event, Event::Redirect(_))
            || after.drop().is_some_and(|it| it.is_tc());
        let is_across =
            before.is_transmit() && after.is_receive() && before.seen.buffer == after.seen.buffer;
        let was_tracked_so = before.is_receive()
            && after.conntrack().is_some_and(|it| [it.original, it.reply].contains(&after.tuple()));
        is_at_hook || is_across || was_tracked_so
    }
}

impl Trip {
    pub fn rewrites(&self) -> impl Iterator<Item = Rewrite<'_>> {
        let mut last = None;
        let pairs = self
            .path()
            .filter_map(move |after| Some(Rewrite { before: last.replace(after)?, after }));
        pairs.filter(|&Rewrite { before, after }| {
            let translates = |at: &Sighting| {
                matches!(at.seen.event, Event::IpvsSchedule | Event::IpvsForward(_))
                    || at
                        .conntrack()
                        .is_some_and(|it| it.translates_destination() || it.translates_source())
            };
            !std::sync::Arc::ptr_eq(&before.packet, &after.packet)
                && before.tuple() != after.tuple()
                && (before.is_receive() || before.is_transmit())
                && before.node == after.node
                && self.is(self.role)
                && after.seen.tracking != Tracking::Unknown
                // On reaching a socket a packet has forgotten its entry.
                && !(after.place() == before.place() && after.is_delivery())
                && !self.within(before.place()).any(translates)
        })
    }
}
