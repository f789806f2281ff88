//! The command line's promises: selection, output, exit status and error messages.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::prelude::*;
use super::reply::{SharedBridge, shared_bridge};
use crate::judge::mentions;
use crate::stage::Process;

pub fn add(all: &mut Catalogue) {
    all.add("cli/bad-arguments", &[ROUTED], |_| Case::healthy().drill(bad_arguments));
    all.add("cli/no-privilege", &[ROUTED], |_| Case::healthy().drill(no_privilege));
    all.add("cli/no-btf", &[ROUTED], |_| Case::healthy().drill(no_btf));
    all.add("cli/command", &[ROUTED], command);
    all.add("cli/duration", &[ROUTED], |_| Case::healthy().drill(duration));
    all.add("cli/status-line", &[ROUTED], |_| Case::healthy().drill(status_line));
    all.add("cli/prompt-failure", &[BRIDGED], prompt_failure);
    all.add("cli/terminal-options", &[ROUTED], terminal_options);
    all.add("cli/fence", &[ROUTED.two_nodes()], fence);
    all.add("select/default", &[ROUTED], select_by_default);
    all.add("select/backend-address", &[ROUTED], select_by_backend);
    all.add("select/port-and-protocol", &[ROUTED], select_by_port);
    all.add("select/name-that-one-node-lacks", &[ROUTED.vxlan()], name_that_one_node_lacks);
    all.add("select/dns-name", &[ROUTED], select_by_name);
}

/// It must exit with status 2 and a message that has these words, and print no results.
pub fn refuses(command: &mut Command, words: &str) -> Result<()> {
    let mut tracer = Process::spawn(command)?;
    let (status, message) = (tracer.wait()?, tracer.stderr.text());
    ensure!(status.code() == Some(2), "{command:?} gave {status}: {message}");
    ensure!(mentions(&message, words), "{command:?} should speak of {words}: {message}");
    ensure!(!message.contains("panicked"), "{command:?} panicked: {message}");
    ensure!(tracer.stdout.text().is_empty(), "{command:?} printed {}", tracer.stdout.text());
    Ok(())
}

fn bad_arguments(play: &Play) -> Result<()> {
    let mistakes = [
        ("--host 10.0.0.300", "10.0.0.300"),
        ("--port 70000", "70000"),
        ("--proto carrier-pigeon", "udp"),
        ("--timeout soon", "soon"),
        ("--netns no-such-namespace", "no-such-namespace"),
        ("--netns /dev/null", "/dev/null"),
        ("--html /no/such/folder.html", "/no/such/folder.html"),
        ("-- no-such-command", "no-such-command"),
    ];
    mistakes.iter().try_for_each(|(options, words)| refuses(&mut play.tracer(options), words))
}

/// The tracer's command, started by way of another.
pub fn wrapped(wrapper: &[&str], tracer: &Command) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(tracer.get_program()).args(tracer.get_args());
    for (name, value) in tracer.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// A wrapper that puts an empty folder over `path`, for the command alone.
pub fn hiding(path: &str, tracer: &Command) -> Command {
    let script = format!("mount -t tmpfs empty {path} && exec \"$@\"");
    wrapped(&["unshare", "--mount", "sh", "-c", &script, "sh"], tracer)
}

fn no_privilege(play: &Play) -> Result<()> {
    let powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"];
    refuses(&mut wrapped(&powerless, &play.tracer("-- true")), "sudo|root")
}

fn no_btf(play: &Play) -> Result<()> {
    refuses(&mut hiding("/sys/kernel/btf", &play.tracer("-- true")), "CONFIG_DEBUG_INFO_BTF")
}

/// With `--json`, COMMAND's output goes to standard error, and its own status does not count.
fn command(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let dig = web.dig(lab.dns(&node).1.target());
    let script = format!("ip netns exec {} {}; exit 7", web.netns, dig.description);
    Case::healthy().works(dig).drill(move |play| {
        let mut tracer = Process::spawn(play.tracer("--json -- sh -c").arg(&script))?;
        let trace = tracer.trace()?;
        let errors = tracer.stderr.text();
        ensure!(errors.contains("ANSWER SECTION"), "dig's output is missing: {errors}");
        ensure!(errors.lines().filter(|it| it.starts_with("Tracing")).count() == 1, "{errors}");
        let coverage = &trace.start["coverage"];
        let has = |list: &str| coverage[list].as_array().is_some_and(|probes| !probes.is_empty());
        ensure!(has("attached"), "no probe is stated: {coverage}");
        ensure!(
            play.judge().kprobes || has("missing"),
            "kprobes are not stated missing: {coverage}"
        );
        play.judge().whole(&trace)
    })
}

fn duration(play: &Play) -> Result<()> {
    let start = Instant::now();
    let trace = play.start_tracer("--json --duration 1s")?.trace()?;
    ensure!(start.elapsed() >= Duration::from_secs(1), "it ended early");
    ensure!(trace.flows.is_empty(), "an idle cluster has a flow: {}", trace.flows[0]);
    Ok(())
}

