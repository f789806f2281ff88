//! Attaches the programs of tests/tc-programs, which stand in for a CNI's.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail};
use aya::maps::ProgramArray;
use aya::programs::tc::{NlOptions, TcAttachOptions, qdisc_add_clsact};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, Xdp, XdpMode};
use aya::{Ebpf, EbpfLoader};
use nix::net::if_::if_nametoindex;

use super::{Stage, sys};
use crate::plan::{Host, Step};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/tc-programs.bpf.o");

#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    /// A classic filter with this priority.
    Clsact(u16),
    /// Behind the TCX programs that are there already.
    Tcx,
    /// On a netkit primary. Its ingress is what the peer sends.
    Netkit,
    Xdp {
        is_generic: bool,
    },
}

/// The one Service that a program knows.
#[derive(Clone, Copy)]
pub struct Frontend {
    pub address: SocketAddr,
    pub backend: Option<SocketAddr>,
}

pub(super) fn load(address: u32, device: u32, service: Option<Frontend>) -> Result<Ebpf> {
    let words = |end: Option<SocketAddr>| {
        let Some(end) = end else { return [0; 5] };
        let [a, b, c, d] = match end.ip() {
            IpAddr::V4(ip) => [ip.to_bits(), 0, 0, 0],
            IpAddr::V6(ip) => [96, 64, 32, 0].map(|shift| (ip.to_bits() >> shift) as u32),
        }
        .map(u32::to_be);
        [a, b, c, d, end.port().to_be().into()]
    };
    let service = [service.map(|it| it.address), service.and_then(|it| it.backend)].map(words);
    let mut loader = EbpfLoader::new();
    loader
        .btf(None)
        .override_global("ADDRESS", &address, true)
        .override_global("DEVICE", &device, true);
    Ok(loader.override_global("SERVICE", &service, true).load(OBJECT)?)
}

fn load_classifier<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier> {
    let program: &mut SchedClassifier =
        object.program_mut(name).context("no such tc program")?.try_into()?;
    program.load()?;
    Ok(program)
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
    pub service: Option<Frontend>,
}

impl TcProgram {
    pub fn on_ingress(name: &'static str, hook: Hook, device: &str, address: IpAddr) -> Self {
        Self {
            name,
            hook,
            device: device.into(),
            egress: false,
            address,
            divert_to: None,
            service: None,
        }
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
            Hook::Netkit => panic!("a netkit program goes with its device"),
            Hook::Tcx | Hook::Xdp { .. } => Step::action(move |stage| {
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
        let divert_to = self.divert_to.as_deref().map(if_nametoindex).transpose()?;
        let mut object =
            load(u32::from_ne_bytes(address.octets()), divert_to.unwrap_or(0), self.service)?;
        if let Hook::Xdp { is_generic } = self.hook {
            let program: &mut Xdp =
                object.program_mut(self.name).context("no such XDP program")?.try_into()?;
            program.load()?;
            program
                .attach(&self.device, if is_generic { XdpMode::Skb } else { XdpMode::Driver })?;
            stage.keep(self.key(), object);
            return Ok(());
        }
        if matches!(self.name, "cil_from_container" | "cali_tc_preamble") {
            // The kernel empties the array when its last descriptor is closed.
            for (index, name) in (0..).zip(["send_drop_notify", "calico_tc_main"]) {
                let tail = load_classifier(&mut object, name)?.fd()?.try_clone()?;
                ProgramArray::try_from(object.map_mut("CALLS").context("no tail calls")?)?
                    .set(index, &tail, 0)?;
            }
        }
        let program = load_classifier(&mut object, self.name)?;
        match self.hook {
            Hook::Netkit => sys::attach_to_netkit(
                if_nametoindex(&*self.device)?,
                program.fd()?.as_fd(),
                self.egress,
            )?,
            _ => self.attach_to_tc(stage, program)?,
        }
        stage.keep(format!("{} maps", self.key()), object);
        Ok(())
    }

    fn attach_to_tc(&self, stage: &Stage, program: &mut SchedClassifier) -> Result<()> {
        let direction = if self.egress { TcAttachType::Egress } else { TcAttachType::Ingress };
        let options = match self.hook {
            Hook::Clsact(priority) => {
                // The qdisc may be there already; any other error comes again on attaching.
                let _ = qdisc_add_clsact(&self.device);
                TcAttachOptions::Netlink(NlOptions { priority, ..NlOptions::default() })
            }
            _ => TcAttachOptions::TcxOrder(LinkOrder::last()),
        };
        let link = program.attach_with_options(&self.device, direction, options)?;
        let link = program.take_link(link)?;
        match self.hook {
            // Dropped later, it would delete a filter in whatever namespace the thread was then in.
            Hook::Clsact(_) => std::mem::forget(link),
            _ => stage.keep(self.key(), link),
        }
        Ok(())
    }
}
