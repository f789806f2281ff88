use serde_json::{Value, json};

use super::Index;
use super::objects::Object;
use super::table::Table;
use events::Protocol::{Tcp, Udp};
use events::cluster::{Holder, ServiceSpec};

fn list<T: Object>(table: &mut Table<T>, objects: &[Value]) {
    table.begin_list();
    for object in objects {
        table.put(serde_json::from_value(object.clone()).unwrap());
    }
    table.end_list();
}

fn pod(name: &str, address: &str, app: &str) -> Value {
    json!({
        "metadata": {"namespace": "shop", "name": name, "labels": {"app": app, "tier": "web"}},
        "spec": {"nodeName": "n1", "containers": [{"ports": [{"name": "web", "containerPort": 8080}]}]},
        "status": {"podIP": address, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

pub fn cluster() -> Index {
    let mut index = Index::default();
    let node = json!({"metadata": {"name": "n1"}, "status": {"addresses": [
        {"type": "InternalIP", "address": "192.0.2.1"}, {"type": "Hostname", "address": "n1"}]}});
    let service = json!({"metadata": {"namespace": "shop", "name": "cart"}, "spec": {
        "clusterIP": "10.96.0.7", "clusterIPs": ["10.96.0.7", "fd96::7"], "selector": {"app": "cart"},
        "externalTrafficPolicy": "Local",
        "ports": [{"name": "http", "port": 80, "targetPort": "web", "nodePort": 30080},
                  {"name": "quic", "port": 80, "protocol": "UDP", "targetPort": 443}]}});
    let labels = json!({"kubernetes.io/service-name": "cart"});
    let slice = json!({"metadata": {"namespace": "shop", "name": "cart-x", "labels": labels},
        "ports": [{"name": "http", "port": 8080}],
        "endpoints": [{"addresses": ["10.0.0.2"], "nodeName": "n1", "targetRef": {"name": "a"}}]});
    let empty = json!({"metadata": {"namespace": "shop", "name": "cart-y", "labels": labels},
        "ports": null, "endpoints": null});
    let mut agent = pod("agent", "192.0.2.1", "agent");
    agent["spec"]["hostNetwork"] = true.into();
    list(&mut index.nodes, &[node]);
    list(&mut index.services, &[service]);
    list(&mut index.slices, &[slice, empty]);
    list(&mut index.pods, &[pod("a", "10.0.0.2", "cart"), agent]);
    index
}

pub fn with_nodes(count: usize) -> Index {
    let mut index = cluster();
    let node = |number| json!({"metadata": {"name": format!("n{number}")}});
    list(&mut index.nodes, &Vec::from_iter((1..=count).map(node)));
    index
}

fn spec(index: &Index, address: &str) -> ServiceSpec {
    index.service_at(Tcp, address.parse().unwrap()).unwrap()
}

#[test]
fn each_address_has_its_holder() {
    let index = cluster();
    let holder = |address: &str, port| index.holder(address.parse().unwrap(), port);
    let service = |name: &str| Some(Holder::Service(name.into()));
    assert_eq!(holder("10.96.0.7", Some((Udp, 80))), service("shop/cart:quic"));
    assert_eq!(holder("fd96::7", Some((Tcp, 81))), service("shop/cart"));
    assert_eq!(holder("192.0.2.1", Some((Tcp, 30080))), service("shop/cart:http"));
    assert_eq!(holder("192.0.2.1", Some((Udp, 30080))), Some(Holder::Node("n1".into())));
    assert_eq!(holder("10.0.0.2", Some((Tcp, 30080))), Some(Holder::Pod("shop/a".into())));
    assert_eq!(holder("10.0.0.3", None), None);
}

#[test]
fn endpoints_and_policy_depend_on_the_address() {
    let index = cluster();
    let (inside, outside) = (spec(&index, "10.96.0.7:80"), spec(&index, "192.0.2.1:30080"));
    assert_eq!((inside.is_local, outside.is_local, inside.changed), (false, true, None));
    assert_eq!(inside.endpoints[0].address.to_string(), "10.0.0.2:8080");
    assert_eq!(inside.endpoints[0].node_addresses[0].to_string(), "192.0.2.1");
    assert_eq!(inside.pods.unwrap().ready, 1);
    assert_eq!(spec(&index, "[fd96::7]:80").endpoints, []);
}

#[test]
fn a_deleted_pod_keeps_its_address_until_another_takes_it() {
    let mut index = cluster();
    let holder = |index: &Index| index.holder("10.0.0.2".parse().unwrap(), None);
    list(&mut index.pods, &[]);
    assert_eq!((holder(&index), index.pod("shop/a")), (Some(Holder::Pod("shop/a".into())), None));
    list(&mut index.pods, &[pod("b", "10.0.0.2", "carts")]);
    assert_eq!(holder(&index), Some(Holder::Pod("shop/b".into())));

    let nearest = spec(&index, "10.96.0.7:80").pods.unwrap().nearest.unwrap();
    assert_eq!((&*nearest.pod, nearest.labels), ("shop/b", vec!["app=carts".into()]));
}

#[test]
fn a_deleted_slice_counts_as_a_change() {
    let mut index = cluster();
    list(&mut index.slices, &[]);
    let service = spec(&index, "10.96.0.7:80");
    assert!(service.endpoints.is_empty() && service.changed.is_some());
}
