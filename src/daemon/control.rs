//! The daemon's end of the control socket.

use super::protocol::{Request, Response};
use super::{socket, wire};
use crate::fuse::Credentials;
use async_lock::{Semaphore, SemaphoreGuardArc};
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// How long a client may keep silent, or leave its answer unread.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The rest after a failed `accept`, which would otherwise spin while descriptors are short.
const BACKOFF: Duration = Duration::from_millis(100);
/// Guests can cost the daemon no more threads than this.
const MOST_GUESTS: usize = 32;

/// A client that is owed a response.
pub struct Caller {
    stream: UnixStream,
    guest: Option<Guest>,
}

/// A user who is neither root nor the daemon's own.
pub struct Guest {
    pub uid: u32,
    pub groups: Vec<u32>,
    _permit: SemaphoreGuardArc,
}

impl Caller {
    pub fn guest(&self) -> Option<&Guest> {
        self.guest.as_ref()
    }

    pub fn reply(&self, response: &Response) {
        if let Err(error) = wire::send(&self.stream, response) {
            log::debug!("a client left without its answer: {error}");
        }
    }
}

/// Accepts connections until it is dropped.
pub struct Control(Arc<UnixListener>);

impl Control {
    /// Calls `handle` with each request, on a thread for that connection.
    pub fn start(device: &str, handle: impl Fn(Request, Caller) + Clone + Send + 'static) -> io::Result<Control> {
        let listener = Arc::new(socket::listen(device)?);
        let control = Control(listener.clone());
        let permits = Arc::new(Semaphore::new(MOST_GUESTS));
        thread::Builder::new().name("control".into()).spawn(move || {
            loop {
                match listener.accept().and_then(|(stream, _)| admit(stream, &permits, handle.clone())) {
                    Ok(()) => {}
                    // This is how `accept` tells of a shutdown.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Err(error) => {
                        log::debug!("cannot take a control connection: {error}");
                        thread::sleep(BACKOFF);
                    }
                }
            }
        })?;
        Ok(control)
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&*self.0, rustix::net::Shutdown::Both);
    }
}

fn admit(
    stream: UnixStream,
    permits: &Arc<Semaphore>,
    handle: impl FnOnce(Request, Caller) + Send + 'static,
) -> io::Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let peer = socket::peer(&stream)?;
    let mut caller = Caller { stream, guest: None };
    if ![0, rustix::process::geteuid().as_raw()].contains(&peer.uid()) {
        let Some(permit) = permits.try_acquire_arc() else {
            caller.reply(&Response::Refused("too many users are asking the daemon; try again, or use sudo".into()));
            return Ok(());
        };
        // The number may belong to another process by now.
        let process = Credentials::of(peer.pid() as u32).filter(|process| process.uid == peer.uid());
        let groups = process.into_iter().flat_map(|process| process.groups).chain([peer.gid()]).collect();
        caller.guest = Some(Guest { uid: peer.uid(), groups, _permit: permit });
    }
    let converse = move || match wire::receive(&caller.stream, wire::LARGEST_REQUEST) {
        Ok(request) => handle(request, caller),
        Err(cause) => caller.reply(&Response::Refused(format!(
            "the daemon cannot read the request: {cause}; if keelfs was upgraded, `umount` the pool and mount it again"
        ))),
    };
    thread::Builder::new().name("request".into()).spawn(converse).map(drop)
}
