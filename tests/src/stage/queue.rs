//! The program behind a netfilter queue: one that makes a race certain, or one that denies all.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use socket2::{Domain, Socket, Type};

pub const NUMBER: u16 = 7;

const SUBSYSTEM: u16 = 3 << 8;
const PACKET: u16 = SUBSYSTEM;
const VERDICT: u16 = SUBSYSTEM | 1;
const CONFIG: u16 = SUBSYSTEM | 2;
/// The netlink and nfnetlink headers.
const HEADERS: usize = 20;
const DROP: u32 = 0;
const ACCEPT: u32 = 1;

pub struct Queue(Socket);

impl Queue {
    /// Binds queue [`NUMBER`] in this thread's namespace.
    pub fn bind(patience: Duration) -> Result<Self> {
        let domain = Domain::from(libc::AF_NETLINK);
        let queue = Self(Socket::new(domain, Type::RAW, Some(libc::NETLINK_NETFILTER.into()))?);
        queue.0.set_read_timeout(Some(patience))?;
        let (command, bind) = (1, [1, 0, 0, 0]);
        queue.send(CONFIG, command, &bind)?;
        let (parameters, copy_metadata) = (2, [0, 0, 0, 0, 1, 0, 0, 0]);
        queue.send(CONFIG, parameters, &copy_metadata)?;
        Ok(queue)
    }

    /// Waits until `count` packets are held, then lets them go on in the order that they came.
    pub fn release_together(self, count: usize) -> Result<()> {
        let held = (0..count).map(|_| self.next_id()).collect::<Result<Vec<_>>>()?;
        held.iter().try_for_each(|id| self.decide(id, ACCEPT))
    }

    /// Drops every packet, for as long as the result is kept.
    pub fn deny_all(self) -> Arc<()> {
        let kept = Arc::new(());
        let alive = Arc::downgrade(&kept);
        std::thread::spawn(move || {
            while alive.strong_count() > 0 {
                // Its patience runs out between packets.
                let _ = self.next_id().and_then(|id| self.decide(&id, DROP));
            }
        });
        kept
    }

    fn next_id(&self) -> Result<Vec<u8>> {
        let mut message = [0; 4096];
        let length = (&self.0).read(&mut message)?;
        ensure!(
            length > HEADERS + 8 && message[4..6] == PACKET.to_ne_bytes(),
            "the queue did not bind"
        );
        // The first attribute is the packet's header, which starts with its id.
        Ok(message[HEADERS + 4..HEADERS + 8].to_vec())
    }

    fn decide(&self, id: &[u8], verdict: u32) -> Result<()> {
        let header = 2;
        self.send(VERDICT, header, &[&verdict.to_be_bytes(), id].concat())
    }

    fn send(&self, kind: u16, attribute: u16, value: &[u8]) -> Result<()> {
        let message = [
            &((HEADERS + 4 + value.len()) as u32).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
            &[0; 10],
            &NUMBER.to_be_bytes(),
            &(4 + value.len() as u16).to_ne_bytes(),
            &attribute.to_ne_bytes(),
            value,
        ];
        self.0.send(&message.concat())?;
        Ok(())
    }
}
