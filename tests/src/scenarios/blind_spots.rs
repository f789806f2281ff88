//! The trace says what it cannot see, and claims no proof where that could be the cause.

use anyhow::ensure;

use super::prelude::*;
use crate::judge::mentions;
use crate::stage::tc::{Hook, TcProgram};

pub fn add(all: &mut Catalogue) {
    all.add("blind/xdp", &[ROUTED], xdp);
}

/// The `Tracing` line, the stream and a recording all hold these words, and none claims more.
fn admitting(case: Case, words: Vec<String>) -> Case {
    case.drill(move |play| {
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

/// The answer may have come, and been dropped in the driver.
fn xdp(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, target) = (lab.pod(&node, "web"), std::net::SocketAddr::new(lab.far_address(), 53));
    let program = TcProgram::on_ingress(
        "pass_all",
        Hook::Xdp { is_generic: false },
        &node.device,
        node.address,
    );
    let expect = Expect::failed("left-node-unanswered").likely().naming(&[&"XDP", &"pass_all"]);
    let case = Case::fault(program.attach(&node)).attempt(web.lookup(target), TimesOut, expect);
    admitting(case, vec!["xdp".into(), node.device.clone()])
}
