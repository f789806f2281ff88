//! Puts the tc programs first on the devices that matter most.
//!
//! tc sees a packet before other people's programs and the qdisc do, but attaching it costs an RCU
//! grace period or a qdisc for each device. So it goes on a node's bridges, tunnels and uplinks, and
//! on pod veths while they are few. The tracepoints cover every other device.

mod choice;
mod clsact;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use aya::Ebpf;
use aya::programs::links::LinkOrder;
use aya::programs::tc::{SchedClassifierLink, TcAttachOptions};
use aya::programs::{ProgramError, SchedClassifier, TcAttachType};
use foldhash::HashMap;

use super::probes::{explain, find, load_judge, miss};
use crate::node::{Namespaces, links};
use events::link::Link;
use events::observation::MARKED_PROGRAMS;
use events::stream::Coverage;

const MOST_DEVICES: usize = 32;
const HOOKS: [(&str, TcAttachType); 2] =
    [("svctrace_in", TcAttachType::Ingress), ("svctrace_out", TcAttachType::Egress)];

/// For each namespace, device and direction, the ids of the programs that our markers follow.
pub type Markers = HashMap<(u32, u32, bool), Vec<u32>>;

/// Everything is detached when this is dropped.
pub struct Attachments {
    namespaces: Arc<Namespaces>,
    plan: Plan,
    /// By namespace and index, each device that has been tried.
    tried: BTreeMap<(u32, u32), Hold>,
    /// The namespaces in which killed runs may have left filters.
    swept: Vec<u32>,
    pub markers: Markers,
}

/// What keeps the programs on one device.
enum Hold {
    Tcx { _links: Vec<SchedClassifierLink> },
    Clsact(clsact::Filters),
    Refused,
}

pub struct Plan {
    pub namespaces: Vec<u32>,
    pub has_tcx: bool,
    /// There are no tracepoints to fall back on.
    pub is_only_probe: bool,
    /// The id of a map that lives exactly as long as this process.
    pub owner: u32,
}

impl Attachments {
    pub fn new(
        ebpf: &mut Ebpf,
        namespaces: Arc<Namespaces>,
        plan: Plan,
        coverage: &mut Coverage,
    ) -> Self {
        let (tried, swept, markers) = Default::default();
        let mut attached = Self { namespaces, plan, tried, swept, markers };
        let judge = load_judge(ebpf, "svctrace_tc", "TC_JUDGE", SchedClassifier::load);
        let load = |(name, _)| loaded(ebpf, name).map(drop).map_err(|error| explain(&error));
        if let Err(why) = judge.and_then(|()| HOOKS.into_iter().try_for_each(load)) {
            miss(coverage, "tc", why);
            return attached;
        }
        attached.attach_everywhere(ebpf, coverage);
        if attached.devices().next().is_some() {
            coverage.attached.push("tc".into());
        }
        attached
    }

    /// Namespace and index of each device that has both programs.
    pub fn devices(&self) -> impl Iterator<Item = (u32, u32)> {
        self.tried.iter().filter(|(_, hold)| !matches!(hold, Hold::Refused)).map(|(&at, _)| at)
    }

    /// Takes in the devices made since the last call, where no tracepoint covers them.
    pub fn follow_devices(&mut self, ebpf: &mut Ebpf, coverage: &mut Coverage) {
        if self.plan.is_only_probe {
            self.attach_everywhere(ebpf, coverage);
        }
    }

    fn attach_everywhere(&mut self, ebpf: &mut Ebpf, coverage: &mut Coverage) {
        let namespaces = self.namespaces.clone();
        for netns in self.plan.namespaces.clone() {
            if let Err(error) =
                namespaces.enter(netns, || self.attach_here(ebpf, netns, coverage)).flatten()
            {
                log::debug!("no tc programs in namespace {netns}: {error}");
            }
        }
    }

