//! A named way to fill in a lab.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use crate::case::Case;
use crate::feature::Feature;
use crate::plan::{Dice, Lab, Layout};
use crate::play::{Play, Settings};
use crate::stage::Stage;

type Describe = dyn Fn(&mut Lab) -> Case + Send + Sync;

pub struct Scenario {
    /// Such as `reply/bridged-udp/bridged+ipv6`.
    pub name: String,
    layout: Layout,
    describe: Arc<Describe>,
}

#[derive(Default)]
pub struct Catalogue(pub Vec<Scenario>);

impl Catalogue {
    /// Adds one scenario for each layout.
    pub fn add(
        &mut self,
        name: &str,
        layouts: &[Layout],
        describe: impl Fn(&mut Lab) -> Case + Send + Sync + 'static,
    ) {
        let describe: Arc<Describe> = Arc::new(describe);
        self.0.extend(layouts.iter().map(|&layout| Scenario {
            name: format!("{name}/{}", layout.name()),
            layout,
            describe: describe.clone(),
        }));
    }
}

impl Scenario {
    /// A filter is part of a name. One that ends in `$` is its end.
    pub fn matches(&self, filter: &str) -> bool {
        matches(&self.name, filter)
    }

    pub fn needs(&self) -> Vec<Feature> {
        self.layout.needs().chain(self.case().needs).collect()
    }

    pub fn is_solitary(&self) -> bool {
        self.needs().contains(&Feature::Guest) || self.case().is_solitary
    }

    pub fn missing_feature(&self) -> Option<Feature> {
        self.needs().into_iter().find(|feature| !feature.is_present())
    }

    /// Hands `work` an empty stage and the plan for it, and clears the stage afterwards.
    pub fn with_play<T>(&self, settings: &Settings, work: impl FnOnce(&Play) -> T) -> Result<T> {
        let (lab, case) = self.plan(settings.seed);
        let stage = Stage::new(&self.tag())?;
        let name = &self.name;
        let (log, found) = Default::default();
        Ok(work(&Play { name, settings, lab: &lab, case: &case, stage, log, found }))
    }

    /// As it is with the default seed.
    pub fn case(&self) -> Case {
        self.plan(0).1
    }

    /// Ends its namespaces' names. It never changes, since the corpus holds those names.
    pub fn tag(&self) -> String {
        Dice::new(&self.name, 0).mac()[3..11].replace(':', "")
    }

    fn plan(&self, seed: u64) -> (Lab, Case) {
        let mut lab = Lab::new(self.layout, Dice::new(&self.name, seed), &self.tag());
        let case = (self.describe)(&mut lab);
        (lab, case)
    }
}

/// A filter is any part of a name, and a final `$` anchors it.
pub fn matches(name: &str, filter: &str) -> bool {
    format!("{name}$").contains(filter)
}

/// Where a kernel's folder of the corpus holds one node's recording. Nodes count from 0.
pub fn corpus_file(folder: &Path, scenario: &str, node: usize) -> PathBuf {
    folder.join(format!("{}.{}.pcapng.gz", scenario.replace('/', "."), node + 1))
}
