//! Opens a recording's file. A rotating one carries on where its last run stopped.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::container::{Container, Item};
use super::format::{Identity, decode};
use super::{Existing, Moved, RecorderOptions, Writer, create_private, make_way, older_part};
use crate::Record;
use crate::select::Selection;

/// A part of a rotating recording that is on disk.
struct Part {
    identity: Identity,
    selection: Selection,
    /// Up to the end of its last whole block.
    length: u64,
    /// It was closed for the next part, which never came.
    is_closed: bool,
}

/// Also gives what had to be moved aside.
pub fn open(path: &Path, options: &RecorderOptions) -> io::Result<(Writer<File>, Vec<Moved>)> {
    let rotates = options.cap.is_some();
    let can_go_on =
        |part: &Part| options.carries_on.as_ref() == Some(&part.selection) && !part.is_closed;
    let may_go_on = rotates && options.existing == Existing::MoveAside;
    let earlier = may_go_on.then(|| Part::at(path)).flatten().filter(can_go_on);
    let mut moved = Vec::new();
    let older = older_part(path);
    let is_own =
        |part: Part| earlier.as_ref().is_some_and(|it| it.identity.run == part.identity.run);
    if rotates && !Part::at(&older).is_some_and(is_own) {
        moved.extend(make_way(&older, options.existing)?);
    }
    let Some(Part { identity, length, .. }) = earlier else {
        moved.extend(make_way(path, options.existing)?);
        let identity = Identity { rotates, ..Identity::of_new_run() };
        return Ok((Writer::in_section(create_private(path)?, identity, 0)?, moved));
    };
    let mut file = File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
    file.set_len(length)?;
    file.seek(SeekFrom::End(0))?;
    Ok((Writer::in_section(file, identity, length)?, moved))
}

impl Part {
    /// `None` for anything else, and for a part that is damaged or compressed.
    fn at(path: &Path) -> Option<Self> {
        let size = path.symlink_metadata().ok().filter(|it| it.is_file())?.len();
        let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path).ok()?;
        let mut container = Container::open(Box::new(file)).ok().filter(|it| !it.is_packed())?;
        let (mut identity, mut selection, mut is_closed) = (None, None, false);
        loop {
            match container.next().ok()? {
                Item::Section { identity: own, .. } => {
                    identity = Some(own.filter(|it| it.rotates)?)
                }
                Item::Record { body, .. } if selection.is_none() => {
                    let Record::Start(start) = decode(body)? else { return None };
                    selection = Some(start.selection);
                }
                Item::Continued => is_closed = true,
                Item::End { .. } => break,
                _ if identity.is_none() => return None,
                _ => {}
            }
        }
        let length = container.offset().min(size);
        Some(Self { identity: identity?, selection: selection?, length, is_closed })
    }
}
