//! The control plane: etcd, the API server and a few controllers, on the host between the nodes.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde_json::{Value, json};
use svctrace_lab::feature::Feature;
use svctrace_lab::plan::{Host, nth};
use svctrace_lab::stage::{Process, Stage, run_here, sys};

/// Each one's token is its name. `operator` gets the roles of deploy/, and `nobody` gets none.
const USERS: [(&str, &str); 3] =
    [("admin", "system:masters"), ("operator", "staff"), ("nobody", "staff")];

/// Idle threads and garbage collection are a third of a Go server's work, which emulation makes slow.
pub const THRIFTY_GO: [(&str, &str); 2] = [("GOMAXPROCS", "1"), ("GOGC", "400")];
const UNUSED_APIS: [&str; 5] = [
    "batch/v1",
    "autoscaling/v1",
    "autoscaling/v2",
    "policy/v1",
    "flowcontrol.apiserver.k8s.io/v1",
];

pub static IS_VERBOSE: AtomicBool = AtomicBool::new(false);

pub fn is_verbose() -> bool {
    IS_VERBOSE.load(Ordering::Relaxed)
}

pub struct Api {
    pub host: Host,
    folder: PathBuf,
}

/// Looks seldom, since each look starts a process.
pub fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let patience = Duration::from_secs(if Feature::Guest.is_present() { 150 } else { 30 });
    let start = Instant::now();
    loop {
        let (asked, held) = (Instant::now(), holds());
        if matches!(held, Ok(true)) {
            if is_verbose() {
                println!("waited {} s until {what}", start.elapsed().as_secs());
            }
            return Ok(());
        }
        ensure!(start.elapsed() < patience, "gave up waiting until {what}: {held:?}");
        std::thread::sleep(
            (3 * asked.elapsed()).clamp(Duration::from_millis(100), Duration::from_secs(2)),
        );
    }
}

/// `arguments` are separated by white space.
pub fn start(netns: &str, program: &Path, arguments: &str) -> Result<Process> {
    let mut command = Command::new(program);
    sys::within(netns, || {
        Process::spawn(command.args(arguments.split_whitespace()).envs(THRIFTY_GO))
    })
}

/// The same for something that a server brings about, which is in vain once that has exited.
pub fn until_served(
    server: &mut Process,
    what: &str,
    mut holds: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let waited = until(what, || Ok(server.has_exited()? || holds()?));
    ensure!(!server.has_exited()?, "it exited before {what}:\n{}", last_words(server));
    waited.with_context(|| last_words(server))
}

/// Says what it last printed, if it never does.
pub fn await_exit(process: &mut Process) -> Result<ExitStatus> {
    until("it exits", || process.has_exited()).with_context(|| last_words(process))?;
    process.wait()
}

pub fn await_said(process: &mut Process, start: &str) -> Result<()> {
    let said = process.stderr.clone();
    until_served(process, &format!("it says {start}"), || {
        Ok(said.text().lines().any(|line| line.starts_with(start)))
    })
}

fn last_words(process: &Process) -> String {
    let text = process.stdout.text() + &process.stderr.text();
    text[text.floor_char_boundary(text.len().saturating_sub(4000))..].to_owned()
}

impl Api {
    pub fn start(stage: &Stage, tools: &Path, host: &Host, services: IpNet) -> Result<Self> {
        let api = Self { host: host.clone(), folder: stage.file("").into() };
        let (address, folder) = (host.address, api.folder.display());
        api.write_credentials(nth(services, 1))?;
        let run = |name: &str, arguments: String| {
            start(&host.netns, &tools.join("bin").join(name), &arguments)
        };
        stage.keep("etcd", run("etcd", format!("--data-dir {folder}/etcd"))?);
        let mut server = run(
            "kube-apiserver",
            format!(
                "--etcd-servers http://127.0.0.1:2379 --advertise-address {address}
                 --service-cluster-ip-range {services} --allow-privileged
                 --tls-cert-file {folder}/cert --tls-private-key-file {folder}/key
                 --token-auth-file {folder}/tokens --client-ca-file {folder}/cert --authorization-mode RBAC
                 --service-account-issuer lab --service-account-key-file {folder}/cert
                 --service-account-signing-key-file {folder}/key
                 --kubelet-preferred-address-types InternalIP --enable-priority-and-fairness=false
                 --watch-cache=false --feature-gates SizeBasedListCostEstimate=false
                 --runtime-config {}",
                UNUSED_APIS.map(|api| format!("{api}=false")).join(",")
            ),
        )?;
        until_served(&mut server, "the API server is ready", || Ok(api.text("/readyz")? == "ok"))?;
        stage.keep("kube-apiserver", server);
        let mut controllers = run(
            "kube-controller-manager",
            format!(
                "--kubeconfig {} --leader-elect=false --secure-port 0 --root-ca-file {folder}/cert
                 --controllers daemonset-controller,endpointslice-controller,serviceaccount-controller,{}",
                api.kubeconfig("admin"),
                "root-ca-certificate-publisher-controller"
            ),
        )?;
        let is_set_up = || api.get("/api/v1/namespaces/kube-system/serviceaccounts/default");
        until_served(&mut controllers, "the controllers run", || is_set_up().map(|_| true))?;
        stage.keep("kube-controller-manager", controllers);
        Ok(api)
    }

