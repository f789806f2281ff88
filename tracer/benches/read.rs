//! Times `svctrace read` beside tshark on a million packets, and alone on ten times as many:
//! `cargo bench --bench read`.

#[path = "../tests/recording/build.rs"]
#[allow(dead_code)]
mod build;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use build::*;
use nix::sys::resource::{UsageWho, getrusage};

const PACKETS: u64 = 1_000_000;
const PACKETS_A_SECOND: u64 = 20_000;

/// A segment with these flags.
fn segment(src: &str, dst: &str, seq: u32, ack: u32, flags: u8, payload: &[u8]) -> Vec<u8> {
    let mut packet = tcp(src, dst, seq, Some(ack), payload);
    packet[20 + 13] = flags;
    packet
}

/// One conversation through a Service, each packet before and after NAT, as `-i any` shows it.
fn conversation(number: u32) -> Vec<Vec<u8>> {
    let client = format!("10.244.1.{}:{}", 10 + number % 199, 32_768 + number % 28_000);
    let client = client.as_str();
    if !number.is_multiple_of(10) {
        let (service, backend, id) = ("10.96.0.10:53", "10.244.2.2:53", number as u16);
        let (out, back) = (|to| query(client, to, id, 64), |from| answer(from, client, id, 64));
        return vec![out(service), out(backend), back(backend), back(service)];
    }
    let (service, backend) = ("10.96.0.20:80", "10.244.2.3:8080");
    let (c, s) = (number.wrapping_mul(7919) >> 1, number.wrapping_mul(104_729) >> 1);
    let out = |seq, ack, flags, payload: &[u8]| {
        [service, backend].map(|to| segment(client, to, seq, ack, flags, payload))
    };
    let back = |seq, ack, flags, payload: &[u8]| {
        [backend, service].map(|from| segment(from, client, seq, ack, flags, payload))
    };
    [
        out(c, 0, 0x02, b""),
        back(s, c + 1, 0x12, b""),
        out(c + 1, s + 1, 0x10, b""),
        out(c + 1, s + 1, 0x18, b"GET / HTTP/1.0\r\n\r\n"),
        back(s + 1, c + 19, 0x18, &[b'x'; 1000]),
        out(c + 19, s + 1001, 0x11, b""),
        back(s + 1001, c + 20, 0x11, b""),
        out(c + 20, s + 1002, 0x10, b""),
    ]
    .concat()
}

fn write_capture(path: &Path, packets: u64) -> std::io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    let header = pcap(&[]);
    file.write_all(&header)?;
    for (index, packet) in (0..packets).zip((0..).flat_map(conversation)) {
        let time = EPOCH + index * SECOND / PACKETS_A_SECOND;
        file.write_all(&pcap(&[(time, packet)])[header.len()..])?;
    }
    file.flush()
}

/// Prints and returns its processor time.
fn measure(command: &mut Command) -> f64 {
    let children = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        let time = usage.user_time() + usage.system_time();
        (time.tv_sec() as f64 + time.tv_usec() as f64 / 1e6, usage.max_rss() / 1024)
    };
    let (began, (before, _)) = (Instant::now(), children());
    let status = command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap();
    assert!(status.success(), "{command:?}: {status}");
    let (wall, (after, peak)) = (began.elapsed().as_secs_f64(), children());
    println!("{:.2} s of processor, {wall:.2} s in all, {peak} MB: {command:?}", after - before);
    after - before
}

fn main() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let capture = folder.path().join("capture.pcap");
    let read = |packets| {
        write_capture(&capture, packets).unwrap();
        measure(Command::new(env!("CARGO_BIN_EXE_svctrace")).arg("read").arg(&capture))
    };
    // The kernel reports the largest child so far, so tshark goes last.
    let (tenfold, ours) = (read(10 * PACKETS), read(PACKETS));
    let tshark = measure(Command::new("tshark").arg("-r").arg(&capture));
    println!("svctrace is {:.1} times as fast", tshark / ours);
    println!("ten times the packets take {:.1} times as long", tenfold / ours);
}
