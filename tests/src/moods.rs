//! The lab's TCP server. A request's path, or a line of a made-up protocol, says how it is to behave.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use crate::server::{LARGE_PATH, Server};

const ANNOUNCED: usize = 1_000_000;
const LONGEST_HANG: Duration = Duration::from_secs(60);

pub fn serve(mut stream: TcpStream, server: Server) -> Result<()> {
    let status = if matches!(server, Server::FailingApp) { 503 } else { 200 };
    let mut request = [0; 2048];
    while let length @ 1.. = stream.read(&mut request)? {
        let request = String::from_utf8_lossy(&request[..length]);
        let path = request.split([' ', '\n']).nth(1).unwrap_or_default();
        let head = |size| format!("HTTP/1.1 {status} OK\r\nContent-Length: {size}\r\n\r\n");
        let (first, then) = path.split_once('+').unwrap_or((path, ""));
        match first {
            _ if request.starts_with("say ") && first == "/" => stream.write_all(b"done\n")?,
            "/half" => {
                stream.write_all((head(ANNOUNCED) + &"x".repeat(ANNOUNCED / 20)).as_bytes())?
            }
            "/watch" => stream
                .write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n")?,
            "/nothing" => {}
            _ => {
                let number = |prefix| first.strip_prefix(prefix).and_then(|it| it.parse().ok());
                let is_tardy = first == "/tardy" && matches!(server, Server::TardyApp);
                sleep(Duration::from_millis(number("/after/").unwrap_or(if is_tardy {
                    600
                } else {
                    0
                }) as u64));
                let size: usize = number(LARGE_PATH).unwrap_or(5);
                stream.write_all((head(size) + &"x".repeat(size)).as_bytes())?;
            }
        }
        match then {
            "close" => break,
            "reset" => {
                // What has been written gets out first.
                sleep(Duration::from_millis(200));
                return Ok(socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?);
            }
            "deaf" => sleep(LONGEST_HANG),
            _ => {}
        }
    }
    Ok(())
}
