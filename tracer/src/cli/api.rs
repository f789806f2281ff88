//! The options for the Kubernetes API, and its part in a session.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::args;
use crate::kube::{Access, Cluster, hidden_by_sudo};
use crate::node::{Namespaces, links};
use events::link::Namespace;
use events::select::Selection;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Kubernetes API")]
#[group(id = "api")]
pub struct Args {
    /// Ask this cluster [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Use this context of the kubeconfig
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// How long findings wait for the API's first answers
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = args::timeout)]
    kube_wait: Duration,
}

/// For the commands that can do without the API.
#[derive(clap::Args, Clone, Debug)]
#[group(id = "optional-api")]
pub struct Optional {
    #[command(flatten)]
    api: Args,
    /// Ask no API; names then come from the node alone
    #[arg(long, conflicts_with_all = ["kubeconfig", "context"], help_heading = "Kubernetes API")]
    no_kube: bool,
}

impl Args {
    pub fn access(&self) -> Result<Access> {
        if let Some(path) = &self.kubeconfig {
            std::fs::metadata(path)
                .with_context(|| format!("cannot read the kubeconfig {}", path.display()))?;
        }
        Ok(Access { kubeconfig: self.kubeconfig.clone(), context: self.context.clone() })
    }

    /// For a command that runs outside the cluster.
    pub fn watch(&self, selection: &Selection) -> Result<Cluster> {
        Ok(Cluster::watch(self.access()?, self.kube_wait, selection.clone(), Vec::new))
    }
}

impl Optional {
    pub fn needed_for(&self, option: &str) -> Result<Access> {
        let access = Some(self.api.access()?).filter(Access::is_configured);
        access.with_context(|| {
            format!("{option} needs the Kubernetes API: give --kubeconfig or set KUBECONFIG")
        })
    }

    /// Returns at once, and with `None` where there is no API to try.
    pub fn watch(
        &self,
        namespaces: &Arc<Namespaces>,
        selection: &Selection,
    ) -> Result<Option<Cluster>> {
        let (access, namespaces) = (self.api.access()?, namespaces.clone());
        let is_wanted = !self.no_kube && access.is_configured();
        if let Some(advice) = hidden_by_sudo().filter(|_| !is_wanted && !self.no_kube) {
            super::say(format_args!(
                "note: names from the Kubernetes API need a kubeconfig, and {advice}"
            ));
        }
        let own = move || addresses(&namespaces);
        Ok(is_wanted.then(|| Cluster::watch(access, self.api.kube_wait, selection.clone(), own)))
    }
}

/// None where the fence holds pods alone, and so says nothing of the node.
fn addresses(namespaces: &Namespaces) -> Vec<IpAddr> {
    let read = |netns| {
        let links = namespaces.enter(netns, links::list).flatten().ok()?;
        let found = Namespace { links, ..Namespace::default() };
        (netns == namespaces.host() || found.is_node()).then_some(found.links)
    };
    let links = namespaces.ids().into_iter().filter_map(read).flatten();
    links.flat_map(|link| link.addresses).map(|net| net.addr()).collect()
}
