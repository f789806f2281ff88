//! Attaches the programs of tests/tc-programs, which stand in for a CNI's.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use aya::EbpfLoader;
use aya::programs::tc::{NlOptions, TcAttachOptions, qdisc_add_clsact};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};

use super::{Stage, sys};
use crate::plan::{Host, Step};

pub(super) static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/tc-programs.bpf.o");

#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    /// A classic filter with this priority.
    Clsact(u16),
    /// Behind the TCX programs that are there already.
    Tcx,
}

#[derive(Clone)]
pub struct TcProgram {
    pub name: &'static str,
    pub hook: Hook,
    pub device: String,
    pub egress: bool,
    /// The program's `ADDRESS`.
    pub address: IpAddr,
    /// The program's `DEVICE`.
    pub divert_to: Option<String>,
}

impl TcProgram {
    pub fn on_ingress(name: &'static str, hook: Hook, device: &str, address: IpAddr) -> Self {
        Self { name, hook, device: device.into(), egress: false, address, divert_to: None }
    }

    pub fn attach(&self, host: &Host) -> Step {
        let (program, netns) = (self.clone(), host.netns.clone());
        Step::action(move |stage| sys::within(&netns, || program.attach_here(stage)))
    }

    pub fn detach(&self, host: &Host) -> Step {
        let (key, direction) = (self.key(), if self.egress { "egress" } else { "ingress" });
        match self.hook {
            Hook::Clsact(priority) => {
                host.tc(format!("filter del dev {} {direction} pref {priority}", self.device))
            }
            Hook::Tcx => Step::action(move |stage| {
                stage.discard(&key);
                Ok(())
            }),
        }
    }

    fn key(&self) -> String {
        format!("tc {} {} {}", self.device, self.egress, self.name)
    }

    fn attach_here(&self, stage: &Stage) -> Result<()> {
        let IpAddr::V4(address) = self.address else {
            bail!("the lab's tc programs are IPv4 only")
        };
        let divert_to = self.divert_to.as_deref().map(nix::net::if_::if_nametoindex).transpose()?;
        let mut object = EbpfLoader::new()
            .btf(None)
            .override_global("ADDRESS", &u32::from_ne_bytes(address.octets()), true)
            .override_global("DEVICE", &divert_to.unwrap_or(0), true)
            .load(OBJECT)?;
        let program: &mut SchedClassifier =
            object.program_mut(self.name).context("no such tc program")?.try_into()?;
        program.load()?;
        let direction = if self.egress { TcAttachType::Egress } else { TcAttachType::Ingress };
        let options = match self.hook {
            Hook::Tcx => TcAttachOptions::TcxOrder(LinkOrder::last()),
            Hook::Clsact(priority) => {
                // The qdisc may be there already; any other error comes again on attaching.
                let _ = qdisc_add_clsact(&self.device);
                TcAttachOptions::Netlink(NlOptions { priority, ..NlOptions::default() })
            }
        };
        let link = program.attach_with_options(&self.device, direction, options)?;
        let link = program.take_link(link)?;
        match self.hook {
            Hook::Tcx => stage.keep(self.key(), link),
            // Dropped later, it would delete a filter in whatever namespace the thread was then in.
            Hook::Clsact(_) => std::mem::forget(link),
        }
        Ok(())
    }
}
