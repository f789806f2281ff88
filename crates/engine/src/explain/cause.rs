//! What a cause consists of, and how it is related to the others.

use super::case::Case;
use super::explanation::Explanation;
use crate::locate::BreakKind;

pub struct Cause {
    /// Scripts depend on it, so it never changes.
    pub name: &'static str,
    /// One line, for lists.
    pub title: &'static str,
    pub family: Family,
    /// This and the next two are the page of `svctrace explain`.
    pub happens: &'static str,
    pub evidence: &'static str,
    pub remedy: &'static str,
    pub(super) acts: Acts,
    /// `None` rules the cause out, unless the function asked for something that the trace lacks:
    /// then it cannot tell. So it looks at the packets before it asks for a fact.
    pub(super) explain: fn(&Case) -> Option<Explanation>,
}

impl Cause {
    pub fn page(&self) -> [(&'static str, &'static str); 3] {
        [
            ("What happens", self.happens),
            ("How svctrace knows", self.evidence),
            ("What to do", self.remedy),
        ]
    }

    /// Whether this cause can bring about what the other one finds.
    pub fn leads_to(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.acts, &other.acts);
        own.part < theirs.part
            || own.leads_to.iter().any(|it| *it == other || it.leads_to(other))
            || theirs.effect_of.iter().any(|it| *it == self || self.leads_to(it))
    }

    /// It takes in another cause's finding, which holds without it.
    pub fn frames(&self) -> bool {
        self.acts.part == Part::Frames
    }

    /// It says where the flow broke, and does not know why.
    pub fn only_describes(&self) -> bool {
        self.acts.part == Part::Describes
    }
}

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// Causes that are listed together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    WrongSource,
    Service,
    Filter,
    Conntrack,
    Addresses,
    Routing,
    Tunnel,
    Endpoint,
    Dns,
    Beyond,
    Other,
}

impl Family {
    pub fn name(self) -> &'static str {
        match self {
            Self::WrongSource => "The reply has the wrong source",
            Self::Service => "Service",
            Self::Filter => "Filter",
            Self::Conntrack => "Conntrack",
            Self::Addresses => "Addresses and links",
            Self::Routing => "Routing",
            Self::Tunnel => "Tunnel and MTU",
            Self::Endpoint => "Endpoint",
            Self::Dns => "DNS",
            Self::Beyond => "Beyond this node",
            Self::Other => "Anything else",
        }
    }
}

/// The part that a cause plays in a failure. Each can lead to all the later ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// It says why the flow mattered, and takes in the finding of whatever broke it.
    Frames,
    /// It damages the packet or sends it astray, to die of something else.
    Diverts,
    /// It is the last thing that happens to the packet.
    Stops,
    /// It restates the break.
    Describes,
}

/// Which breaks a cause can explain, and which others of its part it follows or leads to.
#[derive(Clone, Copy)]
pub struct Acts {
    pub part: Part,
    pub kinds: &'static [BreakKind],
    effect_of: &'static [&'static Cause],
    leads_to: &'static [&'static Cause],
}

impl Part {
    pub const fn on(self, kinds: &'static [BreakKind]) -> Acts {
        Acts { part: self, kinds, effect_of: &[], leads_to: &[] }
    }
}

impl Acts {
    pub const fn effect_of(self, effect_of: &'static [&'static Cause]) -> Self {
        Self { effect_of, ..self }
    }

    pub const fn leads_to(self, leads_to: &'static [&'static Cause]) -> Self {
        Self { leads_to, ..self }
    }
}
