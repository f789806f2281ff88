//! Opens the files that svctrace writes, which hold other people's traffic.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};

const OWNER_ONLY: u32 = 0o600;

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
    let file =
        File::options().write(true).create(true).truncate(false).mode(OWNER_ONLY).open(path)?;
    let metadata = file.metadata()?;
    // A pipe or a device such as /dev/null is not ours to change.
    if metadata.is_file() {
        if metadata.mode() & 0o777 != OWNER_ONLY {
            file.set_permissions(Permissions::from_mode(OWNER_ONLY))?;
        }
        file.set_len(0)?;
    }
    Ok(file)
}

/// Finds what would stop [`create_private`], without touching anything.
pub fn check_creatable(path: &Path) -> io::Result<()> {
    let (place, needs) = match fs::metadata(path) {
        _ if is_standard_stream(path) => return Ok(()),
        Ok(found) if found.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        Ok(_) => (path.to_owned(), AccessFlags::W_OK),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) => (path.with_file_name("."), AccessFlags::W_OK | AccessFlags::X_OK),
    };
    Ok(faccessat(AT_FDCWD, &place, needs, AtFlags::AT_EACCESS)?)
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