    fn attach_here(
        &mut self,
        ebpf: &mut Ebpf,
        netns: u32,
        coverage: &mut Coverage,
    ) -> io::Result<()> {
        let Plan { has_tcx, is_only_probe, .. } = self.plan;
        let links = links::list()?;
        // A device's filters go with it.
        let is_present = |index| links.iter().any(|link| link.index == index);
        self.tried.retain(|&(place, index), _| place != netns || is_present(index));
        let mut chosen = choice::among(&links, is_only_probe);
        chosen.retain(|link| !self.tried.contains_key(&(netns, link.index)));
        if !has_tcx && !chosen.is_empty() && !self.swept.contains(&netns) {
            self.swept.push(netns);
            clsact::remove_abandoned()?;
        }
        for link in chosen {
            if !is_only_probe && self.devices().count() >= MOST_DEVICES {
                break;
            }
            let hold = if has_tcx {
                self.attach_tcx(ebpf, netns, link).map_err(|error| explain(&error))
            } else {
                attach_clsact(ebpf, link, self.plan.owner).map_err(|error| error.to_string())
            };
            let hold = hold.unwrap_or_else(|why| {
                match is_only_probe {
                    true => miss(coverage, &format!("tc on {}", link.name), why),
                    false => log::debug!("{} is left to the tracepoints: {why}", link.name),
                }
                Hold::Refused
            });
            self.tried.insert((netns, link.index), hold);
        }
        Ok(())
    }

    fn attach_tcx(
        &mut self,
        ebpf: &mut Ebpf,
        netns: u32,
        link: &Link,
    ) -> Result<Hold, ProgramError> {
        let mut links = Vec::new();
        for (name, hook) in HOOKS {
            links.push(link_tcx(ebpf, name, link, hook, LinkOrder::first())?);
            // Only a probe that sees drops reads the markers.
            if self.plan.is_only_probe {
                continue;
            }
            match place_markers(ebpf, link, hook, &mut links) {
                Ok(followed) => {
                    self.markers
                        .insert((netns, link.index, hook == TcAttachType::Egress), followed);
                }
                Err(error) => log::debug!("no markers on {}: {}", link.name, explain(&error)),
            }
        }
        Ok(Hold::Tcx { _links: links })
    }
}

fn place_markers(
    ebpf: &mut Ebpf,
    link: &Link,
    hook: TcAttachType,
    links: &mut Vec<SchedClassifierLink>,
) -> Result<Vec<u32>, ProgramError> {
    let (_, programs) = SchedClassifier::query_tcx(&link.name, hook)?;
    let others = programs.iter().filter(|program| !program.name().starts_with(b"svctrace"));
    let followed: Vec<u32> = others.map(|program| program.id()).take(MARKED_PROGRAMS).collect();
    for (number, &id) in (1..).zip(&followed) {
        let order = LinkOrder::after_program_id(super::sys::program_id(id));
        links.push(link_tcx(ebpf, &format!("svctrace_mark{number}"), link, hook, order)?);
    }
    Ok(followed)
}

fn attach_clsact(ebpf: &mut Ebpf, link: &Link, owner: u32) -> io::Result<Hold> {
    let mut descriptor = |name| loaded(ebpf, name)?.fd()?.try_clone().map_err(ProgramError::from);
    let [ingress, egress] = HOOKS.map(|(name, _)| descriptor(name).map_err(io::Error::other));
    clsact::Filters::add(link.index, owner, [&ingress?, &egress?]).map(Hold::Clsact)
}

impl Drop for Attachments {
    fn drop(&mut self) {
        for ((netns, _), hold) in std::mem::take(&mut self.tried) {
            let Hold::Clsact(filters) = hold else { continue };
            // A device's index means another device in any other namespace.
            if let Err(error) = self.namespaces.enter(netns, || filters.remove()).flatten() {
                log::debug!("tc filters in namespace {netns} were not removed: {error}");
            }
        }
        // A run that was killed just before this one began may not have looked dead then.
        for &netns in &self.swept {
            if let Err(error) = self.namespaces.enter(netns, clsact::remove_abandoned).flatten() {
                log::debug!("abandoned tc filters in namespace {netns} remain: {error}");
            }
        }
    }
}

fn loaded<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier, ProgramError> {
    let program: &mut SchedClassifier = find(ebpf, name)?;
    if program.fd().is_err() {
        program.load()?;
    }
    Ok(program)
}

fn link_tcx(
    ebpf: &mut Ebpf,
    name: &str,
    link: &Link,
    hook: TcAttachType,
    order: LinkOrder,
) -> Result<SchedClassifierLink, ProgramError> {
    let program = loaded(ebpf, name)?;
    let id = program.attach_with_options(&link.name, hook, TcAttachOptions::TcxOrder(order))?;
    program.take_link(id)
}
