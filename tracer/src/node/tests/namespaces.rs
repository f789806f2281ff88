use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use crate::node::Namespaces;
use events::{Answer, Query};

use super::sandbox::{Sandbox, ask};

fn current() -> u32 {
    std::fs::metadata("/proc/thread-self/ns/net").unwrap().ino() as u32
}

/// A process that lives in the sandbox until it is waited for.
fn resident(sandbox: &Sandbox) -> Child {
    let mut command = sandbox.command();
    command.args(["sh", "-c", "echo; read _"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

#[test]
#[ignore = "needs root"]
fn a_name_a_path_and_a_pid_lead_to_the_same_namespace() {
    let (first, second) = (Sandbox::new(""), Sandbox::new(""));
    let mut child = resident(&first);
    let fence = [second.name.clone(), child.id().to_string(), format!("/run/netns/{}", first.name)];
    assert_eq!(Namespaces::discover(&fence).unwrap().ids(), [second.netns, first.netns]);
    child.wait().unwrap();

    let namespace = first.namespace();
    assert_eq!(namespace.entrance.to_string(), format!("ip netns exec {} ", first.name));
    assert_eq!((&namespace.name, namespace.is_host, namespace.is_pod), (&first.name, false, false));
}

#[test]
#[ignore = "needs root"]
fn what_is_not_a_network_namespace_is_refused_with_the_remedy() {
    for (item, message) in [
        ("no-such-name", "`ip netns` lists them"),
        ("", "no network namespace is named"),
        ("4194999", "no process has the PID 4194999"),
        ("/proc/self/ns/mnt", "is not a network namespace"),
        ("/dev/null", "is not a network namespace"),
    ] {
        let error = Namespaces::discover(&[item.into()]).unwrap_err().to_string();
        assert!(error.contains(message), "{item}: {error}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_thread_comes_back_even_from_a_panic() {
    let (sandbox, home) = (Sandbox::new(""), current());
    assert_eq!(sandbox.enter(current), sandbox.netns);
    assert!(std::panic::catch_unwind(|| sandbox.enter(|| panic!("inside"))).is_err());
    assert_eq!(current(), home);
}

#[test]
#[ignore = "needs root"]
fn nothing_outside_the_fence_is_read() {
    let (inside, outside) = (Sandbox::new(""), Sandbox::new(""));
    for netns in [outside.netns, current()] {
        let answer = inside.answer(Query::Namespace { netns });
        assert!(matches!(answer, Answer::Unavailable(why) if why.contains("outside --netns")));
    }
}

#[test]
#[ignore = "needs root"]
fn a_namespace_made_later_is_found_by_name_or_by_its_process() {
    let all = Namespaces::discover(&[]).unwrap();
    assert_eq!(all.ids()[0], all.host());
    let sandbox = Sandbox::new("");
    let netns = sandbox.netns;
    assert_eq!(all.enter(netns, current).unwrap(), netns);

    let mut child = resident(&sandbox);
    drop(sandbox);
    // A search for one namespace is not repeated at once.
    std::thread::sleep(std::time::Duration::from_millis(600));
    assert_eq!(all.enter(netns, current).unwrap(), netns);
    child.wait().unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_deleted_namespace_is_not_kept_alive() {
    let pod = Sandbox::new("");
    let node = Sandbox::new(&format!("ip link add port type veth peer eth0 netns {}", pod.name));
    let (namespaces, netns) = (pod.namespaces.clone(), pod.netns);
    assert_eq!(pod.link("eth0").kind.name(), "veth");
    drop(pod);

    let deadline = Instant::now() + Duration::from_secs(30);
    while node.namespace().links.iter().any(|link| link.name == "port") {
        assert!(Instant::now() < deadline, "the pod's veth outlived it");
        std::thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(namespaces.enter(netns, current).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
#[ignore = "needs root"]
fn settings_are_those_of_the_namespace() {
    let sandbox = Sandbox::new(
        "ip link add vx.1 type bridge
         echo 2 > /proc/sys/net/ipv4/conf/vx.1/rp_filter
         echo 4000 5000 > /proc/sys/net/ipv4/ip_local_port_range",
    );
    let read = |path: &str| ask!(sandbox, Sysctl { path: path.into() });
    assert_eq!(read("net/ipv4/conf/vx.1/rp_filter").as_deref(), Some("2"));
    assert_eq!(read("net/ipv4/ip_local_port_range").as_deref(), Some("4000 5000"));
    assert_eq!(read("net/ipv4/conf/absent/rp_filter"), None);
    let escape = Query::Sysctl { netns: sandbox.netns, path: "../version".into() };
    assert!(matches!(sandbox.answer(escape), Answer::Unavailable(_)));
}
