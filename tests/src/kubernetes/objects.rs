//! Kubernetes objects. Each key is `namespace/name`.

use std::net::IpAddr;

use serde_json::{Value, json};

pub fn object(version: &str, kind: &str, key: &str) -> Value {
    let metadata = match key.split_once('/') {
        Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
        None => json!({"name": key}),
    };
    json!({"apiVersion": version, "kind": kind, "metadata": metadata})
}

pub fn node(name: &str, address: IpAddr) -> Value {
    let mut node = object("v1", "Node", name);
    node["status"] = json!({"addresses": [{"type": "InternalIP", "address": address}]});
    node
}

/// It declares port 53 as CoreDNS's pods do, and port 80.
pub fn pod(key: &str, app: &str, node: &str) -> Value {
    let mut pod = object("v1", "Pod", key);
    pod["metadata"]["labels"] = json!({"app": app});
    pod["spec"] = json!({"nodeName": node, "automountServiceAccountToken": false, "containers": [{
        "name": "main",
        "image": "localhost/busybox:lab",
        "ports": [
            {"name": "dns", "containerPort": 53, "protocol": "UDP"},
            {"name": "dns-tcp", "containerPort": 53},
            {"name": "http", "containerPort": 80},
        ],
    }]});
    pod
}

/// With the status that a kubelet would report.
pub fn running(mut pod: Value, address: IpAddr) -> Value {
    pod["status"] = json!({
        "phase": "Running",
        "podIP": address,
        "podIPs": [{"ip": address}],
        "conditions": [{"type": "Ready", "status": "True"}],
    });
    pod
}

pub fn crashing(mut pod: Value) -> Value {
    pod["status"]["conditions"][0]["status"] = "False".into();
    pod["status"]["containerStatuses"] = json!([{
        "name": "main", "image": "localhost/busybox:lab", "imageID": "", "restartCount": 7,
        "ready": false, "state": {"waiting": {"reason": "CrashLoopBackOff"}},
    }]);
    pod
}

pub fn service(key: &str, app: &str, address: IpAddr, ports: Value) -> Value {
    let mut service = object("v1", "Service", key);
    service["spec"] = json!({"clusterIP": address, "selector": {"app": app}, "ports": ports});
    service
}

pub fn dns_ports(udp_target: &str) -> Value {
    json!([
        {"name": "dns", "port": 53, "protocol": "UDP", "targetPort": udp_target},
        {"name": "dns-tcp", "port": 53, "targetPort": "dns-tcp"},
    ])
}

pub fn http_port() -> Value {
    json!([{"name": "http", "port": 80, "targetPort": "http"}])
}
