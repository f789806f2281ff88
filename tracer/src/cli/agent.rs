//! The far end of `svctrace cluster`, inside a tracer pod.
//!
//! `wait` is the pod's command, and `trace` is started beside it by `exec`. A socket ties their
//! lives together, and `trace` lives only while its client does, so a pod ends by itself.

use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Once;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::{Outcome, say, trace};
use crate::remote::{LONGEST_SILENCE, STILL_HERE};

/// Each pod has a /dev/shm of its own.
const SOCKET: &str = "/dev/shm/svctrace-agent";
/// How long either half waits for the other.
const PATIENCE: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Command {
    Wait,
    Trace(Box<trace::Args>),
    Incidents {
        #[arg(long)]
        dir: String,
    },
}

pub fn run(command: Command) -> Result<Outcome> {
    match command {
        Command::Wait => wait().map(|()| Outcome::NoFailure),
        Command::Trace(mut args) => {
            args.is_one_of_a_cluster = true;
            for_client(|| trace::run(*args).map(drop))
        }
        Command::Incidents { dir } => for_client(|| super::cluster::incidents::send(&dir)),
    }
}

fn wait() -> Result<()> {
    let listener = UnixListener::bind(SOCKET).with_context(|| format!("cannot make {SOCKET}"))?;
    listener.set_nonblocking(true)?;
    let (mut tracer, _) = patiently(|| listener.accept()).context("no client came")?;
    // Leaving at once would have the tracer killed before it has detached.
    let (mut signals, line) = (Signals::new([SIGTERM])?, tracer.try_clone()?);
    thread::spawn(move || signals.forever().next().map(|_| line.shutdown(Shutdown::Write)));
    Ok(io::copy(&mut tracer, &mut io::sink()).map(drop)?)
}

fn for_client(work: impl FnOnce() -> Result<()>) -> Result<Outcome> {
    let mut pod = patiently(|| UnixStream::connect(SOCKET)).context("this is no tracer pod")?;
    thread::spawn(move || {
        let _ = pod.read(&mut [0]);
        stop();
        // The pod ends when the socket closes, which must wait for this process's exit.
        std::mem::forget(pod);
    });
    let (input, (ended, input_end)) = (input(), channel::<()>());
    thread::spawn(move || {
        while input.recv_timeout(LONGEST_SILENCE) == Ok(STILL_HERE) {}
        stop();
        while input.recv_timeout(LONGEST_SILENCE).is_ok() {}
        drop(ended);
        // The trace may be stuck writing to a client that has gone.
        thread::sleep(LONGEST_SILENCE);
        signal_hook::low_level::exit(2);
    });
    match work() {
        // The client closes the input once it has read the end of the recording.
        Ok(()) => drop(input_end.recv_timeout(LONGEST_SILENCE)),
        Err(error) => {
            say(format_args!("error: {error:#}"));
            let _ = input_end.recv_timeout(LONGEST_SILENCE);
            bail!("the trace has failed");
        }
    }
    Ok(Outcome::NoFailure)
}

fn input() -> Receiver<u8> {
    let (sender, receiver) = channel();
    thread::spawn(move || {
        io::stdin().lock().bytes().map_while(Result::ok).try_for_each(|it| sender.send(it))
    });
    receiver
}

/// As Ctrl-C does, and once: a second signal would cut the recording short.
fn stop() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| drop(signal_hook::low_level::raise(SIGINT)));
}

fn patiently<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    use ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
    let began = Instant::now();
    loop {
        match attempt() {
            Err(error)
                if matches!(error.kind(), WouldBlock | NotFound | ConnectionRefused)
                    && began.elapsed() < PATIENCE =>
            {
                thread::sleep(POLL);
            }
            result => return result,
        }
    }
}