/// On a terminal, a trace that matches nothing shows that it is alive, and then says why.
fn status_line(play: &Play) -> Result<()> {
    let on_terminal =
        ["sh", "-c", r#"exec script --quiet --return --command "$*" /dev/null"#, "sh"];
    let mut command = wrapped(&on_terminal, &play.tracer("--port 9 --duration 2s"));
    let mut tracer = Process::spawn(command.env("TERM", "xterm"))?;
    let (status, screen) = (tracer.wait()?, tracer.stdout.text());
    ensure!(status.success(), "{screen}");
    let (meanwhile, afterwards) = screen.rsplit_once("\r\x1b[K").context("no line is wiped")?;
    ensure!(meanwhile.contains("no flow yet"), "no status is shown: {screen:?}");
    ensure!(afterwards.contains("Nothing matched"), "no hint is given: {screen:?}");
    Ok(())
}

/// A proven failure is shown at once, not when the flow times out.
fn prompt_failure(lab: &mut Lab) -> Case {
    let SharedBridge { web, dns, off, expect, .. } = shared_bridge(lab);
    let client = web.lookup_unconnected(dns.target());
    Case::fault(off).attempt(client, WrongSource, expect).drill(|play| {
        let mut tracer = play.start_tracer("--timeout 60s")?;
        play.perform(false)?;
        let failed = Instant::now();
        let shown = tracer.stdout.await_line(|line| line.contains("reply-bridged-past-nat"))?;
        let delay = shown.saturating_duration_since(failed);
        ensure!(delay < play.dilated(Duration::from_secs(1)), "it was shown after {delay:?}");
        tracer.signal(Signal::SIGINT)?;
        ensure!(tracer.wait()?.code() == Some(1), "a failed flow should give status 1");
        Ok(())
    })
}

fn terminal_options(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let dns = lab.dns(&node).1;
    Case::healthy().works(web.lookup(dns.target())).drill(move |play| {
        let shown = |options: &str| {
            let mut tracer = play.start_tracer(&format!("{options} -- cat"))?;
            play.perform(false)?;
            tracer.close_input();
            ensure!(tracer.wait()?.success(), "{}", tracer.stderr.text());
            Ok(tracer.stdout.text())
        };
        let (plain, expanded, failed) = (shown("")?, shown("--timelines")?, shown("--failed")?);
        ensure!(plain.contains(dns::NAME) && !plain.contains(&web.veth), "by default:\n{plain}");
        ensure!(!plain.contains('\x1b'), "colour in a pipe:\n{plain:?}");
        ensure!(expanded.contains(&web.veth), "with --timelines:\n{expanded}");
        ensure!(!failed.contains(dns::NAME), "with --failed:\n{failed}");
        Ok(())
    })
}

/// Nothing is recorded outside `--netns`, not even a drop.
fn fence(lab: &mut Lab) -> Case {
    let far = lab.last_node();
    let web = lab.pod(&far, "web");
    let (pod, dns) = lab.dns(&far);
    Case::healthy()
        .works(web.lookup(dns.target()))
        .attempt(web.lookup(pod.at(5353)), Refused, Expect::unreported())
        .drill(|play| {
            let mut command = play.fences()[0].command(&play.settings.svctrace);
            let mut tracer = Process::spawn(command.args(["--json", "--", "cat"]))?;
            tracer.await_tracing()?;
            play.perform(false)?;
            tracer.close_input();
            let trace = tracer.trace()?;
            trace
                .flows
                .is_empty()
                .then_some(())
                .with_context(|| format!("it saw {}", trace.flows[0]))
        })
}

/// All DNS and all Service traffic, but of the rest only what fails.
fn select_by_default(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((dns_pod, _), (pod, app)) = (lab.dns(&node), lab.app(&node));
    Case::healthy()
        .works(web.lookup(dns_pod.endpoint()))
        .works(web.get(app.target()))
        .attempt(web.get(pod.endpoint()), Works, Expect::unreported())
        .attempt(web.echo(pod.endpoint()), Works, Expect::unreported())
        .attempt(web.get(pod.at(9)), Refused, Expect::failed("nothing-listens"))
}

/// The backend's address comes only after DNAT, yet the flow is kept from its first hop.
fn select_by_backend(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((_, dns), (pod, app)) = (lab.dns(&node), lab.app(&node));
    Case::healthy()
        .options(format!("--host {}", pod.address))
        .attempt(web.get(app.target()), Works, Expect::ok().via(pod.endpoint()))
        .attempt(web.lookup(dns.target()), Works, Expect::unreported())
}

/// Repeats of one selector are alternatives, and different ones must all hold.
fn select_by_port(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((_, dns), (_, app)) = (lab.dns(&node), lab.app(&node));
    let other = lab.server_pod(&node, "other", Server::App);
    Case::healthy()
        .options(format!("--port 53 --port {} --proto udp", app.port))
        .works(web.lookup(dns.target()))
        .works(web.echo(app.target()))
        .attempt(web.get(app.target()), Works, Expect::unreported())
        .attempt(web.echo(other.endpoint()), Works, Expect::unreported())
}

/// The far node cannot tell that a packet is for the Service, so its silence proves nothing.
fn name_that_one_node_lacks(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (pod, dns) = lab.dns(&far);
    Case::fault(lab.iptables(&far, "filter", format!("-I FORWARD -d {} -j DROP", pod.address)))
        .options("--service kube-system/kube-dns")
        .attempt(
            web.lookup(dns.target()),
            TimesOut,
            Expect::failed("left-node-unanswered").likely(),
        )
}

fn select_by_name(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, other) = (lab.pod(&node, "web"), lab.pod(&node, "other"));
    let dns = lab.dns(&node).1.target();
    let external = vec![vec![(dns::EXTERNAL_NAME.into(), dns::A)]];
    Case::healthy().options("--dns-name db.*.LOCAL").works(web.lookup(dns)).attempt(
        other.resolve(0, dns, external),
        Works,
        Expect::unreported(),
    )
}
