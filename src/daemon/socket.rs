//! The control socket's name, and who is at its other end.
//!
//! The name is abstract, so a crash leaves nothing behind, and is `keelfs-<major>:<minor>-<random>`. Clients find it in
//! `/proc/net/unix` by the mount's device number. Nobody can take it first, because of the random part; anybody can
//! make one like it, so clients check who listens.

use super::mounts::Mount;
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::collections::BTreeSet;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

fn prefix(device: &str) -> String {
    format!("keelfs-{device}-")
}

pub fn listen(device: &str) -> io::Result<UnixListener> {
    let name = format!("{}{}", prefix(device), uuid::Uuid::new_v4().simple());
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// Connects to the mount's daemon, if it is listening.
pub fn connect(mount: &Mount) -> io::Result<Option<UnixStream>> {
    let sockets = std::fs::read("/proc/net/unix")?;
    Ok(names_for(&mount.device, &String::from_utf8_lossy(&sockets))
        .into_iter()
        .filter_map(|name| connect_at_once(name).ok())
        .find(|stream| peer(stream).is_ok_and(|peer| peer.uid() == mount.owner)))
}

pub fn peer(stream: &UnixStream) -> io::Result<UnixCredentials> {
    Ok(getsockopt(stream, sockopt::PeerCredentials)?)
}

fn names_for<'a>(device: &str, sockets: &'a str) -> BTreeSet<&'a str> {
    let prefix = prefix(device);
    let names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    names.filter(|name| name.starts_with(&prefix)).collect()
}

/// Never waits, so that a lookalike with a full backlog cannot hold a client up.
fn connect_at_once(name: &str) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_of_one_device_are_tried() {
        let sockets = "0: 02 0 10000 0001 01 71 @keelfs-0:5-aa\n0: 03 0 0 0001 03 72 @keelfs-0:5-aa\n\
                       0: 02 0 10000 0001 01 73 @keelfs-0:51-bb\n0: 02 0 10000 0001 01 74 /run/keelfs-0:5-cc\n";
        assert_eq!(names_for("0:5", sockets), BTreeSet::from(["keelfs-0:5-aa"]));
    }
}
