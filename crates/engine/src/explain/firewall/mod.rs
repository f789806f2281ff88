//! What to do about a netfilter rule: the narrowest change that lets one flow pass, in the words of
//! whatever keeps the rule.
//!
//! A rule may come from a recording that anyone wrote. So no command is taken from it, and a name
//! that the command's own parser could take for more than a name gives no command at all.

mod advice;
mod commands;
mod manager;
mod traffic;

pub use advice::{allow, keep_tracked};
pub use commands::{list_command, shown};
pub use manager::Manager;
