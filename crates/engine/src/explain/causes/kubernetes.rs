//! What the Kubernetes API adds: why a Service is as the node shows it, and where the two differ.

use std::net::SocketAddr;
use std::time::Duration;

use super::prelude::*;
use events::cluster::{ContainerPort, EndpointSpec, PortSpec, SelectedPods, ServiceSpec};
use events::{Answer, Query};

pub static CAUSES: &[&Cause] = &[&NOT_AN_ENDPOINT];

/// A working kube-proxy has followed a change within this long.
const PROPAGATION: Duration = Duration::from_secs(5);
const CHECK_PROXY: &str = "check that kube-proxy runs on this node, and its log for failed syncs \
                           or a lost connection to the API; restarting it rewrites the rules";

pub fn spec<'a>(case: &Case<'a>, address: SocketAddr) -> Option<&'a ServiceSpec> {
    match case.facts.of_cluster(Query::ServiceSpec { protocol: case.flow.protocol, address })? {
        Answer::ServiceSpec(spec) => spec.as_deref(),
        _ => None,
    }
}

fn kubectl(spec: &ServiceSpec, words: &str) -> String {
    format!("kubectl -n {} {words}", shell_word(&spec.namespace))
}

/// A name that kubectl would take for an option is no Service's.
fn patch_command(spec: &ServiceSpec, options: &str, patch: &str) -> Option<String> {
    let words = format!("patch service {} {options} {}", shell_word(&spec.name), shell_word(patch));
    (!spec.name.starts_with('-')).then(|| kubectl(spec, &words))
}

pub fn usable(spec: &ServiceSpec) -> impl Iterator<Item = &EndpointSpec> + Clone {
    spec.endpoints.iter().filter(|it| it.ready || it.serving)
}

fn endpoint(it: &EndpointSpec) -> String {
    let pod = it.pod.as_ref().map(|pod| format!(" ({pod})")).unwrap_or_default();
    let node = it.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    format!("{}{pod}{node}", it.address)
}

fn declared(ports: &[ContainerPort]) -> String {
    list(
        ports
            .iter()
            .map(|it| format!("{} {}/{}", it.name, it.number, it.protocol).trim().to_owned()),
    )
}

/// The node's rules differ from the API, as they do for a moment after any change.
fn behind(spec: &ServiceSpec, found: Explanation) -> Explanation {
    let age = spec.changed.map(|age| {
        format!(
            "the Service or its endpoints changed {:.1} s before the API was asked",
            age.as_secs_f32()
        )
    });
    match spec.changed.is_some_and(|age| age < PROPAGATION) {
        true => found
            .and(age)
            .fix(format!("it has only just changed, so try again. If this lasts, {CHECK_PROXY}")),
        false => found.and(age).fix(CHECK_PROXY),
    }
}

/// The Service has endpoints, and a Local policy keeps this node from all of them.
pub fn is_kept_local(case: &Case, at: &Sighting) -> bool {
    let is_here = |it: &EndpointSpec| {
        it.node_addresses.iter().any(|&ip| case.local_owner(at.place(), ip).is_some())
    };
    spec(case, at.tuple().dst).is_some_and(|spec| {
        let is_elsewhere = |it: &EndpointSpec| !it.node_addresses.is_empty() && !is_here(it);
        spec.is_local && usable(spec).next().is_some() && usable(spec).all(is_elsewhere)
    })
}

