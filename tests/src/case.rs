//! What a scenario does to its cluster, and what must come of it.

use std::sync::Arc;

use anyhow::Result;

use crate::client::{Client, Symptom};
use crate::feature::Feature;
use crate::judge::{Expect, Trace};
use crate::plan::{Node, Step};
use crate::play::Play;

type Drill = dyn Fn(&Play) -> Result<()> + Send + Sync;
type Check = dyn Fn(&Trace) -> Result<()> + Send + Sync;

#[derive(Default)]
pub struct Case {
    pub needs: Vec<Feature>,
    /// Made before the tracer starts.
    pub fault: Option<Step>,
    /// Happens while it runs.
    pub script: Vec<Act>,
    pub fix: Option<Fix>,
    /// Flows that the same fault stops, and that the fix must not let through.
    pub controls: Vec<(Client, Symptom)>,
    /// More arguments for `svctrace trace`.
    pub options: Vec<String>,
    /// Seconds that the fault takes to show, where that is more than the usual timeout.
    pub takes: u64,
    /// One tracer watches all nodes, as on a machine whose nodes are containers.
    pub one_tracer: bool,
    /// Findings that flows of no client may have, such as a server's own queries.
    pub side_effects: Vec<&'static str>,
    /// More demands on the whole trace of the fault.
    pub checks: Vec<Arc<Check>>,
    /// Undoes machine-wide changes, whatever the outcome.
    pub cleanup: Option<Step>,
    /// It loads the processors, or measures what other scenarios would disturb.
    pub is_solitary: bool,
    /// Takes the place of the usual two traces, to test the tracer itself rather than a diagnosis.
    pub drill: Option<Arc<Drill>>,
}

pub enum Act {
    Try(Box<Attempt>),
    Change(Step),
}

/// One client's run.
pub struct Attempt {
    pub client: Client,
    pub symptom: Symptom,
    /// For the whole trace: one node's, or all nodes' merged.
    pub expect: Expect,
    /// For one node's trace alone. A node without an entry must only not be wrong.
    pub alone: Vec<(usize, Expect)>,
}

pub enum Fix {
    /// Run the commands that the finding gives. The step is for when a lesser finding gives none.
    Printed(Step),
    By(Step),
}

impl Case {
    pub fn healthy() -> Self {
        Self::default()
    }

    pub fn fault(step: impl Into<Step>) -> Self {
        Self { fault: Some(step.into()), ..Self::default() }
    }

    pub fn drill(self, drill: impl Fn(&Play) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { drill: Some(Arc::new(drill)), ..self }
    }

    pub fn needs(mut self, features: impl IntoIterator<Item = Feature>) -> Self {
        self.needs.extend(features);
        self
    }

    pub fn works(self, client: Client) -> Self {
        self.attempt(client, Symptom::Works, Expect::ok())
    }

    pub fn attempt(mut self, client: Client, symptom: Symptom, expect: Expect) -> Self {
        self.script.push(Act::Try(Box::new(Attempt {
            client,
            symptom,
            expect,
            alone: Vec::new(),
        })));
        self
    }

    /// What one node's trace alone must say of the last attempt.
    pub fn alone(mut self, node: &Node, expect: Expect) -> Self {
        let Some(Act::Try(attempt)) = self.script.last_mut() else {
            panic!("`alone` must follow an attempt");
        };
        attempt.alone.push((node.index, expect));
        self
    }

    pub fn meanwhile(mut self, step: impl Into<Step>) -> Self {
        self.script.push(Act::Change(step.into()));
        self
    }

    pub fn printed_fix(self, equivalent: impl Into<Step>) -> Self {
        Self { fix: Some(Fix::Printed(equivalent.into())), ..self }
    }

    pub fn still_blocked(mut self, control: Client, symptom: Symptom) -> Self {
        self.controls.push((control, symptom));
        self
    }

    pub fn fix(self, step: impl Into<Step>) -> Self {
        Self { fix: Some(Fix::By(step.into())), ..self }
    }

    /// Options separated by spaces.
    pub fn options(mut self, options: impl AsRef<str>) -> Self {
        self.options.extend(options.as_ref().split(' ').map(String::from));
        self
    }

    pub fn takes(self, seconds: u64) -> Self {
        Self { takes: seconds, ..self }
    }

    pub fn one_tracer(self) -> Self {
        Self { one_tracer: true, ..self }
    }

    pub fn alone_on_machine(self) -> Self {
        Self { is_solitary: true, ..self }
    }

    pub fn side_effects(self, causes: &[&'static str]) -> Self {
        Self { side_effects: causes.to_vec(), ..self }
    }

    pub fn check(mut self, check: impl Fn(&Trace) -> Result<()> + Send + Sync + 'static) -> Self {
        self.checks.push(Arc::new(check));
        self
    }

    pub fn machine_wide(self, cleanup: Step) -> Self {
        Self { cleanup: Some(cleanup), ..self.needs([Feature::Guest]) }
    }

    pub fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.script.iter().filter_map(|act| match act {
            Act::Try(attempt) => Some(&**attempt),
            Act::Change(_) => None,
        })
    }
}
