//! Names and paths as harmless, reversible text.

use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fmt::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// Any bytes, spelled so that no terminal or log acts on them.
///
/// A backslash is doubled. Invalid UTF-8, control characters and direction overrides become `\xNN`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Text(String);

impl Text {
    pub fn from_bytes(bytes: &[u8]) -> Text {
        let mut text = String::with_capacity(bytes.len());
        let escape = |text: &mut String, bytes: &[u8]| {
            for byte in bytes {
                let _ = write!(text, "\\x{byte:02x}");
            }
        };
        for piece in bytes.utf8_chunks() {
            for letter in piece.valid().chars() {
                match letter {
                    '\\' => text.push_str("\\\\"),
                    _ if acts(letter) => escape(&mut text, letter.encode_utf8(&mut [0; 4]).as_bytes()),
                    _ => text.push(letter),
                }
            }
            escape(&mut text, piece.invalid());
        }
        Text(text)
    }

    pub fn from_path(path: impl AsRef<Path>) -> Text {
        Text::from_bytes(path.as_ref().as_os_str().as_bytes())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The original bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        unescape(&self.0)
    }

    pub fn to_path(&self) -> PathBuf {
        OsString::from_vec(self.to_bytes()).into()
    }
}

fn acts(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn unescape(text: &str) -> Vec<u8> {
    let hex = |digit: u8| char::from(digit).to_digit(16);
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::with_capacity(text.len()));
    while !rest.is_empty() {
        let (byte, width) = match *rest {
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', b'x', high, low, ..] if let (Some(high), Some(low)) = (hex(high), hex(low)) => {
                ((high * 16 + low) as u8, 4)
            }
            _ => (rest[0], 1),
        };
        bytes.push(byte);
        rest = &rest[width..];
    }
    bytes
}

/// Takes text that is already spelled, and makes sure of it: it may come from a disk or a socket.
impl From<String> for Text {
    fn from(spelled: String) -> Text {
        Text::from_bytes(&unescape(&spelled))
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_names_become_plain_text_and_back() {
        let name = b"caf\xc3\xa9\n\x1b[2J\xff\\x41";
        let text = Text::from_bytes(name);
        assert_eq!(text.as_str(), r"café\x0a\x1b[2J\xff\\x41");
        assert_eq!(text.to_path().as_os_str().as_bytes(), name);
    }

    #[test]
    fn raw_controls_from_a_socket_are_spelled_out() {
        let text: Text = serde_json::from_str(r#""a\u001bb""#).unwrap();
        assert_eq!(text.as_str(), r"a\x1bb");
    }
}
