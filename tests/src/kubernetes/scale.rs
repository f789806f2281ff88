//! svctrace's memory beside a large cluster.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use svctrace_lab::bench::megabytes;
use svctrace_lab::plan::nth;
use svctrace_lab::stage::{Process, output_of, sys};

use crate::objects::{self, object};
use crate::world::World;

const SERVICES: u16 = 5000;
const PODS_EACH: u16 = 4;
const LIMIT_MB: u64 = 100;

pub fn measure(world: &World) -> Result<()> {
    // The slices are made here, which is many times faster.
    drop(world.stage.take::<Process>("kube-controller-manager"));
    let network = world.lab.borrow_mut().dice.network(false);
    let application = |number: u16| {
        let app = format!("application-{number:04}");
        let mut slice =
            object("discovery.k8s.io/v1", "EndpointSlice", &format!("default/{app}-x7k2p"));
        let (mut all, mut endpoints) = (Vec::new(), Vec::new());
        for replica in 0..PODS_EACH {
            let name = format!("{app}-6d5f8c9b7d-{replica:05}");
            let address = nth(network, 1 + number * PODS_EACH + replica);
            let mut pod = objects::pod(&format!("default/{name}"), &app, "node1");
            for key in ["name", "instance", "version", "component", "part-of"] {
                pod["metadata"]["labels"][format!("app.kubernetes.io/{key}")] = app.as_str().into();
            }
            endpoints.push(
                json!({"addresses": [address], "nodeName": "node1", "targetRef": {"name": name}}),
            );
            all.push(objects::running(pod, address));
        }
        slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": app});
        slice["addressType"] = "IPv4".into();
        slice["ports"] = json!([{"name": "http", "port": 80}]);
        slice["endpoints"] = endpoints.into();
        let address = world.address(300 + number);
        all.extend([
            slice,
            objects::service(&format!("default/{app}"), &app, address, objects::http_port()),
        ]);
        all
    };
    for first in (0..SERVICES).step_by(100) {
        world.api.create(&(first..first + 100).flat_map(application).collect::<Vec<Value>>())?;
    }
    let peak = |options: &str| {
        let tracer = world.svctrace(&format!("trace {} {options}", world.fence()))?;
        tracer.await_tracing()?;
        let mut most = 0;
        for _ in 0..300 {
            most = most.max(megabytes(&tracer)?);
            std::thread::sleep(Duration::from_millis(100));
        }
        anyhow::Ok((most, tracer))
    };
    let without = peak("--no-kube")?.0;
    let (with, tracer) = peak("")?;
    println!("Memory at its highest: {with} MB, and {without} MB with --no-kube");
    // The last Service has its name only if the lists were read to their ends.
    let last = SocketAddr::new(world.address(300 + SERVICES - 1), 80).to_string();
    sys::within(&world.web.netns, || output_of(&["curl", "--max-time", "2", &last], ""))?;
    tracer.stdout.await_line(|line| line.contains(&format!("application-{}", SERVICES - 1)))?;
    ensure!(with < LIMIT_MB, "that is over {LIMIT_MB} MB");
    Ok(())
}
