//! How a command gets into a network namespace.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::{read_shell_word, shell_word};

/// Shown as the prefix of a command. A recording stores that prefix, and is not trusted with it:
/// what is read is parsed, and anything but the forms written here is [`Self::Unknown`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Entrance {
    /// The command needs no prefix.
    #[default]
    Here,
    /// A name in /run/netns.
    Name(String),
    Mount(String),
    Process(u32),
    Unknown,
}

impl fmt::Display for Entrance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Here => Ok(()),
            Self::Name(name) => write!(f, "ip netns exec {} ", shell_word(name)),
            Self::Mount(path) => write!(f, "nsenter --net={} ", shell_word(path)),
            Self::Process(pid) => write!(f, "nsenter -t {pid} -n "),
            // Pasted as it is, this fails, where no prefix would change the wrong namespace.
            Self::Unknown => f.write_str("nsenter -t PID-IN-THAT-NAMESPACE -n "),
        }
    }
}

impl From<Entrance> for String {
    fn from(entrance: Entrance) -> Self {
        entrance.to_string()
    }
}

impl From<String> for Entrance {
    fn from(prefix: String) -> Self {
        let between = |start: &str, end: &str| prefix.strip_prefix(start)?.strip_suffix(end);
        let name = || between("ip netns exec ", " ").and_then(read_shell_word).map(Self::Name);
        let mount = || between("nsenter --net=", " ").and_then(read_shell_word).map(Self::Mount);
        let process = || between("nsenter -t ", " -n ")?.parse().ok().map(Self::Process);
        let here = prefix.is_empty().then_some(Self::Here);
        here.or_else(name).or_else(mount).or_else(process).unwrap_or(Self::Unknown)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(0),
            ..ProptestConfig::default()
        })]

        #[test]
        fn what_is_written_is_read_back(name in "[a-c '\\\\%$\"\n\x1b\u{202e}é-]{0,8}", pid: u32) {
            let all = [Entrance::Name(name.clone()), Entrance::Mount(name), Entrance::Process(pid)];
            for entrance in all {
                prop_assert_eq!(Entrance::from(entrance.to_string()), entrance);
            }
        }
    }

    #[test]
    fn any_other_prefix_is_unknown() {
        for prefix in [
            "reboot; ",
            "ip netns exec blue sh -c reboot ",
            "ip netns exec $(reboot) ",
            "ip netns exec 'a';reboot;'b' ",
            "ip netns exec \"$(printf 'a';reboot;echo 'b')\" ",
            "nsenter -t 1 -m -n ",
        ] {
            assert_eq!(Entrance::from(prefix.to_owned()), Entrance::Unknown, "{prefix}");
        }
    }
}
