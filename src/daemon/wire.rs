//! Frames messages as lines of JSON, of bounded size.

use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, Read, Write};

/// Room for thousands of disks.
pub const LARGEST_REQUEST: u64 = 1 << 20;
/// Room to locate every chunk of a file of tens of terabytes.
pub const LARGEST_RESPONSE: u64 = 1 << 30;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the connection closed")]
    Closed,
    #[error("the time ran out")]
    TimedOut,
    #[error("the message is over {0} bytes long")]
    TooLong(u64),
    #[error("the message makes no sense to this version of keelfs ({0})")]
    Garbled(#[from] serde_json::Error),
    #[error(transparent)]
    Io(io::Error),
}

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

pub fn receive<T: DeserializeOwned>(stream: impl Read, largest: u64) -> Result<T, WireError> {
    let mut line = Vec::new();
    match BufReader::new(stream.take(largest)).read_until(b'\n', &mut line) {
        Ok(_) if line.ends_with(b"\n") => Ok(serde_json::from_slice(&line)?),
        Ok(length) if length as u64 == largest => Err(WireError::TooLong(largest)),
        Ok(_) => Err(WireError::Closed),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(WireError::TimedOut),
        Err(error) => Err(WireError::Io(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::Candidate;
    use crate::daemon::protocol::{Request, Response};
    use crate::text::Text;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn line_adding(path: &[u8]) -> (Request, Vec<u8>) {
        let disks = vec![Candidate { path: Text::from_bytes(path), group: None }];
        let (request, mut line) = (Request::Add { disks, size: Some(7), dry_run: true }, Vec::new());
        send(&mut line, &request).unwrap();
        (request, line)
    }

    #[test]
    fn an_endless_message_is_cut_off() {
        assert!(matches!(receive::<Request>(io::repeat(b'['), 4096), Err(WireError::TooLong(4096))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_path_arrives_unchanged(path: Vec<u8>) {
            let (request, line) = line_adding(&path);
            prop_assert_eq!(receive::<Request>(&line[..], LARGEST_REQUEST).unwrap(), request);
        }

        #[test]
        fn garbage_is_refused(mut garbage: Vec<u8>) {
            garbage.push(b'\n');
            prop_assert!(receive::<Request>(&garbage[..], LARGEST_REQUEST).is_err());
            prop_assert!(receive::<Response>(&garbage[..], LARGEST_RESPONSE).is_err());
        }

        #[test]
        fn a_request_that_trails_off_into_garbage_is_refused(cut: prop::sample::Index, garbage: Vec<u8>) {
            let (_, line) = line_adding(b"/mnt/d1");
            let line = [&line[..cut.index(line.len() - 2)], &garbage, b"\n"].concat();
            prop_assert!(receive::<Request>(&line[..], LARGEST_REQUEST).is_err());
        }
    }
}
