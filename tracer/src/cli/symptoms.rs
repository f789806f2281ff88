//! Finds causes by what a user has seen: an error message, or a kernel's drop reason.

use engine::{Cause, causes, drop_reason_in_words};

/// What programs and the kernel print, and the causes that are most often behind it, the likeliest first.
#[rustfmt::skip]
const SYMPTOMS: &[(&str, &str)] = &[
    ("servfail server-misbehaving", "dns-server-error dns-forwarding-loop"),
    ("resolve-host unknownhostexception no-such-host name-or-service-not-known bad-address",
     "rule-drop reply-bridged-past-nat dns-server-error service-no-endpoints conntrack-clash no-reply"),
    ("timeout timed-out time-out etimedout hang no-servers-could-be-reached eai-again temporary-failure",
     "rule-drop chain-policy-drop reply-bridged-past-nat server-silent service-rules-missing stale-entry \
      conntrack-clash conntrack-table-full tunnel-port-filtered tunnel-inner-checksum mtu-black-hole \
      listen-queue-full lost-between-nodes left-node-unanswered no-reply"),
    ("unexpected-source wrong-source",
     "reply-bridged-past-nat reply-untracked reply-bypassed-nat-node server-wrong-source \
      socket-reply-not-translated program-nat-not-undone ovs-nat-not-undone reply-wrong-source"),
    ("connection-refused econnrefused port-unreachable",
     "nothing-listens service-no-endpoints listens-on-localhost rule-reject refused"),
    ("reset econnreset broken-pipe epipe",
     "connection-reset reply-out-of-window conntrack-entry-lost ipvs-connection-forgotten answer-cut-short"),
    ("no-route-to-host ehostunreach host-unreachable",
     "neighbour-unanswered rule-reject stale-entry backend-not-an-endpoint link-down"),
    ("network-is-unreachable enetunreach ip-outnoroutes ip-innoroutes", "no-route mark-selects-wrong-table wrong-route"),
    ("not-permitted eperm", "call-refused-by-program rule-drop conntrack-clash conntrack-table-full"),
    ("cannot-assign eaddrnotavail", "local-ports-used-up"),
    ("slow latency delay 5-second 5s", "slow-reply conntrack-clash late-reply listen-queue-full answer-stalled"),
    ("intermittent flaky sometimes random",
     "conntrack-clash conntrack-table-full stale-entry duplicate-address receive-buffer-full ipvs-connection-clash"),
    ("500 502 503 504 5xx bad-gateway", "http-server-error"),
    ("no-socket", "nothing-listens listens-on-localhost reply-bridged-past-nat reply-wrong-source late-reply"),
    ("netfilter-drop",
     "rule-drop rule-reject chain-policy-drop netfilter-queue-drop conntrack-clash conntrack-table-full netfilter-drop"),
    ("csum checksum", "tunnel-inner-checksum tunnel-outer-checksum bad-checksum tunnel-offload-suspected"),
    ("rpfilter martian", "reverse-path-filter"),
    ("ip-inaddrerrors", "forwarding-disabled address-missing"),
    ("ip-local-source", "hairpin-not-masqueraded"),
    ("otherhost", "neighbour-stale tunnel-stale-mac duplicate-address"),
    ("neigh-failed neigh-queuefull neigh-dead", "neighbour-unanswered proxy-arp-silent link-down link-off-bridge"),
    ("neigh-createfail table-overflow", "neighbour-table-full"),
    ("pkt-too-big emsgsize message-too-long", "mtu-black-hole"),
    ("frag-reasm-timeout", "fragments-lost"),
    ("socket-rcvbuff", "receive-buffer-full"),
    ("tcp-listen-overflow", "listen-queue-full"),
    ("tcp-zerowindow", "receiver-not-reading"),
    ("tc-ingress tc-egress", "tc-drop tc-redirect"),
    ("xfrm-policy", "ipsec-policy-mismatch"),
    ("vxlan-vni-not-found", "tunnel-vni-mismatch"),
    ("ovs-drop", "ovs-drop"),
    ("dev-ready", "link-down"),
];

pub struct Found {
    /// With what it means, and what to check.
    pub drop_reason: Option<(String, (&'static str, &'static str))>,
    /// Never empty.
    pub causes: Vec<&'static Cause>,
}

/// `wanted` is in lower case, with dashes between its words.
pub fn search(wanted: &str) -> Option<Found> {
    let wanted = wanted.trim_start_matches("skb-drop-reason-");
    let words = |text: &str| {
        format!(
            "-{}-",
            text.to_ascii_lowercase().replace(|it: char| !it.is_ascii_alphanumeric(), "-")
        )
    };
    let (all, asked) = (causes(), words(wanted));
    let listed = SYMPTOMS
        .iter()
        .filter(|(signs, _)| signs.split(' ').any(|sign| asked.contains(&words(sign))));
    let mut names: Vec<&str> = listed.flat_map(|(_, names)| names.split_whitespace()).collect();
    let texts = |it: &Cause| [it.name, it.title, it.happens, it.evidence];
    names.extend(
        all.iter()
            .filter(|it| texts(it).iter().any(|text| words(text).contains(&asked)))
            .map(|it| it.name),
    );
    let reason = wanted.to_ascii_uppercase().replace('-', "_");
    let is_one_word = !reason.contains(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let drop_reason = drop_reason_in_words(reason.as_str().into())
        .filter(|_| is_one_word)
        .map(|words| (reason, words));
    names.extend(drop_reason.iter().map(|_| "packet-dropped"));
    let mut causes: Vec<&Cause> = Vec::new();
    for cause in names.iter().filter_map(|name| all.iter().find(|it| it.name == *name)) {
        causes.extend((!causes.contains(cause)).then_some(cause));
    }
    (!causes.is_empty()).then_some(Found { drop_reason, causes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_cause_exists() {
        for name in SYMPTOMS.iter().flat_map(|(_, names)| names.split_whitespace()) {
            assert!(causes().iter().any(|it| it.name == name), "{name}");
        }
    }

    #[test]
    fn a_symptom_or_a_drop_reason_finds_its_causes() {
        for (asked, first) in [
            ("servfail", "dns-server-error"),
            ("skb-drop-reason-no-socket", "nothing-listens"),
            ("i/o-timeout", "rule-drop"),
            ("could-not-resolve-host", "rule-drop"),
            ("udp-csum", "tunnel-inner-checksum"),
            ("cpu-backlog", "packet-dropped"),
        ] {
            assert_eq!(search(asked).unwrap().causes[0].name, first);
        }
        assert!(search("zzz").is_none());
    }
}
