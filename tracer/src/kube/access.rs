//! Which cluster to talk to, and as whom.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::text::printable;

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

#[derive(Clone, Debug, Default)]
pub struct Access {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
}

impl Access {
    /// There is a kubeconfig or a service account to try.
    pub fn is_configured(&self) -> bool {
        self.has_kubeconfig() || has_service_account()
    }

    fn has_kubeconfig(&self) -> bool {
        self.kubeconfig.is_some()
            || self.context.is_some()
            || env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty())
            || env::home_dir().is_some_and(|home| home.join(".kube/config").exists())
    }

    /// Reads the configuration. Nothing is sent yet, but a credential plugin may run.
    pub async fn client(&self) -> Result<Client> {
        let config = if self.has_kubeconfig() {
            let file =
                self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
            let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
            Config::from_custom_kubeconfig(file, &options).await?
        } else {
            Config::incluster()
                .ok()
                .context("no kubeconfig: give --kubeconfig or set KUBECONFIG")?
        };
        Client::try_from(config).map_err(explain)
    }
}

fn has_service_account() -> bool {
    env::var_os("KUBERNETES_SERVICE_HOST").is_some()
        && std::path::Path::new(SERVICE_ACCOUNT_TOKEN).exists()
}

/// One line: the API server's own words, or the failure at the bottom of the HTTP stack.
pub fn explain(error: kube::Error) -> anyhow::Error {
    let text = match error {
        kube::Error::Api(status) if !status.message.is_empty() => status.message,
        kube::Error::Api(status) => format!("HTTP status {}", status.code),
        other => anyhow::Error::new(other).root_cause().to_string(),
    };
    anyhow!("{}", printable(text.trim()))
}
