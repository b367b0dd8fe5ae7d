//! The ioctls behind `chattr` and `lsattr`. The kernel has checked the caller's right to them.

use super::contents::take_back;
use super::page_cache::WHOLE;
use super::serving::Server;
use crate::fs::{APPEND_ONLY, IMMUTABLE, Result};
use crate::ids::Ino;
use rustix::io::Errno;
use rustix::ioctl::opcode;

/// The kernel's `struct fsxattr`. Its flags come first, and a pool has none of the rest.
type Extended = [u32; 7];

const GET: u32 = libc::FS_IOC_GETFLAGS as u32;
const SET: u32 = libc::FS_IOC_SETFLAGS as u32;
const GET_EXTENDED: u32 = opcode::read::<Extended>(b'X', 31) as _;
const SET_EXTENDED: u32 = opcode::write::<Extended>(b'X', 32) as _;
const PROTECTIONS: u32 = IMMUTABLE | APPEND_ONLY;
/// The two flags have the same order in `Extended`, one bit lower.
const EXTENDED_SHIFT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ioctl {
    Get { shift: u32 },
    Set(u32),
}

impl Ioctl {
    pub fn parse(command: u32, input: &[u8]) -> Result<Ioctl> {
        let split = input.split_first_chunk().map(|(flags, rest)| (u32::from_ne_bytes(*flags), rest));
        let is_known = |flags: u32, rest: &[u8]| {
            flags & !(PROTECTIONS >> EXTENDED_SHIFT) == 0 && rest.iter().all(|byte| *byte == 0)
        };
        match (command, split) {
            (GET, _) => Ok(Ioctl::Get { shift: 0 }),
            (GET_EXTENDED, _) => Ok(Ioctl::Get { shift: EXTENDED_SHIFT }),
            (SET, Some((flags, _))) => Ok(Ioctl::Set(flags)),
            (SET_EXTENDED, Some((flags, rest))) if is_known(flags, rest) => Ok(Ioctl::Set(flags << EXTENDED_SHIFT)),
            (SET | SET_EXTENDED, _) => Err(Errno::OPNOTSUPP),
            _ => Err(Errno::NOTTY),
        }
    }

    pub async fn run(self, server: &Server, ino: Ino, room: usize) -> Result<Vec<u8>> {
        let old = server.fs.attributes(ino).await?.inode.flags;
        match self {
            Ioctl::Get { shift } => {
                let mut output = (old >> shift).to_ne_bytes().to_vec();
                output.resize(room.min(size_of::<Extended>()), 0);
                Ok(output)
            }
            Ioctl::Set(flags) => {
                // What was stored through a mapping until now belongs to the file.
                if flags & !old & PROTECTIONS != 0 {
                    take_back(server, ino, vec![WHOLE]).await;
                }
                server.fs.set_flags(ino, flags).await?;
                server.cache().forget_attributes(ino);
                Ok(Vec::new())
            }
        }
    }
}
