//! A healthy cluster in which real programs do many ordinary things at once, while pods come and go.

use anyhow::ensure;

use super::healthy::everything;
use super::ordinary::{GET_LEASE, dhcp_server};
use super::prelude::*;

/// Each works for at most this many rounds.
const ROUNDS: u32 = 3;

pub fn add(all: &mut Catalogue) {
    let layouts = [BRIDGED.vxlan(), ROUTED.two_nodes().nftables(), BRIDGED.two_nodes().ipv6()];
    all.add("busy/default", &layouts, busy);
    all.add("busy/selected", &layouts, |lab| busy(lab).options(everything(lab)).one_tracer());
    all.add("busy/default", &[BRIDGED.ipvs()], busy);
}

fn busy(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let (dns_pod, dns) = lab.dns(&far);
    let backends = [(&near, "app1"), (&far, "app2")]
        .map(|(node, name)| lab.server_pod(node, name, Server::App));
    let (app, files) = (lab.app_service(&backends.each_ref()), lab.pod(&far, "files"));
    let (site, host) = (lab.app_service(&[&files]).target(), files.address);
    lab.given(file_servers(&files));

    let (api, resolver, node_port) = (app.target(), dns.address, lab.node_port(&near, &app));
    let (name, missing, large) = (dns::NAME, dns::MISSING_NAME, dns::LARGE_NAME);
    let (curl, dig) =
        ("curl -sSf --noproxy '*' -o /dev/null", format!("dig -r +timeout=20 @{resolver}"));
    let scripts = [
        format!(
            "{dig} {name} A {name} AAAA {missing} -x 192.0.2.7
             {dig} +tcp +keepopen {name} {missing}
             {dig} +bufsize=4096 TXT {large}
             {dig} +bufsize=512 TXT {large}
             busybox nslookup {name} {resolver}"
        ),
        format!(
            "{curl} http://{api}/bytes/2000000
             {curl} 'http://{api}/[1-5]'
             {curl} --parallel --parallel-immediate --no-progress-meter 'http://{api}/[1-8]'
             curl -s --noproxy '*' http://{api}/bytes/5000000 | head -c 100
             busybox wget -q -Y off -O /dev/null http://{site}/busybox
             {curl} --head http://{site}/busybox
             {curl} --range 100-200 http://{site}/busybox
             curl -s --noproxy '*' http://{site}/missing"
        ),
        format!(
            "busybox nc {ip} {port} -e /bin/true
             printf 'GET /nothing HTTP/1.0\\r\\n\\r\\n' | busybox nc {host} {own}
             busybox tftp -g -l /dev/null -r debian_version {host}
             logger --udp --server {host} --port 5140 a line for the log
             logger --tcp --server {host} --port 5140 another",
            ip = api.ip(),
            port = api.port(),
            own = files.port
        ),
        format!(
            "ping -c 3 -i 0.2 {host}
             ping -c 2 -i 0.2 -s 4000 {host}
             traceroute -n -w 1 {host}"
        ),
    ];
    let rounds = |script: &str| format!("for _ in $(seq {ROUNDS}); do {script}; done");
    let mut work: Vec<_> = (scripts.iter().enumerate())
        .map(|(number, script)| lab.pod(&near, &format!("client{number}")).shell(rounds(script)))
        .collect();
    work.push(lab.outside.shell(rounds(&format!("{curl} http://{node_port}/"))));
    work.push(far.shell(rounds(&format!("{curl} http://{api}/; {dig} {name}"))));
    work.push(backends[0].shell(rounds(&format!("{curl} http://{api}/; {curl} http://{api}/"))));
    work.push((0..ROUNDS).map(|_| short_job(lab, &dns_pod, &dns, &app)).collect());
    if lab.layout.bridged {
        lab.given(
            near.start("sniffer", format!("tcpdump -Z root -i {} -w /dev/null", near.bridge)),
        );
        work.push(neighbourhood(lab, &near));
    }
    Case::healthy().meanwhile(Step::at_once(work)).check(|trace| {
        ensure!(trace.count("ok") >= 90, "too little was traced: {}", trace.summary);
        Ok(())
    })
}

/// HTTP, TFTP, whose answers come from a new port, and syslog, which sends none.
fn file_servers(pod: &Pod) -> Step {
    let tftp = "dnsmasq --keep-in-foreground --conf-file=/dev/null --port=0 --user=root --pid-file= \
                --enable-tftp --tftp-root=/etc";
    let listens =
        |kind, port| pod.await_success(format!("ss -Hn{kind}l 'sport = {port}' | grep -q ."));
    Step::from([
        pod.start("httpd", format!("busybox httpd -f -p {} -h /bin", pod.port)),
        pod.start("tftpd", tftp),
        pod.serve(Server::Sink, 5140),
        listens("t", pod.port),
        listens("u", 69),
    ])
}

/// A pod that is made, does its work and is deleted.
fn short_job(lab: &mut Lab, resolver: &Pod, dns: &Service, app: &Service) -> Step {
    let pod = lab.future_pod(&lab.first_node(), "job");
    Step::from([
        lab.start_pod(&pod),
        pod.await_success(format!("ping -c 1 -W 20 {}", resolver.address)),
        pod.dig(dns.target()).aside(Works),
        pod.curl(app.target()).aside(Works),
        lab.await_quiet(&pod),
        lab.delete_pod(&pod),
    ])
}

/// What goes to all the hosts of a link.
fn neighbourhood(lab: &mut Lab, node: &Node) -> Step {
    let pod = lab.pod(node, "neighbour");
    if lab.layout.ipv6 {
        return pod.shell(
            "ping -c 2 -i 0.2 ff02::1%eth0; logger --udp --server ff02::fb%eth0 --port 5353 hello",
        );
    }
    lab.given(dhcp_server(node));
    pod.shell(format!(
        "busybox arping -c 1 -I eth0 {}
         logger --udp --server 239.255.255.250 --port 1900 hello
         ping -b -c 1 -W 1 {} || true
         {GET_LEASE}",
        node.gateway(),
        node.pod_net.broadcast()
    ))
}