pub fn why_none_local(case: &Case, at: &Sighting, found: Explanation) -> Explanation {
    let Some(spec) = spec(case, at.tuple().dst).filter(|_| is_kept_local(case, at)) else {
        return found;
    };
    let field = if spec.is_external { "externalTrafficPolicy" } else { "internalTrafficPolicy" };
    let nodes =
        std::collections::BTreeSet::from_iter(usable(spec).filter_map(|it| it.node.as_ref()));
    let patch = format!(r#"{{"spec":{{"{field}":"Cluster"}}}}"#);
    found
        .adding(format!(
            "the Service {spec} has spec.{field} Local, and its pods run only on {}",
            list(nodes)
        ))
        .because(format!("its endpoints are {}", list(usable(spec).map(endpoint))))
        .fix(format!(
            "run one of its pods on this node, use a node that has one, or set {field} to Cluster"
        ))
        .run(patch_command(spec, "-p", &patch))
}

/// Adds the reason, and its mend, to the finding that a port has no endpoints.
pub fn why_empty(case: &Case, target: SocketAddr, found: Explanation) -> Explanation {
    let Some((spec, port)) = spec(case, target).and_then(|spec| Some((spec, spec.port()?))) else {
        return found;
    };
    if usable(spec).next().is_some() {
        let endpoints = list(usable(spec).map(endpoint));
        return behind(
            spec,
            found.adding(format!("the API does list endpoints for {spec}: {endpoints}")),
        );
    }
    let is_named = port.target.parse::<u16>().is_err();
    let is_target = |it: &ContainerPort| it.name == port.target && it.protocol == port.protocol;
    match &spec.pods {
        _ if spec.selector.is_empty() => found
            .adding(format!("the Service {spec} has no selector, and no EndpointSlice gives that port a ready endpoint"))
            .fix(format!(
                "give it a selector, or an EndpointSlice with a {} port whose name is \"{}\"",
                port.protocol, port.name
            )),
        None => found.because(format!("the API lists no ready endpoint for {spec} either")),
        Some(pods) if pods.count == 0 => selects_nothing(spec, pods, found),
        Some(pods) if is_named && !pods.ports.iter().any(is_target) => wrong_target(spec, port, pods, found),
        Some(pods) if pods.ready == 0 => not_ready(spec, pods, found),
        Some(pods) => found
            .adding(format!("the Service {spec} selects {} ready pods, yet none is listed for this port and address family", pods.ready))
            .fix("check that they declare the port and have an address of this family, and that kube-controller-manager runs"),
    }
}

fn selects_nothing(spec: &ServiceSpec, pods: &SelectedPods, found: Explanation) -> Explanation {
    let selector = spec.selector.join(",");
    let is_elsewhere = |pod: &str| pod.split('/').next() != Some(&spec.namespace);
    let nearest = pods.nearest.as_ref().map(|near| match is_elsewhere(&near.pod) {
        true => format!(
            "{} has those labels, but a Service selects only in its own namespace",
            near.pod
        ),
        false => format!("the nearest is {}, with {}", near.pod, near.labels.join(",")),
    });
    found
        .adding(format!(
            "the selector of {spec}, {selector}, matches no pod in the namespace {}",
            spec.namespace
        ))
        .and(nearest)
        .fix(format!(
            "start its pods, or make spec.selector agree with their labels, which `{}` shows",
            kubectl(spec, "get pods --show-labels")
        ))
}

fn wrong_target(
    spec: &ServiceSpec,
    port: &PortSpec,
    pods: &SelectedPods,
    found: Explanation,
) -> Explanation {
    let (position, PortSpec { target, protocol, .. }) = (spec.port.unwrap_or_default(), port);
    let namesake = pods.ports.iter().find(|it| it.name == *target);
    let mistake = match namesake {
        Some(other) => {
            format!("a name that its pods give to a {} port, not a {protocol} one", other.protocol)
        }
        None => "a name that its pods give to no port".into(),
    };
    let field = format!("spec.ports[{position}].targetPort");
    let found = found
        .adding(format!(
            "in the Service {}/{}, {field} is {target}, {mistake}",
            spec.namespace, spec.name
        ))
        .because(format!("the ports that its pods declare: {}", declared(&pods.ports)));
    let Some(meant) = meant_port(port, namesake, &pods.ports) else {
        return found
            .fix(format!("set {field} to the name or number of the pods' {protocol} port"));
    };
    let value = if meant.name.is_empty() {
        meant.number.into()
    } else {
        serde_json::Value::from(&*meant.name)
    };
    let path = format!("/spec/ports/{position}/targetPort");
    // The test keeps it from changing another port, should the list have been reordered.
    let patch = serde_json::json!([{"op": "test", "path": path, "value": target}, {"op": "replace", "path": path, "value": value}]);
    found.fix(format!("set {field} to {value}, in the Service's manifest too")).run(patch_command(
        spec,
        "--type json -p",
        &patch.to_string(),
    ))
}

/// The one container port that the Service's port plainly stands for.
fn meant_port<'a>(
    port: &PortSpec,
    namesake: Option<&ContainerPort>,
    all: &'a [ContainerPort],
) -> Option<&'a ContainerPort> {
    let sole = |fits: &dyn Fn(&ContainerPort) -> bool| {
        let mut found = all.iter().filter(|it| it.protocol == port.protocol && fits(it));
        found.next().filter(|_| found.next().is_none())
    };
    sole(&|it| namesake.is_some_and(|other| other.number == it.number))
        .or_else(|| sole(&|it| !port.name.is_empty() && it.name == port.name))
        .or_else(|| sole(&|it| it.number == port.number))
        .or_else(|| sole(&|_| true))
}

fn not_ready(spec: &ServiceSpec, pods: &SelectedPods, found: Explanation) -> Explanation {
    let states = pods
        .examples
        .iter()
        .filter_map(|pod| Some(format!("pod {}: {}", pod.name, pod.trouble.as_ref()?)));
    let look = kubectl(spec, &format!("describe pods -l {}", shell_word(&spec.selector.join(","))));
    let summary = match pods.count {
        1 => format!("the one pod that {spec} selects is not ready"),
        count => format!("none of the {count} pods that {spec} selects is ready"),
    };
    found.adding(summary).and(states).fix(format!("find why not, with `{look}`"))
}

