//! Carries out a plan's steps on this kernel, and owns what they make until it is dropped.

pub mod cgroup;
pub mod packages;
mod process;
pub mod queue;
pub mod reasons;
pub mod relay;
pub mod sys;
pub mod tc;

use std::any::Any;
use std::collections::HashMap;
use std::fs::{self, File};
use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::plan::{Host, Step};
pub use process::{DEADLINE, Process, Transcript, output_of, poll_until, run_here};

pub struct Stage {
    folder: PathBuf,
    namespaces: Mutex<Vec<String>>,
    /// Servers, sockets and loaded programs that a later step refers to by name.
    props: Mutex<HashMap<String, Box<dyn Any + Send>>>,
}

impl Stage {
    pub fn new(tag: &str) -> Result<Self> {
        let folder = PathBuf::from(sys::SCRATCH).join(tag);
        fs::create_dir_all(&folder)?;
        Ok(Self { folder, namespaces: Mutex::default(), props: Mutex::default() })
    }

    /// A path for a file that lasts as long as the stage.
    pub fn file(&self, name: &str) -> String {
        self.folder.join(name).display().to_string()
    }

    pub fn apply(&self, step: &Step) -> Result<()> {
        let mut steps = Vec::new();
        step.flatten_into(&mut steps);
        steps.iter().try_for_each(|step| match step {
            Step::Batch { netns, program, lines } => {
                sys::within(netns, || run_here(&[program, "-batch", "-"], lines).map(drop))
            }
            Step::Run { netns, argv, input } => {
                sys::within(netns, || run_here(argv, input).map(drop))
            }
            Step::Sysctl { netns, key, value } => sys::within(netns, || {
                fs::write(format!("/proc/sys/net/{key}"), value)
                    .with_context(|| format!("cannot set net/{key} in {netns}"))
            }),
            Step::Do(action) => action(self),
            Step::All(_) => self.apply(step),
        })
    }

    pub fn create_namespace(&self, name: &str) -> Result<()> {
        let path = format!("{}/{name}", sys::NAMESPACES);
        File::create_new(&path).with_context(|| format!("cannot create {path}"))?;
        self.namespaces.lock().unwrap().push(name.into());
        sys::in_empty_namespace(|| {
            let none = None::<&str>;
            Ok(mount(Some(sys::OWN_NAMESPACE), path.as_str(), none, MsFlags::MS_BIND, none)?)
        })
    }

    pub fn delete_namespace(&self, name: &str) -> Result<()> {
        self.namespaces.lock().unwrap().retain(|other| other != name);
        let path = format!("{}/{name}", sys::NAMESPACES);
        umount2(path.as_str(), MntFlags::MNT_DETACH)?;
        Ok(fs::remove_file(path)?)
    }

    pub fn keep(&self, name: impl Into<String>, prop: impl Any + Send) {
        self.props.lock().unwrap().insert(name.into(), Box::new(prop));
    }

    pub fn take<T: Any>(&self, name: &str) -> Option<T> {
        let prop = self.props.lock().unwrap().remove(name)?;
        prop.downcast().ok().map(|prop| *prop)
    }

    pub fn with<T: Any, R>(&self, name: &str, work: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let mut props = self.props.lock().unwrap();
        let prop = props.get_mut(name).and_then(|prop| prop.downcast_mut());
        work(prop.with_context(|| format!("nothing called {name} is on the stage"))?)
    }

    /// Drops every prop whose name starts so.
    pub fn discard(&self, prefix: &str) {
        self.props.lock().unwrap().retain(|name, _| !name.starts_with(prefix));
    }

    /// Returns once no TCP socket in the namespace has anything left to send or to send again.
    pub fn await_quiet(&self, netns: &str) -> Result<()> {
        // The heading, FIN_WAIT2, TIME_WAIT, CLOSE and LISTEN.
        const IDLE: [&str; 5] = ["st", "05", "06", "07", "0A"];
        poll_until(&format!("the connections of {netns} have closed"), || {
            let table = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
            let sockets = sys::within(netns, || Ok(table("tcp")? + &table("tcp6")?))?;
            let mut states = sockets.lines().filter_map(|line| line.split_whitespace().nth(3));
            Ok(states.all(|state| IDLE.contains(&state)))
        })
    }

    /// Returns once a datagram has gone from one host to the other and back.
    pub fn await_path(&self, from: &Host, to: &Host) -> Result<()> {
        let bind = |host: &Host| {
            let socket = sys::within(&host.netns, || {
                Ok(UdpSocket::bind(SocketAddr::new(host.address, 0))?)
            })?;
            socket.set_read_timeout(Some(Duration::from_millis(50)))?;
            anyhow::Ok(socket)
        };
        // They stay open, since a datagram may wait a second for its neighbour entry.
        let mut ends = None;
        poll_until(&format!("{} reaches {}", from.netns, to.netns), || {
            let mut round_trip = || {
                let (near, far) = match &mut ends {
                    Some(ends) => ends,
                    None => ends.insert((bind(from)?, bind(to)?)),
                };
                near.send_to(b"up?", far.local_addr()?)?;
                far.send_to(b"up", far.recv_from(&mut [0; 8])?.1)?;
                anyhow::Ok(near.recv(&mut [0; 8])?)
            };
            Ok(round_trip().is_ok())
        })
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.discard("");
        let namespaces = std::mem::take(self.namespaces.get_mut().unwrap());
        for name in namespaces {
            let _ = self.delete_namespace(&name);
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}
