//! The kprobes and tracepoints, and attaching them. Any of them may be missing.

use std::path::Path;

use aya::Ebpf;
use aya::programs::links::FdLink;
use aya::programs::{FEntry, FExit, KProbe, ProgramError, RawTracePoint, SchedClassifier};

use super::attached::Probe;
use super::btf::Btf;
use super::datapaths::{self, Census};
use super::layout;
use events::stream::{Coverage, MissingProbe};

const UDP_DELIVERY: &str = "__udp_enqueue_schedule_skb";
pub const SKB: &str = "sk_buff";
const EXPRESSION: (usize, &str) = (0, "nft_expr");
const LEGACY_TABLES: &[(&str, &str)] =
    &[("ipt_do_table", "ip_tables"), ("ip6t_do_table", "ip6_tables")];

pub struct Kprobe {
    program: &'static str,
    /// With the module that each is in on most distributions.
    functions: &'static [(&'static str, &'static str)],
    /// The struct that the program expects at one argument's position, or an empty name for none.
    argument: (usize, &'static str),
    /// The program for the function's return.
    on_return: Option<&'static str>,
}

pub const fn kprobe(
    program: &'static str,
    argument: (usize, &'static str),
    functions: &'static [(&'static str, &'static str)],
) -> Kprobe {
    Kprobe { program, functions, argument, on_return: None }
}

impl Kprobe {
    pub const fn and_return(self, program: &'static str) -> Self {
        Self { on_return: Some(program), ..self }
    }
}

const KPROBES: &[Kprobe] = &[
    kprobe("svctrace_udp", (1, SKB), &[(UDP_DELIVERY, "")]),
    kprobe("svctrace_syn", (3, SKB), &[("tcp_conn_request", "")]),
    kprobe("svctrace_confirm", (0, SKB), &[("__nf_conntrack_confirm", "nf_conntrack")]),
    kprobe("svctrace_clash", (0, SKB), &[("nf_ct_resolve_clash", "nf_conntrack")]),
    kprobe("svctrace_evict", (0, "net"), &[("early_drop", "nf_conntrack")]),
    kprobe("svctrace_flood", (1, SKB), &[("br_flood", "bridge")]),
    kprobe("svctrace_verdict", EXPRESSION, &[("nft_immediate_eval", "nf_tables")]),
    kprobe("svctrace_lookup", EXPRESSION, &[("nft_lookup_eval", "nf_tables")]),
    kprobe("svctrace_chain", (0, "nft_pktinfo"), &[("nft_do_chain", "nf_tables")]),
    kprobe(
        "svctrace_rule",
        EXPRESSION,
        &[
            ("nft_target_eval_xt", "nft_compat"),
            ("nft_notrack_eval", "nft_ct"),
            ("nft_nat_eval", "nft_nat"),
            ("nft_nat_inet_eval", "nft_nat"),
            ("nft_reject_inet_eval", "nft_reject_inet"),
            ("nft_reject_ipv4_eval", "nft_reject_ipv4"),
            ("nft_reject_ipv6_eval", "nft_reject_ipv6"),
        ],
    ),
    kprobe("svctrace_legacy", (1, SKB), LEGACY_TABLES),
    kprobe("svctrace_legacy5", (0, SKB), LEGACY_TABLES),
    kprobe("svctrace_schedule", (1, SKB), &[("ip_vs_schedule", "ip_vs")]),
    kprobe("svctrace_leave", (1, SKB), &[("ip_vs_leave", "ip_vs")]),
    kprobe(
        "svctrace_ipvs_nat",
        (1, "ip_vs_conn"),
        &[("ip_vs_nat_xmit", "ip_vs"), ("ip_vs_nat_xmit_v6", "ip_vs")],
    ),
    kprobe(
        "svctrace_redirect",
        (0, SKB),
        &[("skb_do_redirect", ""), ("tcf_mirred_act", "act_mirred")],
    ),
    kprobe(
        "svctrace_filter",
        (1, "tcf_proto"),
        &[
            ("cls_bpf_classify", "cls_bpf"),
            ("u32_classify", "cls_u32"),
            ("fl_classify", "cls_flower"),
            ("mall_classify", "cls_matchall"),
            ("basic_classify", "cls_basic"),
        ],
    ),
];

const TRACEPOINTS: [(&str, &str); 5] = [
    ("svctrace_held", "neigh_event_send_done"),
    ("svctrace_no_port", "inet_sock_set_state"),
    ("svctrace_drop", "kfree_skb"),
    ("svctrace_receive", "netif_receive_skb"),
    ("svctrace_send", "net_dev_start_xmit"),
];

/// The functions whose failure leaves no packet to see.
const CALLS: [(&str, &str); 6] = [
    ("svctrace_tcp4", "tcp_v4_connect"),
    ("svctrace_tcp6", "tcp_v6_connect"),
    ("svctrace_udp4", "ip4_datagram_connect"),
    ("svctrace_udp6", "ip6_datagram_connect"),
    ("svctrace_send4", "udp_sendmsg"),
    ("svctrace_send6", "udpv6_sendmsg"),
];

/// Under lockdown=confidentiality, as on Talos, no program may read kernel memory.
pub fn can_read_kernel(ebpf: &mut Ebpf, coverage: &mut Coverage) -> bool {
    let Err(error) = find(ebpf, "svctrace_peek").and_then(SchedClassifier::load) else {
        return true;
    };
    let why = format!("kernel memory cannot be read, as under lockdown ({})", explain(&error));
    miss(coverage, "tracepoints and kprobes", why);
    false
}

pub fn attach_tracepoints(ebpf: &mut Ebpf, probes: &mut Vec<Probe>, coverage: &mut Coverage) {
    let stand_in =
        (!coverage.is_attached(UDP_DELIVERY)).then_some(("svctrace_wakeup", "sk_data_ready"));
    for (program, tracepoint) in TRACEPOINTS.into_iter().chain(stand_in) {
        let attach = |program: &mut RawTracePoint| {
            program.load()?;
            let link = program.attach(tracepoint).and_then(|id| program.take_link(id))?;
            probes.push(Probe { name: tracepoint, link_id: None, _link: Box::new(link) });
            Ok(())
        };
        note(coverage, tracepoint, find(ebpf, program).and_then(attach));
    }
}

pub fn has_kprobes() -> bool {
    Path::new("/sys/bus/event_source/devices/kprobe").exists()
}

/// Attaches those that are not attached yet, so it can be called again when a module loads.
/// A module that is not loaded handles no packets, and so is no gap in the coverage.
pub fn attach_kprobes(
    ebpf: &mut Ebpf,
    btf: &Btf,
    modules: &[layout::Module],
    census: &Census,
    probes: &mut Vec<Probe>,
    coverage: &mut Coverage,
) {
    if !has_kprobes() {
        return miss(coverage, "kprobes", "this kernel was built without them".into());
    }
    if !coverage.is_attached(UDP_DELIVERY)
        && mismatch(btf, UDP_DELIVERY, (1, SKB)).is_none()
        && let Err(error) = attach_trampolines(ebpf, btf, probes, coverage)
    {
        let why = format!("fentry and fexit cannot be used ({})", explain(&error));
        miss(coverage, "failed calls", why);
    }
    for probe in KPROBES.iter().chain(datapaths::kprobes(btf, census)) {
        for &(function, module) in probe.functions {
            let is_module_loaded = || layout::was_loaded(module, modules);
            if coverage.is_attached(function) || !(btf.has_function(function) || is_module_loaded())
            {
                continue;
            }
            if let Some(why) = mismatch(btf, function, probe.argument) {
                miss(coverage, function, why.into());
                continue;
            }
            let mut attach = |program| {
                attach_kprobe(ebpf, program, function)
                    .map(|probe| probes.push(Probe { name: function, ..probe }))
            };
            // The return comes first, so that no entry is ever left without it.
            let attached =
                probe.on_return.into_iter().chain([probe.program]).try_for_each(&mut attach);
            note(coverage, function, attached);
        }
    }
}

/// The probe has the program's name.
pub fn attach_kprobe(
    ebpf: &mut Ebpf,
    name: &'static str,
    function: &str,
) -> Result<Probe, ProgramError> {
    let program: &mut KProbe = find(ebpf, name)?;
    if program.fd().is_err() {
        program.load()?;
    }
    let link = program.attach(function, 0).and_then(|id| program.take_link(id))?;
    if !aya::features().bpf_perf_link() {
        return Ok(Probe { name, link_id: None, _link: Box::new(link) });
    }
    let link = FdLink::try_from(link).map_err(std::io::Error::other)?;
    Ok(Probe { name, link_id: link.info().ok().map(|info| info.id()), _link: Box::new(link) })
}

/// aya's fentry and fexit reach only the functions outside modules. A kprobe can stand in for the first.
fn attach_trampolines(
    ebpf: &mut Ebpf,
    btf: &Btf,
    probes: &mut Vec<Probe>,
    coverage: &mut Coverage,
) -> Result<(), ProgramError> {
    let base = aya::Btf::from_sys_fs()?;
    let program: &mut FEntry = find(ebpf, "svctrace_enqueue")?;
    program.load(UDP_DELIVERY, &base)?;
    let link = program.attach().and_then(|id| program.take_link(id))?;
    probes.push(Probe { name: UDP_DELIVERY, link_id: None, _link: Box::new(link) });
    coverage.attached.push(UDP_DELIVERY.into());
    for (program, name) in CALLS.into_iter().filter(|(_, name)| btf.has_function(name)) {
        let program: &mut FExit = find(ebpf, program)?;
        program.load(name, &base)?;
        let link = program.attach().and_then(|id| program.take_link(id))?;
        probes.push(Probe { name, link_id: None, _link: Box::new(link) });
        coverage.attached.push(name.into());
    }
    Ok(())
}

/// A kprobe dies with its module, and does not come back with it.
pub fn forget_module(module: &str, probes: &mut Vec<Probe>, coverage: &mut Coverage) {
    let all = KPROBES.iter().chain(datapaths::IN_MODULES);
    let functions = all.flat_map(|probe| probe.functions);
    for (function, _) in functions.filter(|(_, home)| *home == module) {
        probes.retain(|probe| probe.name != *function);
        coverage.attached.retain(|name| name != function);
    }
}

fn mismatch(btf: &Btf, function: &str, (position, name): (usize, &str)) -> Option<&'static str> {
    if !btf.has_function(function) {
        return Some("this kernel's BTF does not describe the function");
    }
    let starts_with_packet =
        || (btf.offset("nft_pktinfo.skb"), btf.offset("nft_pktinfo.state")) == (Some(0), Some(8));
    let fits = btf.argument_struct(function, position).unwrap_or_default() == name.as_bytes()
        && (name != "nft_pktinfo" || starts_with_packet());
    (!fits).then_some("the function takes other arguments on this kernel")
}

pub fn find<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut T, ProgramError>
where
    &'a mut T: TryFrom<&'a mut aya::programs::Program, Error = ProgramError>,
{
    ebpf.program_mut(name)
        .ok_or_else(|| ProgramError::InvalidName { name: name.into() })?
        .try_into()
}

fn note(coverage: &mut Coverage, probe: &str, result: Result<(), ProgramError>) {
    match result {
        Ok(()) => {
            coverage.missing.retain(|missing| missing.probe != probe);
            coverage.attached.push(probe.into());
        }
        Err(error) => miss(coverage, probe, explain(&error)),
    }
}

pub fn miss(coverage: &mut Coverage, probe: &str, why: String) {
    if !coverage.missing.iter().any(|missing| missing.probe == probe) {
        coverage.missing.push(MissingProbe { probe: probe.into(), why });
    }
}

/// One line. A verifier log can run to megabytes, and only its end says what was wrong.
pub fn explain(error: &ProgramError) -> String {
    match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            log::debug!("verifier log:\n{log}");
            let verdict = log.lines().take_while(|line| !line.starts_with("processed ")).last();
            format!("the kernel refused the program: {}", verdict.unwrap_or(&io_error.to_string()))
        }
        ProgramError::SyscallError(error) => format!("{}: {}", error.call, error.io_error),
        other => other.to_string(),
    }
}
