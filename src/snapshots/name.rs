//! What a snapshot may be called. Each name is a directory's too.

use super::Error;
use crate::fs::LONGEST_NAME;
use crate::text::Text;
use std::time::SystemTime;

pub fn require_valid(name: &[u8]) -> Result<(), Error> {
    let cause = match name {
        b"" => "it is empty",
        b"." | b".." => "every directory has that name already",
        _ if name.len() > LONGEST_NAME => "it is longer than 255 bytes",
        _ if name.contains(&b'/') => "it has a slash",
        _ if name.contains(&0) => "it has a zero byte",
        _ => return Ok(()),
    };
    Err(Error::BadName(Text::from_bytes(&name[..name.len().min(LONGEST_NAME)]), cause))
}

/// The time in UTC, with no colon, which Windows cannot show. A number follows if that `is_taken`.
pub fn by_time(prefix: &str, time: SystemTime, is_taken: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let time = humantime::format_rfc3339_seconds(time).to_string();
    let first = format!("{prefix}{}", time.trim_end_matches('Z').replace(':', "."));
    let numbered = (2..).map(|number: u32| format!("{first}-{number}"));
    [first.clone()].into_iter().chain(numbered).map(String::into_bytes).find(|name| !is_taken(name)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, UNIX_EPOCH};

    #[test]
    fn a_name_must_suit_a_directory() {
        for bad in [&b""[..], b".", b"..", b"a/b", b"a\0", &[b'a'; 256]] {
            assert!(require_valid(bad).is_err());
        }
        assert!([&b"..."[..], b"-a b\n\xff", &[b'a'; 255]].into_iter().all(|name| require_valid(name).is_ok()));
    }

    #[test]
    fn a_second_snapshot_in_one_second_is_numbered() {
        let time = UNIX_EPOCH + Duration::from_secs(90_061);
        assert_eq!(by_time("", time, |_| false), b"1970-01-02T01.01.01");
        assert_eq!(by_time("x-", time, |name| !name.ends_with(b"-3")), b"x-1970-01-02T01.01.01-3");
    }
}
