//! Plays one of the founding reports from start to finish.

use anyhow::{Result, ensure};

use crate::guest::{Guest, Series};
use crate::lab::Lab;

/// The lab's exit status when the scenario cannot be staged on the running kernel.
const KERNEL_LACKS_FEATURE: i32 = 3;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Demo {
    /// DNS fails only on the node that runs the DNS pod
    #[default]
    BridgedReply,
    /// Pods reach Services only on their own node, while ping works everywhere
    TunnelChecksum,
    /// A NodePort answers only on the pod's node
    NodePort,
    /// A CNI's tc program keeps pods from the node-local DNS cache
    NodeLocalDns,
    /// DNS over UDP is refused while TCP works
    NoEndpoints,
}

impl Demo {
    fn scenario(self) -> &'static str {
        match self {
            Self::BridgedReply => "reply/bridged-udp/bridged$",
            Self::TunnelChecksum => "tunnel/inner-checksum/routed+vxlan$",
            Self::NodePort => "tunnel/node-port-checksum/routed+vxlan$",
            Self::NodeLocalDns => "tc/node-local-dns-dropped-clsact/routed$",
            Self::NoEndpoints => "service/no-udp-endpoints/bridged$",
        }
    }

    pub fn play(self, guest: Option<Series>) -> Result<()> {
        let lab = Lab::build()?;
        let args = ["--demo", self.scenario()].map(String::from);
        let show = |line: &str| println!("{line}");
        let mut status = KERNEL_LACKS_FEATURE;
        if guest.is_none() {
            status = lab.run_here(&args, show)?;
        }
        if status == KERNEL_LACKS_FEATURE {
            let series = guest.unwrap_or(Series::Linux6_12);
            eprintln!("Booting a Linux {} guest", series.name());
            status = lab.run_in(&Guest::new(series), &args, show)?;
        }
        ensure!(status == 0, "the demo did not go as it should");
        Ok(())
    }
}
