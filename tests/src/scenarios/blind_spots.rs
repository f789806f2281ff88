//! The trace says what it cannot see, and claims no proof where that could be the cause.

use anyhow::ensure;

use super::prelude::*;
use crate::judge::mentions;

pub fn add(all: &mut Catalogue) {
    all.add("blind/xdp-and-socket-balancing", &[ROUTED], xdp_and_socket_balancing);
    all.add("blind/wireguard", &[ROUTED], wireguard);
}

/// The `Tracing` line, the stream and a recording all hold these words, and none claims more.
fn admitting(case: Case, words: Vec<String>) -> Case {
    case.machine_wide(Step::NOTHING).drill(move |play| {
        let file = play.stage.file("trace.pcapng");
        let mut tracer = play.start_tracer(&format!("--json --timeout 2s -w {file} -- cat"))?;
        play.perform(false)?;
        tracer.close_input();
        let (live, said) = (tracer.trace()?, tracer.stderr.text());
        play.judge().whole(&live)?;
        ensure!(!said.contains("full coverage"), "{said}");
        let streams =
            [live, play.read(&[file])?].map(|it| it.start["coverage"]["blind_spots"].to_string());
        for text in streams.iter().chain([&said]) {
            ensure!(words.iter().all(|word| mentions(text, word)), "{words:?} are due in {text}");
        }
        Ok(())
    })
}

fn xdp_and_socket_balancing(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, target) = (lab.pod(&node, "web"), std::net::SocketAddr::new(lab.far_address(), 53));
    let expect =
        Expect::failed("left-node-unanswered").likely().naming(&[&"XDP", &"cil_sock4_connect"]);
    let case =
        Case::fault(node.hide_traffic(&node.device)).attempt(web.lookup(target), TimesOut, expect);
    admitting(case, vec!["xdp".into(), node.device.clone(), "cil_sock4_connect".into()])
}

/// The flow does not go near the device, so its finding stays as it is.
fn wireguard(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (pod, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let fault = [node.ip("link add wg0 up type wireguard"), pod.stop_servers()];
    let expect = Expect::failed("nothing-listens");
    let case = Case::fault(fault).attempt(web.lookup(dns.target()), Refused, expect);
    admitting(case, vec!["wireguard".into(), "wg0".into()])
}