    /// One key serves for everything, and an elliptic one is quick under emulation. Its certificate is its own authority.
    fn write_credentials(&self, service: IpAddr) -> Result<()> {
        let (address, folder) = (self.host.address, self.folder.display());
        let request = format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2
             -subj /CN=lab -keyout {folder}/key -out {folder}/cert
             -addext subjectAltName=IP:{address},IP:{service}"
        );
        run_here(&request.split_whitespace().collect::<Vec<_>>(), "")?;
        let tokens = USERS.map(|(user, group)| format!("{user},{user},{user},{group}\n"));
        fs::write(self.folder.join("tokens"), tokens.concat())?;
        USERS.iter().try_for_each(|(user, _)| self.write_kubeconfig(user, user, 6443).map(drop))
    }

    pub fn write_kubeconfig(&self, name: &str, user: &str, port: u16) -> Result<String> {
        let server = format!("https://{}", self.host.at(port));
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": self.file("cert")}}],
            "users": [{"name": user, "user": {"token": user}}],
        });
        fs::write(self.kubeconfig(name), config.to_string())?;
        Ok(self.kubeconfig(name))
    }

    pub fn kubeconfig(&self, name: &str) -> String {
        self.file(&format!("{name}.kubeconfig"))
    }

    pub fn file(&self, name: &str) -> String {
        self.folder.join(name).display().to_string()
    }

    /// Sends all requests in turn with one process. Each is a method, a path and a body.
    pub fn send(&self, requests: &[(&str, String, Value)]) -> Result<String> {
        let blocks = requests.iter().map(|(method, path, body)| {
            let kind = if *method == "PATCH" { "merge-patch+json" } else { "json" };
            let data = Value::from(body.to_string());
            let data = if body.is_null() { String::new() } else { format!("data-raw = {data}\n") };
            format!(
                "url = \"https://{}{path}\"\nrequest = {method}\n{data}fail-with-body\nmax-time = 90\n\
                 cacert = {}\noauth2-bearer = admin\nheader = \"Content-Type: application/{kind}\"\n",
                self.host.at(6443),
                self.file("cert"),
            )
        });
        let config = blocks.collect::<Vec<_>>().join("next\n");
        let argv = ["curl", "--silent", "--show-error", "--fail-early", "--config", "-"];
        let output =
            sys::within(&self.host.netns, || svctrace_lab::stage::output_of(&argv, &config))?;
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        let last = &text[text.floor_char_boundary(text.len().saturating_sub(1000))..];
        ensure!(output.status.success(), "{}{last}", String::from_utf8_lossy(&output.stderr));
        Ok(text)
    }

    pub fn text(&self, path: &str) -> Result<String> {
        self.send(&[("GET", path.into(), Value::Null)])
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.text(path)?)?)
    }

    /// A pod's status is not taken at its creation, and so is sent after it.
    pub fn create(&self, objects: &[Value]) -> Result<()> {
        let requests = objects.iter().flat_map(|object| {
            let has_status = object["kind"] == "Pod" && object["status"].is_object();
            let status =
                ("PATCH", path_of(object) + "/status", json!({"status": object["status"]}));
            [Some(("POST", collection_of(object), object.clone())), has_status.then_some(status)]
        });
        self.send(&requests.flatten().collect::<Vec<_>>()).map(drop)
    }

    pub fn patch(&self, object: &Value, change: Value) -> Result<()> {
        self.send(&[("PATCH", path_of(object), change)]).map(drop)
    }

    pub fn delete(&self, objects: &[Value]) -> Result<()> {
        let request = |object| ("DELETE", path_of(object) + "?gracePeriodSeconds=0", Value::Null);
        self.send(&objects.iter().map(request).collect::<Vec<_>>()).map(drop)
    }
}

fn collection_of(object: &Value) -> String {
    let version = object["apiVersion"].as_str().unwrap_or_default();
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = object["metadata"]["namespace"].as_str().map(|name| format!("namespaces/{name}/"));
    let kind = object["kind"].as_str().unwrap_or_default().to_lowercase();
    format!("/{root}/{version}/{}{kind}s", scope.unwrap_or_default())
}

pub fn path_of(object: &Value) -> String {
    format!("{}/{}", collection_of(object), object["metadata"]["name"].as_str().unwrap_or_default())
}
