//! The packets get through, and DNS itself goes wrong.

use anyhow::ensure;

use super::prelude::*;

pub fn add(all: &mut Catalogue) {
    all.add("dns/servfail", &[BRIDGED], |lab| server_error(lab, dns::SERVFAIL, "SERVFAIL"));
    all.add("dns/refused", &[ROUTED.ipv6()], |lab| server_error(lab, dns::REFUSED, "REFUSED"));
    all.add("dns/truncated-tcp-blocked", &[ROUTED], truncated);
    all.add("dns/forwarding-loop", &[ROUTED], forwarding_loop);
    all.add("dns/wrong-id", &[ROUTED], |lab| unusable(lab, Server::DnsWrongId, "has the id"));
    all.add("dns/question-echoed", &[BRIDGED], |lab| unusable(lab, Server::App, "echo"));
    all.add("dns/search-path", &[BRIDGED], search_path);
}

fn replace(pod: &Pod, server: Server) -> Step {
    pod.stop_servers().then(pod.serve(server, 53))
}

fn server_error(lab: &mut Lab, code: u8, word: &str) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let expect = Expect::failed("dns-server-error").naming(&[&word, &dns::NAME, &pod.address]);
    Case::fault(replace(&pod, Server::DnsError(code)))
        .attempt(web.dig(dns.target()), ServerError, expect)
        .fix(replace(&pod, Server::Dnsmasq))
}

fn unusable(lab: &mut Lab, server: Server, words: &str) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let expect = Expect::failed("dns-reply-unusable").naming(&[&words, &pod.address]);
    Case::fault(replace(&pod, server))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .fix(replace(&pod, Server::Dnsmasq))
}

/// A NetworkPolicy that allows DNS over UDP only.
fn truncated(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let rule = "FORWARD -p tcp --dport 53 -j DROP";
    // The exchange over UDP is as it should be; it is the retry that fails.
    let client =
        web.dig_for(dns.target(), &format!("+bufsize=512 TXT {}", dns::LARGE_NAME)).over(Tcp);
    let expect = Expect::failed("dns-truncated-tcp-blocked").likely_without_kprobes().naming(&[
        &dns::LARGE_NAME,
        &"TCP",
        &"FORWARD",
    ]);
    Case::fault(lab.iptables(&node, "filter", format!("-I {rule}")))
        .attempt(client, TimesOut, expect)
        .fix(lab.iptables(&node, "filter", format!("-D {rule}")))
}

/// The cluster's DNS forwards to the node's resolver, which forwards to the cluster's DNS.
fn forwarding_loop(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let upstream = lab.server_pod(&node, "upstream", Server::Dnsmasq);
    let pod = lab.server_pod(&node, "dns", Server::DnsForwarder(upstream.endpoint()));
    let dns = lab.dns_service(&[&pod]);
    let expect = Expect::failed("dns-forwarding-loop").naming(&[
        &dns::NAME,
        &pod.address,
        &upstream.address,
    ]);
    Case::fault(replace(&upstream, Server::DnsForwarder(dns.target())))
        .attempt(web.dig(dns.target()), ServerError, expect)
        .side_effects(&["dns-forwarding-loop", "dns-server-error"])
        .fix(replace(&upstream, Server::Dnsmasq))
}

/// With `ndots:5`, an outside name is first tried under every search domain. It is waste, and no failure.
fn search_path(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let tries =
        [".default.svc.cluster.local", ".svc.cluster.local", ".cluster.local", ""].map(|domain| {
            let name = format!("{}{domain}", dns::EXTERNAL_NAME);
            vec![(name.clone(), dns::A), (name, dns::AAAA)]
        });
    Case::healthy().works(web.resolve(0, dns.target(), tries.to_vec())).check(|trace| {
        ensure!(trace.count("ok") == 8, "eight questions were asked: {}", trace.summary);
        ensure!(
            trace.summary.to_string().contains("search"),
            "no word of the search path: {}",
            trace.summary
        );
        Ok(())
    })
}
