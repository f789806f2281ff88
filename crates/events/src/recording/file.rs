//! Opens the files that svctrace writes, which hold other people's traffic, and keeps what was there.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};

use super::Problem;

const OWNER_ONLY: u32 = 0o600;

/// What is to become of a file that an output's name has already.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Existing {
    #[default]
    MoveAside,
    Overwrite,
}

/// A file or a link that gave way to an output.
pub struct Moved {
    pub from: PathBuf,
    pub to: PathBuf,
}

enum Occupant {
    Nothing,
    /// A pipe, a device, or a descriptor that the caller has opened. It is not ours to change.
    Stream,
    /// A symbolic link to anything else. It is never followed, since anyone may have made it.
    Link,
    File {
        is_empty: bool,
    },
}

fn occupant(path: &Path) -> io::Result<Occupant> {
    let own = match fs::symlink_metadata(path) {
        _ if is_standard_stream(path) => return Ok(Occupant::Stream),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Occupant::Nothing),
        own => own?,
    };
    let is_descriptor = ["/dev/fd", "/proc/self/fd", "/dev/stdout", "/dev/stderr"]
        .iter()
        .any(|it| path.starts_with(it));
    let leads_to_stream = fs::metadata(path)
        .is_ok_and(|target| target.file_type().is_fifo() || target.file_type().is_char_device());
    Ok(match own {
        _ if path.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        _ if own.is_file() => Occupant::File { is_empty: own.len() == 0 },
        _ if own.is_symlink() && !is_descriptor && !leads_to_stream => Occupant::Link,
        _ => Occupant::Stream,
    })
}

/// Frees the name for [`create_private`], and tells what it has moved to do so.
pub fn make_way(path: &Path, existing: Existing) -> io::Result<Option<Moved>> {
    match (occupant(path)?, existing) {
        (Occupant::Link, Existing::Overwrite) => fs::remove_file(path).map(|()| None),
        (Occupant::Link | Occupant::File { is_empty: false }, Existing::MoveAside) => {
            move_aside(path).map(Some).map_err(|error| {
                let why =
                    format!("it exists, and cannot be moved aside ({error}); see --overwrite");
                io::Error::new(error.kind(), why)
            })
        }
        _ => Ok(None),
    }
}

/// The new name has another ending, so that a glob for the old one does not take both.
fn move_aside(path: &Path) -> io::Result<Moved> {
    let mut number = 0u64;
    let to = loop {
        number += 1;
        let to = path.with_added_extension(format!("old{number}"));
        // An empty file holds the name, since a rename replaces whatever has it.
        match File::create_new(&to) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            held => break held.map(|_| to)?,
        }
    };
    fs::rename(path, &to).inspect_err(|_| drop(fs::remove_file(&to)))?;
    Ok(Moved { from: path.to_owned(), to })
}

/// Creates or empties a file that only its owner can read. `-` is standard output.
pub fn create_private(path: &Path) -> io::Result<File> {
    if is_standard_stream(path) {
        if io::stdout().is_terminal() {
            return Err(io::Error::other(
                "standard output is a terminal; redirect it or name a file",
            ));
        }
        return duplicate(io::stdout().as_fd());
    }
    // The caller's shell has opened it, perhaps with `>>` on a capture.
    if matches!(occupant(path)?, Occupant::Stream) {
        return File::options().append(true).open(path);
    }
    let mut options = File::options();
    options
        .write(true)
        .create(true)
        .truncate(false)
        .mode(OWNER_ONLY)
        .custom_flags(libc::O_NOFOLLOW);
    let file = options.open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() {
        if metadata.mode() & 0o777 != OWNER_ONLY {
            file.set_permissions(Permissions::from_mode(OWNER_ONLY))?;
        }
        file.set_len(0)?;
    }
    Ok(file)
}

/// Finds what would stop [`make_way`] or [`create_private`], without touching anything.
pub fn check_creatable(path: &Path, existing: Existing) -> io::Result<()> {
    let (place, needs) = match (occupant(path)?, existing) {
        _ if is_standard_stream(path) => return Ok(()),
        (Occupant::Stream | Occupant::File { is_empty: true }, _)
        | (Occupant::File { .. }, Existing::Overwrite) => (path.to_owned(), AccessFlags::W_OK),
        _ => (path.with_file_name("."), AccessFlags::W_OK | AccessFlags::X_OK),
    };
    Ok(faccessat(AT_FDCWD, &place, needs, AtFlags::AT_EACCESS)?)
}

/// Whether the name leads to a file that is not text: a capture in any format, packed or not.
pub fn may_be_capture(path: &Path) -> io::Result<bool> {
    if !path.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    File::open(path)?.take(512).read_to_end(&mut start)?;
    Ok(!matches!(Problem::from_first_bytes(&start), Problem::Empty | Problem::Text))
}

/// Whether writing `output` would destroy `input`, by whatever links or redirections.
pub fn is_same_file(input: &Path, output: &Path) -> bool {
    match (metadata(input, io::stdin().as_fd()), metadata(output, io::stdout().as_fd())) {
        (Ok(a), Ok(b)) => a.is_file() && (a.dev(), a.ino()) == (b.dev(), b.ino()),
        _ => false,
    }
}

/// Whether what is written to the two would end up mixed. Neither need exist yet.
pub fn is_same_output(a: &Path, b: &Path) -> bool {
    let to_be_made = |path: &Path| {
        let path = std::path::absolute(path).ok().filter(|_| !is_standard_stream(path))?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    match [a, b].map(|path| metadata(path, io::stdout().as_fd())) {
        _ if is_standard_stream(a) && is_standard_stream(b) => true,
        [Ok(a), Ok(b)] => {
            !a.file_type().is_char_device() && (a.dev(), a.ino()) == (b.dev(), b.ino())
        }
        _ => to_be_made(a).is_some_and(|a| Some(a) == to_be_made(b)),
    }
}

pub(super) fn is_standard_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

pub(super) fn duplicate(stream: BorrowedFd) -> io::Result<File> {
    stream.try_clone_to_owned().map(File::from)
}

fn metadata(path: &Path, standard: BorrowedFd) -> io::Result<Metadata> {
    if is_standard_stream(path) { duplicate(standard)?.metadata() } else { fs::metadata(path) }
}
