//! Other people's names and comments, which must stay text wherever they are shown.

use std::fs;

use anyhow::{Result, ensure};

use super::prelude::*;
use crate::judge::Trace;
use crate::server::HOSTILE;

pub fn add(all: &mut Catalogue) {
    all.add("hostile/device-name", &[BRIDGED], device);
    all.add("hostile/dns-name-comment-and-process", &[ROUTED], words);
}

/// Plays the case as usual, and then looks at the terminal, the JSON and the page.
fn in_every_output(play: &Play) -> Result<Trace> {
    let trace = play.round(false)?.remove(0);
    play.judge().whole(&trace)?;
    let (recording, page) = (play.recordings(false).remove(0), play.stage.file("page.html"));
    let terminal = play.render(&[recording.clone(), "--timelines".into()])?;
    let json = play.render(&[recording, "--json".into(), format!("--html={page}")])?;
    let page = fs::read_to_string(page)?;
    for shown in [&terminal, &json, &page] {
        ensure!(shown.contains("[2J"), "the hostile text is not shown at all:\n{shown}");
        ensure!(!shown.contains('\x1b'), "an escape sequence got through:\n{shown:?}");
    }
    ensure!(page.contains("$(x)&lt;b&gt;") && !page.contains("$(x)<b>"), "markup got through");
    Ok(trace)
}

/// The printed fix names the device, and must work.
fn device(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (pod, app) = lab.app(&node);
    let link = |name: &str, change: &str| node.run(format!("ip link set {name} {change}"));
    lab.given([
        link(&pod.veth, "down"),
        link(&pod.veth, &format!("name {HOSTILE} up")),
        lab.await_path(&node, &pod),
    ]);
    let hairpin = |flag| link(HOSTILE, &format!("type bridge_slave hairpin {flag}"));
    Case::fault(hairpin("off"))
        .attempt(pod.get(app.target()), TimesOut, Expect::failed("hairpin-disabled"))
        .printed_fix(hairpin("on"))
        .drill(|play| {
            let commands = play.mend(Some(&in_every_output(play)?))?;
            ensure!(!commands.concat().contains('\x1b'), "a command holds an escape: {commands:?}");
            play.perform(true)
        })
}

fn words(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (mute, barred) =
        (lab.server_pod(&node, "mute", Server::Impostor), lab.pod(&node, "barred"));
    let question = vec![vec![(format!("{HOSTILE}.cluster.local"), dns::A)]];
    let rule = format!(
        "iptables-nft -I FORWARD -d {} -m comment --comment {HOSTILE} -j DROP",
        barred.address
    );
    let silent = Expect::failed("server-silent").likely().naming(&[&"$(x)"]);
    let dropped = Expect::failed("rule-drop").likely_without_kprobes().naming(&[&"$(x)"]);
    Case::fault(node.run(rule))
        .attempt(web.resolve(0, mute.endpoint(), question), TimesOut, silent)
        .attempt(web.lookup(barred.at(53)), TimesOut, dropped)
        .drill(|play| in_every_output(play).map(drop))
}
