//! The daemon's end of the control socket.

use super::protocol::{Request, Response};
use super::{socket, wire};
use crate::text::Text;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// How long a client may keep silent, or leave its answer unread.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The rest after a failed `accept`, which would otherwise spin while descriptors are short.
const BACKOFF: Duration = Duration::from_millis(100);

/// A client that is owed a response.
pub struct Caller(UnixStream);

impl Caller {
    pub fn reply(&self, response: &Response) {
        if let Err(error) = wire::send(&self.0, response) {
            log::debug!("a client left without its answer: {error}");
        }
    }
}

/// Accepts connections until it is dropped.
pub struct Control(Arc<UnixListener>);

impl Control {
    /// Calls `handle` with each request, on a thread for that connection.
    pub fn start(
        device: &str,
        pool: Text,
        handle: impl Fn(Request, Caller) + Clone + Send + 'static,
    ) -> io::Result<Control> {
        let listener = Arc::new(socket::listen(device)?);
        let control = Control(listener.clone());
        let owner = rustix::process::geteuid().as_raw();
        thread::Builder::new().name("control".into()).spawn(move || {
            loop {
                match listener.accept().and_then(|(stream, _)| admit(stream, &pool, owner, handle.clone())) {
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
    pool: &Text,
    owner: u32,
    handle: impl FnOnce(Request, Caller) + Send + 'static,
) -> io::Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let user = socket::peer(&stream)?.uid();
    let caller = Caller(stream);
    // A stranger costs no thread, and nothing that it sends is read.
    if user != 0 && user != owner {
        caller.reply(&Response::Refused(format!(
            "permission denied: only root and the user who mounted {pool} (uid {owner}) may command it; use sudo"
        )));
        return Ok(());
    }
    let converse = move || match wire::receive(&caller.0, wire::LARGEST_REQUEST) {
        Ok(request) => handle(request, caller),
        Err(cause) => caller.reply(&Response::Refused(format!(
            "the daemon cannot read the request: {cause}; if keelfs was upgraded, `umount` the pool and mount it again"
        ))),
    };
    thread::Builder::new().name("request".into()).spawn(converse).map(drop)
}
