use aya::util::KernelVersion;

use super::program;
use super::sandbox::{Sandbox, ask};

/// Each filter on one line.
fn filters(sandbox: &Sandbox, device: &str, egress: bool) -> Vec<String> {
    let found = ask!(sandbox, TcFilters { device: sandbox.link(device).index, egress });
    let lines = found.into_iter().map(|filter| {
        let what = filter.program_name.unwrap_or(filter.actions.join(", "));
        format!("{} {:?} {what}", filter.kind, filter.priority)
    });
    lines.collect()
}

#[test]
#[ignore = "needs root"]
fn filters_come_in_order_with_their_actions() {
    let sandbox = Sandbox::new(
        "ip link add left type veth peer right
         tc qdisc add dev left clsact
         tc filter add dev left ingress prio 9 u32 match u32 0 0 action mirred egress redirect dev right
         tc filter add dev left ingress prio 4 u32 match ip dport 53 0xffff action mirred ingress mirror dev lo
         tc filter add dev left egress prio 2 u32 match u32 0 0 classid 1:1
         tc qdisc add dev right ingress
         tc filter add dev right ingress prio 1 u32 match u32 0 0 classid 1:1",
    );
    let expected =
        ["u32 Some(4) mirred mirror to the ingress of lo", "u32 Some(9) mirred redirect to right"];
    assert_eq!(filters(&sandbox, "left", false), expected);
    assert_eq!(filters(&sandbox, "left", true), ["u32 Some(2) "]);
    assert_eq!(filters(&sandbox, "right", false), ["u32 Some(1) "]);
    assert_eq!(filters(&sandbox, "right", true), [""; 0]);
    assert_eq!(filters(&sandbox, "lo", false), [""; 0]);
}

#[test]
#[ignore = "needs root"]
fn tcx_programs_have_their_full_names_and_ours_are_left_out() {
    let sandbox = Sandbox::new("ip link add left type veth peer right");
    let device = sandbox.link("left").index;
    let names = ["policy_from_container_v4", "svctrace_ingress", "short"];
    let attached =
        sandbox.enter(|| names.iter().try_for_each(|name| program::attach(device, name)));
    let expected: &[&str] = match attached {
        Ok(()) => &["tcx None policy_from_container_v4", "tcx None short"],
        Err(_) if KernelVersion::current().unwrap() < KernelVersion::new(6, 6, 0) => &[],
        Err(error) => panic!("this kernel should have TCX: {error}"),
    };
    assert_eq!(filters(&sandbox, "left", false), expected);
    assert_eq!(filters(&sandbox, "left", true), [""; 0]);
}
