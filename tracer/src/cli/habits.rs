//! tcpdump's short options: each works, or names what does its job here.

use std::ffi::OsString;

use anyhow::{Result, ensure};

/// What tcpdump takes `-s 0` for.
const WHOLE_PACKET: usize = 262_144;

#[derive(clap::Args, Clone, Debug, Default)]
#[group(id = "habits")]
pub struct Args {
    #[arg(short = 'i', hide = true)]
    interface: Option<String>,
    /// svctrace looks no name up in any case.
    #[arg(short = 'n', hide = true, action = clap::ArgAction::Count)]
    numeric: u8,
    #[arg(short = 'r', hide = true)]
    pub file: Vec<std::path::PathBuf>,
}

impl Args {
    pub fn check(&self, can_read: bool) -> Result<()> {
        ensure!(
            self.interface.as_ref().is_none_or(|name| name == "any"),
            "there is no -i: svctrace follows a flow across every device. Narrow it with --netns, --host or \
             --filter, and cut one device out of a recording with `svctrace read FILE --device NAME -w OUT`"
        );
        ensure!(can_read || self.file.is_empty(), "to read a file, run `svctrace read FILE`");
        Ok(())
    }
}

pub fn snaplen(text: &str) -> Result<usize, std::num::ParseIntError> {
    text.parse().map(|bytes| if bytes == 0 { WHOLE_PACKET } else { bytes })
}

/// For `svctrace -i eth0`, and the like.
pub fn without_a_command(words: &[OsString]) -> Option<&'static str> {
    let letters = words.get(1)?.to_str()?.strip_prefix('-').filter(|it| !it.starts_with('-'))?;
    match letters.trim_start_matches('n').chars().next() {
        Some('r') => Some("to read a file, run `svctrace read FILE`"),
        None | Some('i' | 's' | 'c' | 'w') => Some(
            "to trace, run `svctrace trace`, which takes -c, -s, -w and a filter, and needs no -i",
        ),
        _ => None,
    }
}
