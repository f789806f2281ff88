//! Keeps other people's text harmless in output and in printed commands.

use std::borrow::Cow;
use std::net::SocketAddr;

/// Characters that a terminal acts on, or that reorder or break the text around them.
pub fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn has_active(text: &str) -> bool {
    // Every active character has one of these bytes, which are far quicker to look for.
    let is_suspect = |byte: u8| matches!(byte, 0..0x20 | 0x7f..=0x81 | 0xc2);
    text.bytes().fold(false, |found, byte| found | is_suspect(byte)) && text.chars().any(is_active)
}

/// The text on one line, with control characters spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !has_active(text) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_active(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    Cow::Owned(safe)
}

/// The text as one word of a shell command.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.,:/=@+".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return Cow::Borrowed(text);
    }
    if !has_active(text) {
        return Cow::Owned(format!("'{}'", text.replace('\'', r"'\''")));
    }
    let escape = |byte: u8| match byte {
        b' '..=b'~' if !br"'\%-!".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let escaped: String = text.bytes().map(escape).collect();
    // dash lacks `$'…'`, but nothing else keeps a last newline.
    Cow::Owned(match text.ends_with('\n') {
        true => format!("$'{escaped}'"),
        false => format!("\"$(printf '{escaped}')\""),
    })
}

/// The text for which [`shell_word`] gives exactly this word.
pub fn read_shell_word(word: &str) -> Option<String> {
    let between = |start: &str, end: &str| word.strip_prefix(start)?.strip_suffix(end);
    let text = match between("\"$(printf '", "')\"").or_else(|| between("$'", "'")) {
        Some(escaped) => {
            let mut pieces = escaped.split('\\');
            let mut bytes = pieces.next()?.as_bytes().to_vec();
            for piece in pieces {
                let (octal, rest) = piece.split_at_checked(3)?;
                bytes.push(u8::from_str_radix(octal, 8).ok()?);
                bytes.extend(rest.bytes());
            }
            String::from_utf8(bytes).ok()?
        }
        None => between("'", "'").unwrap_or(word).replace(r"'\''", "'"),
    };
    (shell_word(&text) == word).then_some(text)
}

/// A rule's comment as `iptables -S` prints it.
pub fn iptables_comment(text: &str) -> Cow<'_, str> {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
        return Cow::Borrowed(text);
    }
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\'', r"\'");
    Cow::Owned(format!("\"{escaped}\""))
}

/// Replaces `word` wherever it is not part of a longer name or address.
pub fn replace_word(text: &str, word: &str, with: &str) -> String {
    fn goes_on(mut next: impl Iterator<Item = char>) -> bool {
        match next.next() {
            Some('.' | '-') => next.next().is_some_and(char::is_alphanumeric),
            other => other.is_some_and(char::is_alphanumeric),
        }
    }
    let (mut out, mut from) = (String::new(), 0);
    for (at, _) in text.match_indices(word).filter(|_| !word.is_empty()) {
        let (before, after) = (&text[..at], &text[at + word.len()..]);
        if !goes_on(before.chars().rev()) && !goes_on(after.chars()) {
            out.extend([&text[from..at], with]);
            from = at + word.len();
        }
    }
    out + &text[from..]
}

/// The text before the first NUL.
pub fn c_string(bytes: &[u8]) -> Cow<'_, str> {
    let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
    String::from_utf8_lossy(&bytes[..end])
}

/// As `Display` writes it, at a fraction of the cost.
pub fn push_address(out: &mut String, address: SocketAddr) {
    let SocketAddr::V4(v4) = address else { return out.push_str(&address.to_string()) };
    let digit = |value: u8| char::from(b'0' + value % 10);
    for (octet, separator) in v4.ip().octets().into_iter().zip(['.', '.', '.', ':']) {
        if octet >= 100 {
            out.push(digit(octet / 100));
        }
        if octet >= 10 {
            out.push(digit(octet / 10));
        }
        out.push(digit(octet));
        out.push(separator);
    }
    out.push_str(itoa::Buffer::new().format(v4.port()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), r"a\u{1b}[2J\n\u{202e}é");
    }

    #[test]
    fn the_shell_reads_a_quoted_word_back_unchanged() {
        let texts = ["eth0", "", "a b", "it's", "$(id)`id`;", "-\x1b[0m'\\\n%s\"$(id)\u{9b}1"];
        let cases = ["sh", "bash"].into_iter().flat_map(|shell| texts.map(|text| (shell, text)));
        for (shell, text) in cases.chain([("bash", "a'\n")]) {
            let script = format!("printf %s {}", shell_word(text));
            let output = std::process::Command::new(shell).args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), text);
            assert_eq!(printable(&script), script);
        }
    }

    #[test]
    fn addresses_are_written_as_display_writes_them() {
        for text in ["0.9.10.99:0", "100.101.200.255:65535", "[fd00::1]:53"] {
            let mut written = String::new();
            push_address(&mut written, text.parse().unwrap());
            assert_eq!(written, text);
        }
    }

    #[test]
    fn the_quick_search_misses_no_active_character() {
        assert!(
            (char::MIN..=char::MAX).all(|c| has_active(c.encode_utf8(&mut [0; 4])) == is_active(c))
        );
    }
}
