//! One change to the lab, described but not yet made.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::feature::Feature;
use crate::stage::Stage;

type Action = dyn Fn(&Stage) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub enum Step {
    /// Lines for `ip`, `tc` or `bridge`. Neighbouring batches share one process.
    Batch {
        netns: String,
        program: &'static str,
        lines: String,
    },
    Run {
        netns: String,
        argv: Vec<String>,
        input: String,
    },
    Sysctl {
        netns: String,
        key: String,
        value: String,
    },
    Do(Arc<Action>),
    All(Vec<Step>),
}

impl Step {
    pub const NOTHING: Self = Self::All(Vec::new());

    pub fn action(action: impl Fn(&Stage) -> Result<()> + Send + Sync + 'static) -> Self {
        Self::Do(Arc::new(action))
    }

    /// Sets something under /proc/sys/net that holds for the whole machine.
    pub fn machine_sysctl(key: impl Into<String>, value: u32) -> Self {
        let path = format!("/proc/sys/net/{}", key.into());
        Self::action(move |_| {
            ensure!(Feature::Guest.is_present(), "{path} may change only in a guest");
            Ok(std::fs::write(&path, value.to_string())?)
        })
    }

    /// Takes all these steps at once, each in a thread that ends with it.
    pub fn at_once(steps: Vec<Step>) -> Self {
        Self::action(move |stage| {
            std::thread::scope(|scope| {
                let running: Vec<_> =
                    steps.iter().map(|it| scope.spawn(|| stage.apply(it))).collect();
                running.into_iter().try_for_each(|it| it.join().expect("no step panics"))
            })
        })
    }

    pub fn then(self, next: Self) -> Self {
        Self::All(vec![self, next])
    }

    pub fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::NOTHING }
    }

    /// Appends the single steps that this one consists of, with batches joined.
    pub fn flatten_into(&self, flat: &mut Vec<Step>) {
        match (self, flat.last_mut()) {
            (Self::All(steps), _) => steps.iter().for_each(|step| step.flatten_into(flat)),
            (
                Self::Batch { netns, program, lines },
                Some(Self::Batch { netns: last_netns, program: last_program, lines: earlier }),
            ) if netns == last_netns && program == last_program => {
                earlier.push('\n');
                earlier.push_str(lines);
            }
            _ => flat.push(self.clone()),
        }
    }
}

impl FromIterator<Step> for Step {
    fn from_iter<I: IntoIterator<Item = Step>>(steps: I) -> Self {
        Self::All(steps.into_iter().collect())
    }
}

impl<const N: usize> From<[Step; N]> for Step {
    fn from(steps: [Step; N]) -> Self {
        Self::All(steps.into())
    }
}
