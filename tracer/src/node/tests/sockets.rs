use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::process::Command;

use events::Protocol;
use nix::sys::socket::{Backlog, getsockopt, listen, setsockopt, sockopt};

use super::sandbox::{Sandbox, ask};

/// Limits come from sock_diag alone, which must not be loaded for them.
fn expected_limit(sandbox: &Sandbox, protocol: Protocol, limit: u32) -> Vec<u32> {
    let may_be_absent = sandbox.run(&format!(
        "if [ -e /proc/modules ] && [ ! -e /sys/module/{protocol}_diag ]; then echo yes; fi"
    ));
    if may_be_absent.is_empty() { vec![limit] } else { vec![limit, 0] }
}

#[test]
#[ignore = "needs root"]
fn a_listener_has_its_queue_and_its_owner() {
    let sandbox = Sandbox::new("");
    let listener = sandbox.enter(|| TcpListener::bind("[::1]:8080")).unwrap();
    listen(&listener, Backlog::new(5).unwrap()).unwrap();
    let clients = sandbox.enter(|| [(); 2].map(|()| TcpStream::connect("[::1]:8080").unwrap()));
    let mut holder = Command::new("sleep");
    let mut holder = sandbox.enter(|| holder.arg("60").stdin(OwnedFd::from(listener)).spawn());
    let holder = holder.as_mut().unwrap();

    let (others, sockets) =
        (ask!(sandbox, Sockets { port: 1 }), ask!(sandbox, Sockets { port: 8080 }));
    holder.kill().unwrap();
    holder.wait().unwrap();
    let [listener] = &others[..] else { panic!("{others:?}") };
    assert_eq!((listener.local.to_string(), listener.queued), ("[::1]:8080".into(), 2));
    assert!(expected_limit(&sandbox, Protocol::Tcp, 5).contains(&listener.limit), "{listener:?}");
    let owner = listener.owner.as_ref().unwrap();
    assert_eq!((owner.pid, &*owner.name), (holder.id(), "sleep"));
    assert_eq!(sockets.len(), 3);
    for client in clients {
        assert!(sockets.iter().any(|socket| socket.peer == client.local_addr().ok()));
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_udp_socket_counts_its_drops() {
    let sandbox = Sandbox::new("");
    let server = sandbox.enter(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
    setsockopt(&server, sockopt::RcvBuf, &4096).unwrap();
    for _ in 0..50 {
        server.send_to(&[0; 1000], "127.0.0.1:53").unwrap();
    }
    let limit = getsockopt(&server, sockopt::RcvBuf).unwrap() as u32;
    let sockets = ask!(sandbox, Sockets { port: 53 });
    let [socket] = &sockets[..] else { panic!("{sockets:?}") };
    assert_eq!((socket.protocol, socket.peer), (Protocol::Udp, None));
    assert!(socket.queued > limit / 2 && socket.drops >= 40, "{socket:?}");
    assert!(expected_limit(&sandbox, Protocol::Udp, limit).contains(&socket.limit), "{socket:?}");
}
