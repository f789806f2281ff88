//! Programs that stand in for a CNI's XDP and socket-level balancing. They change nothing.

use std::fs::File;

use anyhow::{Context, ensure};
use aya::EbpfLoader;
use aya::programs::{CgroupAttachMode, CgroupSockAddr, Xdp, XdpMode};

use super::{sys, tc};
use crate::feature::Feature;
use crate::plan::{Host, Step};

impl Host {
    /// Puts one on this device and one on the root cgroup, for as long as the stage lasts.
    pub fn hide_traffic(&self, device: &str) -> Step {
        let (netns, device) = (self.netns.clone(), device.to_owned());
        Step::action(move |stage| {
            ensure!(Feature::Guest.is_present(), "the root cgroup may change only in a guest");
            let mut object = EbpfLoader::new().btf(None).load(tc::OBJECT)?;
            let xdp: &mut Xdp =
                object.program_mut("pass_all").context("no XDP program")?.try_into()?;
            xdp.load()?;
            sys::within(&netns, || Ok(xdp.attach(&device, XdpMode::Skb)?))?;
            let connect = object.program_mut("cil_sock4_connect").context("no connect program")?;
            let connect: &mut CgroupSockAddr = connect.try_into()?;
            connect.load()?;
            connect.attach(File::open("/sys/fs/cgroup")?, CgroupAttachMode::Single)?;
            stage.keep("bypass", object);
            Ok(())
        })
    }
}
