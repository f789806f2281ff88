//! The stream to and from pcapng.
