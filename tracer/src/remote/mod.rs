//! Runs the tracer on another node: in a pod made for the purpose, by way of `exec`.
//!
//! `attach` would copy the recording, packets and all, into the node's container log. And `exec`
//! can lose the end of the output of a process that exits right after writing it, so the far end,
//! in `cli::agent`, stays until its input is closed.

mod fleet;
mod manifest;
mod pods;

use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, interval, sleep_until, timeout};

pub use fleet::{Fleet, News, Orders};
pub use manifest::{DEFAULT_IMAGE, PodOptions};
use pods::Pods;

/// The far end gets this on its input now and then, and stops at any other byte.
pub const STILL_HERE: u8 = b'.';
const STOP: u8 = b'q';
/// The far end stops by itself after this long with neither.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const HEARTBEAT: Duration = Duration::from_secs(10);
/// How long a tracer that was told to stop has to finish its recording.
const LAST_WORDS: Duration = Duration::from_secs(60);
const CHUNK: usize = 64 << 10;

enum Progress {
    /// The node's recording, as it is made.
    Stream(Recording),
    Warning(String),
}

/// Dropping it acknowledges the end of the recording.
pub struct Recording {
    chunks: mpsc::Receiver<Bytes>,
    rest: Bytes,
}

impl Read for Recording {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.rest.is_empty() {
            self.rest = self.chunks.blocking_recv().unwrap_or_default();
        }
        (&mut self.rest).reader().read(buffer)
    }
}

struct Tracer<'a> {
    pods: &'a Pods,
    node: &'a str,
    /// For `svctrace agent`.
    arguments: &'a [String],
    start_timeout: Duration,
    stop: watch::Receiver<bool>,
}

impl Tracer<'_> {
    /// Traces until told to stop. The pod is left for [`Pods::delete`].
    async fn run(mut self, name: &str, report: impl Fn(Progress)) -> Result<()> {
        let start = async {
            self.pods.create(name, self.node).await?;
            self.pods.await_running(name, self.start_timeout).await?;
            let command = ["svctrace", "agent"].map(String::from);
            let exec = timeout(
                self.start_timeout,
                self.pods.exec(name, [&command[..], self.arguments].concat()),
            );
            exec.await.ok().context("the API server cannot reach its kubelet")?
        };
        let mut process = tokio::select! {
            started = start => started?,
            _ = self.stop.wait_for(|&stop| stop) => bail!("its tracer had not started yet"),
        };
        let pipes = (process.stdin(), process.stdout(), process.stderr());
        let (Some(mut input), Some(mut output), Some(errors)) = pipes else {
            bail!("the API server gave no streams");
        };
        let (chunks, receiver) = mpsc::channel(16);
        let mut recording = Some(Recording { chunks: receiver, rest: Bytes::new() });
        let forward = async {
            let mut buffer = BytesMut::with_capacity(CHUNK);
            while output.read_buf(&mut buffer).await.is_ok_and(|length| length > 0) {
                recording.take().into_iter().for_each(|it| report(Progress::Stream(it)));
                if chunks.send(buffer.split().freeze()).await.is_err() {
                    break;
                }
                buffer.reserve(CHUNK);
            }
            Ok(())
        };
        let relay = async {
            let mut lines = BufReader::new(errors).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                if let Some(error) = line.strip_prefix("error: ") {
                    bail!("{error}");
                }
                line.strip_prefix("warning: ")
                    .iter()
                    .for_each(|&it| report(Progress::Warning(it.into())));
            }
            Ok(())
        };
        let steer = async {
            let mut beat = interval(HEARTBEAT);
            loop {
                tokio::select! {
                    _ = beat.tick() => drop(input.write_all(&[STILL_HERE]).await),
                    () = async { drop(self.stop.wait_for(|&stop| stop).await) } => break,
                }
            }
            let deadline = Instant::now() + LAST_WORDS;
            let _ = input.write_all(&[STOP]).await;
            sleep_until(deadline).await;
        };
        tokio::select! {
            ended = async { tokio::try_join!(forward, relay) } => ended.map(drop)?,
            () = chunks.closed() => {}
            () = steer => bail!("its tracer did not stop when told to"),
        }
        if recording.is_some() {
            bail!("its tracer ended without recording anything");
        }
        Ok(())
    }
}
