//! What a kubeconfig or the API holds is never printed.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use crate::build::save;
use crate::command::{Output, shell};

const SECRET: &str = "s3cr3t-t0k3n";

fn cluster_with(server: &str, user: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let config = format!(
        "clusters:\n- name: c\n  cluster:\n    server: {server}\n\
         contexts:\n- name: x\n  context: {{cluster: c, user: u, namespace: n}}\n\
         current-context: x\nusers:\n- name: u\n  user:\n{user}\n"
    );
    save(&folder, "config", config.as_bytes());
    let script = "env -i PATH=$PATH $0 cluster --verbose --kubeconfig config --node a --kube-wait 1s --start-timeout 1s";
    let output = shell(folder.path(), script);
    assert_eq!(output.status, 2);
    assert!(!format!("{}{}", output.stdout, output.stderr).contains(SECRET), "{}", output.stderr);
    output
}

/// Gives every request this reply, for as long as the tests run.
fn api_that_says(status: &'static str, body: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
            lines.find(String::is_empty);
            let head =
                format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}", body.len());
            let _ = write!(&stream, "{head}\r\n\r\n{body}");
        }
    });
    url
}

#[test]
#[ignore = "needs coreutils"]
fn a_mistake_in_a_kubeconfig_is_given_by_its_place() {
    let server = api_that_says("403 Forbidden", String::new());
    for user in [
        format!("\ttoken: {SECRET}"),
        format!("    exec: {SECRET}"),
        format!("    token: [{SECRET}"),
    ] {
        let said = cluster_with(&server, &user).stderr;
        assert!(["config", "line 1", "column"].iter().all(|word| said.contains(word)), "{said}");
    }
}

#[test]
#[ignore = "needs coreutils"]
fn what_a_credential_plugin_prints_is_not_repeated() {
    let user = format!(
        "    exec: {{apiVersion: client.authentication.k8s.io/v1, command: echo, args: [{SECRET}]}}"
    );
    let said = cluster_with(&api_that_says("403 Forbidden", String::new()), &user).stderr;
    assert!(said.contains("credential plugin"), "{said}");
}

#[test]
#[ignore = "needs coreutils"]
fn a_reply_that_makes_no_sense_is_not_echoed() {
    for status in ["200 OK", "500 Oops"] {
        let body =
            format!(r#"{{"items": "{SECRET}", "metadata": "{SECRET}", "code": "{SECRET}"}}"#);
        cluster_with(&api_that_says(status, body), &format!("    token: {SECRET}"));
    }
}
