//! The pod that a tracer runs in.

use std::time::Duration;

use serde_json::{Value, json};

/// What `cargo xtask dist` names the image. A name with no registry would be fetched from a public
/// one, and then run with every privilege.
pub const DEFAULT_IMAGE: &str = concat!("localhost/svctrace:", env!("CARGO_PKG_VERSION"));
pub const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "svctrace-cluster");

#[derive(Clone, Debug)]
pub struct PodOptions {
    pub image: String,
    /// The kubelet ends the pod after this long, whatever else happens.
    pub deadline: Duration,
}

pub fn pod(name: &str, node: &str, options: &PodOptions) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": {"app.kubernetes.io/name": "svctrace", LABEL.0: LABEL.1},
        },
        "spec": {
            "nodeName": node,
            // So that it starts on a node whose pod network is the thing that is broken.
            "hostNetwork": true,
            "hostPID": true,
            "dnsPolicy": "Default",
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "activeDeadlineSeconds": options.deadline.as_secs().min(i32::MAX as u64),
            "terminationGracePeriodSeconds": 10,
            "tolerations": [{"operator": "Exists"}],
            "containers": [{
                "name": "svctrace",
                "image": options.image,
                "imagePullPolicy": "IfNotPresent",
                "command": ["svctrace", "agent", "wait"],
                "securityContext": {"privileged": true, "runAsUser": 0},
                // No request, so that it fits on a full node.
                "resources": {"requests": {"memory": "0"}, "limits": {"memory": "512Mi"}},
            }],
        },
    })
}