/// The Service whose cluster IP this is. Its other addresses may rightly leave untranslated.
pub fn cluster_service<'a>(case: &Case<'a>, target: SocketAddr) -> Option<&'a ServiceSpec> {
    spec(case, target).filter(|spec| !spec.is_external)
}

pub fn why_no_rules(case: &Case, target: SocketAddr, found: Explanation) -> Explanation {
    let Some(spec) = cluster_service(case, target) else { return found };
    if spec.port.is_some() {
        return behind(spec, found.adding(format!("the API has it as the Service {spec}")));
    }
    let asked = format!("{}/{}", target.port(), case.flow.protocol.name().to_uppercase());
    let ports = list(spec.ports.iter().map(|it| format!("{}/{}", it.number, it.protocol)));
    found
        .adding(format!("the Service {spec} has no port {asked}, only {ports}"))
        .fix(format!("use one of those, or add {asked} to the Service's spec.ports"))
}

/// Evidence of where the port that a backend was asked on came from.
pub fn target_port(case: &Case) -> Option<String> {
    case.backend()?;
    let spec = spec(case, case.flow.asked().dst)?;
    let ports = spec.pods.as_ref().map(|pods| &pods.ports).filter(|ports| !ports.is_empty());
    let ports = ports.map(|ports| format!(", and its pods declare {}", declared(ports)));
    Some(format!(
        "the targetPort of {spec} is {}{}",
        spec.port()?.target,
        ports.unwrap_or_default()
    ))
}

pub static NOT_AN_ENDPOINT: Cause = Cause {
    name: "backend-not-an-endpoint",
    title: "the node's rules still lead to a pod that has left the Service",
    family: Family::Service,
    happens: "kube-proxy has not followed a change of the Service's endpoints, so new flows still \
              go to a pod that is gone or not ready. After any change that lasts a moment; for \
              longer, kube-proxy is stopped or cut off from the API.",
    evidence: "The node's rules list the backend, the Kubernetes API does not, and the request \
               reached no socket. It takes the API to find this.",
    remedy: "Check kube-proxy on the node, and its log. If it happens only while pods stop, have \
             them serve for a few seconds more, with a preStop hook.",
    acts: Diverts.on(LOST).effect_of(&[&super::entry::STALE]),
    explain: not_an_endpoint,
};

fn not_an_endpoint(case: &Case) -> Option<Explanation> {
    require(case.is_opening() && !case.trip.path().any(Sighting::is_delivery))?;
    // Whatever backend it was for, a filter would have stopped it.
    require(!case.drop().is_some_and(|(_, drop)| drop.is_netfilter() || drop.is_tc()))?;
    let (place, backend) = (case.flow.translated_at()?.place(), case.backend()?);
    let target = case.flow.asked().dst;
    let spec = spec(case, target).filter(|spec| spec.port.is_some())?;
    require(usable(spec).all(|it| it.address != backend))?;
    let rules = case.service(place, target)?.port.as_ref()?;
    require(rules.endpoints.iter().any(|it| it.address == backend))?;
    let state = if spec.endpoints.iter().any(|it| it.address == backend) {
        "not ready"
    } else {
        "not one of its endpoints"
    };
    let summary = format!(
        "the rules in {} still send {spec} ({target}/{}) to {backend}, which the API says is {state}",
        case.place(place),
        case.flow.protocol
    );
    let may_have_left_since = spec.changed.is_some_and(|age| age < PROPAGATION + case.timeout);
    let found = Explanation::new(format!("{backend} is no longer an endpoint"), summary)
        .assuming_if(
            may_have_left_since,
            "the pod may have left only after the packet came",
            "try again",
        )
        .assuming_if(
            !case.kind.is_observed(),
            "the packet's end was not seen",
            format!("check that nothing answers at {backend}"),
        )
        .because(format!("the API's endpoints: {}", list(usable(spec).map(endpoint))))
        .seen(case.last(), case.fate());
    Some(behind(spec, found))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mend_is_offered_only_where_one_port_is_plainly_meant() {
        let declare = |name: &str, number, protocol: &str| ContainerPort {
            name: name.into(),
            number,
            protocol: protocol.into(),
        };
        let all = [
            declare("dns-tcp", 5353, "TCP"),
            declare("dns", 5353, "UDP"),
            declare("stats", 8125, "UDP"),
        ];
        let port = PortSpec { protocol: "UDP".into(), number: 53, ..PortSpec::default() };
        assert_eq!(meant_port(&port, Some(&all[0]), &all), Some(&all[1]));
        assert_eq!(meant_port(&port, None, &all), None);
        assert_eq!(meant_port(&port, None, &all[..2]), Some(&all[1]));
        assert_eq!(meant_port(&port, None, &all[..1]), None);
    }
}
