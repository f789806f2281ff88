//! The stream to and from files: svctrace's own pcapng recordings, and anyone's plain captures.
//!
//! docs/recording.md describes the format.

mod block;
mod comment;
mod container;
mod devices;
mod error;
mod file;
mod format;
mod idle;
pub mod incident;
mod input;
mod link;
mod merge;
mod output;
mod packed;
mod plain;
mod reader;
mod recorder;
mod restart;
mod rotation;
mod writer;

pub use error::{Problem, ReadError};
pub use file::{
    Existing, Moved, check_creatable, create_private, is_same_file, is_same_output, make_way,
    may_be_capture,
};
pub use format::{FORMAT_VERSION, LARGEST_BLOCK};
pub use input::Progress;
pub use merge::Replay;
pub use merge::live::{LiveItem, LiveMerge, Streams};
pub use reader::Reader;
pub use recorder::{Keep, Membership, Recorder, RecorderOptions};
pub use rotation::{SMALLEST_CAP, older_part};
pub use writer::Writer;
