//! Every scenario, a file for each family.

mod command_line;
mod healthy;
mod overload;
mod reply;

use crate::scenario::{Catalogue, Scenario};

/// What every family's file uses.
mod prelude {
    pub use crate::case::Case;
    pub use crate::client::Symptom::*;
    pub use crate::client::{Client, Turn, dns};
    pub use crate::judge::Expect;
    pub use crate::plan::Protocol::*;
    pub use crate::plan::*;
    pub use crate::play::Play;
    pub use crate::scenario::Catalogue;
    pub use crate::server::Server;
}

pub fn all() -> Vec<Scenario> {
    let mut all = Catalogue::default();
    for family in [healthy::add, reply::add, command_line::add, overload::add] {
        family(&mut all);
    }
    all.0
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_unique() {
        let mut names = std::collections::HashSet::new();
        for scenario in super::all() {
            assert!(names.insert(scenario.name.clone()), "{} is there twice", scenario.name);
        }
    }
}
