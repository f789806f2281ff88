//! What a cause consists of, and how its function words a finding.

use super::case::{Case, sentence};
use crate::report::{Certainty, Finding};
use events::rule::Rule;
use crate::track::trip::Sighting;

pub struct Cause {
    /// Scripts depend on it, so it never changes.
    pub name: &'static str,
    /// One line, for lists.
    pub title: &'static str,
    /// This and the next two are the page of `svctrace explain`.
    pub happens: &'static str,
    pub evidence: &'static str,
    pub remedy: &'static str,
    /// Gives a finding only if the evidence shows this cause.
    pub diagnose: fn(&Case) -> Option<Explanation>,
}

impl Cause {
    pub fn page(&self) -> [(&'static str, &'static str); 3] {
        [
            ("What happens", self.happens),
            ("How svctrace knows", self.evidence),
            ("What to do", self.remedy),
        ]
    }
}

/// Causes that are listed together.
pub struct Family {
    pub name: &'static str,
    pub causes: &'static [&'static Cause],
}

/// A finding that does not know its cause's name yet.
pub struct Explanation(Finding);

impl Explanation {
    pub fn new(is_proven: bool, headline: impl Into<String>, summary: impl AsRef<str>) -> Self {
        Self(Finding {
            cause: "",
            certainty: if is_proven { Certainty::Proven } else { Certainty::Likely },
            headline: headline.into(),
            summary: sentence(summary),
            evidence: Vec::new(),
            fix: String::new(),
            commands: Vec::new(),
            rule: None,
        })
    }

    pub fn proven(headline: impl Into<String>, summary: impl AsRef<str>) -> Self {
        Self::new(true, headline, summary)
    }

    pub fn likely(headline: impl Into<String>, summary: impl AsRef<str>) -> Self {
        Self::new(false, headline, summary)
    }

    pub fn unproven(mut self) -> Self {
        self.0.certainty = Certainty::Likely;
        self
    }

    pub fn because(mut self, evidence: impl Into<String>) -> Self {
        self.0.evidence.push(evidence.into());
        self
    }

    /// Takes an `Option` as well as a list.
    pub fn and(mut self, evidence: impl IntoIterator<Item = String>) -> Self {
        self.0.evidence.extend(evidence);
        self
    }

    pub fn fix(mut self, advice: impl AsRef<str>) -> Self {
        self.0.fix = sentence(advice);
        self
    }

    /// Commands that apply the fix.
    pub fn run(mut self, commands: impl IntoIterator<Item = String>) -> Self {
        self.0.commands.extend(commands);
        self
    }

    /// Adds all that is known of the rule to the evidence.
    pub fn blaming(mut self, case: &Case, at: &Sighting, rule: &Rule) -> Self {
        let shown = super::shown(rule, case.entrance(at.place()));
        let evidence = super::rules::evidence(&shown);
        self.0.rule = Some(shown);
        self.and(evidence)
    }

    /// Adds a sentence to the summary.
    pub fn adding(mut self, more: impl AsRef<str>) -> Self {
        self.0.summary = format!("{} {}", self.0.summary, sentence(more));
        self
    }

    /// Makes this finding the second half of a wider one.
    pub fn within(mut self, headline: &str, summary: impl AsRef<str>, advice: &str) -> Self {
        self.0.headline = headline.into();
        self.0.summary = format!("{} {}", sentence(summary), self.0.summary);
        self.0.fix = format!("{} {}", sentence(advice), self.0.fix);
        self
    }

    pub(super) fn into_finding(mut self, cause: &Cause, flow: String) -> Finding {
        self.0.evidence.insert(0, flow);
        Finding { cause: cause.name, ..self.0 }
    }
}
