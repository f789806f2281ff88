//! Programs on the root cgroup, which stand in for a CNI's balancing at the socket.

use std::fs::File;

use anyhow::{Context, ensure};
use aya::programs::{CgroupAttachMode, CgroupSockAddr};

use super::tc::{Frontend, load};
use crate::feature::Feature;
use crate::plan::Step;

/// They take the place of any earlier ones, and last as long as the stage.
pub fn balance(programs: &[&'static str], service: Option<Frontend>) -> Step {
    let programs = programs.to_vec();
    Step::action(move |stage| {
        ensure!(Feature::Guest.is_present(), "the root cgroup may change only in a guest");
        stage.discard("cgroup");
        let mut object = load(0, 0, service)?;
        for name in &programs {
            let program: &mut CgroupSockAddr =
                object.program_mut(name).context("no such program")?.try_into()?;
            program.load()?;
            program.attach(File::open("/sys/fs/cgroup")?, CgroupAttachMode::Single)?;
        }
        stage.keep("cgroup", object);
        Ok(())
    })
}
