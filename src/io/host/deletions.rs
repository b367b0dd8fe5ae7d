//! Hearing of deletions, through inotify.
//!
//! A user may have only 128 inotify instances, so all of a process's disks share one, and one thread reads it.

use crate::io::{Deletion, Listener};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

/// Who hears of one directory, and by what name they know it.
type Subscription = (Listener, String);

struct Hub {
    inotify: OwnedFd,
    /// By watch descriptor. A disk that is being taken back has two listeners for a moment.
    subscriptions: Mutex<BTreeMap<i32, Vec<Subscription>>>,
    /// Held from reading events to having told them, so that whoever finds the queue empty has missed none.
    telling: Mutex<()>,
}

impl Hub {
    fn get() -> io::Result<Arc<Hub>> {
        static HUB: Mutex<Option<Arc<Hub>>> = Mutex::new(None);
        let mut slot = HUB.lock();
        if let Some(hub) = &*slot {
            return Ok(hub.clone());
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let hub = Arc::new(Hub { inotify, subscriptions: Mutex::default(), telling: Mutex::default() });
        let reader = hub.clone();
        std::thread::Builder::new().name("deletions".into()).spawn(move || {
            loop {
                let _ = poll(&mut [PollFd::new(&reader.inotify, PollFlags::IN)], None);
                reader.tell_all();
            }
        })?;
        Ok(slot.insert(hub).clone())
    }

    fn tell_all(&self) {
        let _telling = self.telling.lock();
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            let (flags, name) = (event.events(), event.file_name().and_then(|name| name.to_str().ok()));
            let overflowed = flags.contains(ReadFlags::QUEUE_OVERFLOW);
            let concerned: Vec<Subscription> = {
                let mut subscriptions = self.subscriptions.lock();
                match flags.contains(ReadFlags::IGNORED) {
                    true => subscriptions.remove(&event.wd()).unwrap_or_default(),
                    false if overflowed => subscriptions.values().flatten().cloned().collect(),
                    false => subscriptions.get(&event.wd()).cloned().unwrap_or_default(),
                }
            };
            for (listener, directory) in concerned {
                match name {
                    // A directory that is moved away takes its files along, unannounced.
                    _ if overflowed || flags.contains(ReadFlags::MOVED_FROM | ReadFlags::ISDIR) => {
                        listener(Deletion::Untold)
                    }
                    Some(name) => listener(Deletion::Of { directory: &directory, name }),
                    None => {}
                }
            }
        }
    }
}

/// One listener's watches. They end when this is dropped.
#[derive(Default)]
pub struct Watches(OnceLock<(Arc<Hub>, Listener)>);

impl Watches {
    /// It takes an open directory, since looking one up may wait for a hung disk, which must hold up no other.
    pub fn add(&self, directory: &OwnedFd, name: &str, listener: &Listener) -> io::Result<()> {
        let hub = Hub::get()?;
        let (hub, listener) = self.0.get_or_init(|| (hub, listener.clone()));
        let path = format!("/proc/self/fd/{}", directory.as_raw_fd());
        let mut subscriptions = hub.subscriptions.lock();
        let flags = WatchFlags::DELETE | WatchFlags::MOVED_FROM;
        let subscribers = subscriptions.entry(inotify::add_watch(&hub.inotify, path, flags)?).or_default();
        subscribers.retain(|(other, _)| !Arc::ptr_eq(other, listener));
        subscribers.push((listener.clone(), name.into()));
        Ok(())
    }

    /// Returns once every deletion so far has been told.
    pub fn catch_up(&self) {
        if let Some((hub, _)) = self.0.get() {
            hub.tell_all();
        }
    }
}

impl Drop for Watches {
    fn drop(&mut self) {
        let Some((hub, listener)) = self.0.get() else { return };
        hub.subscriptions.lock().retain(|descriptor, subscribers| {
            subscribers.retain(|(other, _)| !Arc::ptr_eq(other, listener));
            if subscribers.is_empty() {
                let _ = inotify::remove_watch(&hub.inotify, *descriptor);
            }
            !subscribers.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{self, File};

    #[test]
    fn deletions_and_moves_are_told_until_the_watches_end() {
        let (scratch, heard) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(Vec::new())));
        let at = |name: &str| scratch.path().join(name);
        ["a", "b", "c"].iter().for_each(|name| fs::write(at(name), "").unwrap());
        fs::create_dir(at("d")).unwrap();
        let (watches, heard_there) = (Watches::default(), heard.clone());
        let listener: Listener = Arc::new(move |deletion| match deletion {
            Deletion::Of { directory, name } => heard_there.lock().push(format!("{directory}/{name}")),
            Deletion::Untold => heard_there.lock().push("untold".into()),
        });
        let directory = File::open(scratch.path()).unwrap().into();
        (0..2).for_each(|_| watches.add(&directory, "top", &listener).unwrap());

        fs::remove_file(at("a")).unwrap();
        fs::rename(at("b"), at("d/b")).unwrap();
        fs::rename(at("d"), at("e")).unwrap();
        watches.catch_up();
        drop(watches);
        fs::remove_file(at("c")).unwrap();
        Hub::get().unwrap().tell_all();
        assert_eq!(*heard.lock(), ["top/a", "top/b", "untold"]);
    }
}
