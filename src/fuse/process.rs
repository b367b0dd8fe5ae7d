//! What `/proc` tells of the process behind a request.
//!
//! A mount that may be idmapped gets no user with its requests, and none ever gets groups, capabilities or signals. A
//! process outside the daemon's PID namespace comes as number 0, and nothing can be learned of it.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

const CAP_FSETID: u32 = 4;
const CAP_SYS_ADMIN: u32 = 21;
/// Those with which a person or a service manager says stop. Any signal that will kill shows as SIGKILL.
const STOP_SIGNALS: [i32; 4] = [libc::SIGINT, libc::SIGQUIT, libc::SIGKILL, libc::SIGTERM];

pub fn process_ids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// The text of `/proc/PID/status`.
struct Status(String);

impl Status {
    fn of(pid: u32) -> Option<Status> {
        // Another PID namespace's `/proc` would tell of some other process.
        static IS_OURS: LazyLock<bool> = LazyLock::new(|| {
            fs::read_link("/proc/self").is_ok_and(|own| own == Path::new(&std::process::id().to_string()))
        });
        IS_OURS.then_some(())?;
        fs::read(format!("/proc/{pid}/status")).ok().map(|text| Status(String::from_utf8_lossy(&text).into_owned()))
    }

    fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
    }

    fn numbers(&self, name: &str) -> Vec<u32> {
        self.field(name).unwrap_or_default().split_whitespace().filter_map(|number| number.parse().ok()).collect()
    }

    fn mask(&self, name: &str) -> u64 {
        self.field(name).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(0)
    }

    fn credentials(&self) -> Option<Credentials> {
        // A kernel thread, such as the NFS server's, has no memory, and acts for someone whom this does not show.
        self.field("VmSize")?;
        // The last of the four is the one for files.
        let (uid, gid) = (self.numbers("Uid").pop()?, self.numbers("Gid").pop()?);
        Some(Credentials {
            uid,
            groups: [vec![gid], self.numbers("Groups")].concat(),
            capabilities: self.mask("CapEff"),
        })
    }

    fn is_told_to_stop(&self) -> bool {
        let pending = (self.mask("SigPnd") | self.mask("ShdPnd")) & !self.mask("SigBlk");
        STOP_SIGNALS.iter().any(|signal| pending >> (signal - 1) & 1 == 1)
    }
}

/// `None` if that cannot be seen.
pub fn is_told_to_stop(pid: u32) -> Option<bool> {
    Status::of(pid).map(|status| status.is_told_to_stop())
}

pub fn is_nfs_server(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"nfsd\n")
}

#[derive(Debug, PartialEq)]
pub struct Credentials {
    pub uid: u32,
    pub groups: Vec<u32>,
    capabilities: u64,
}

impl Credentials {
    pub fn of(pid: u32) -> Option<Credentials> {
        let credentials = Status::of(pid)?.credentials()?;
        // Anyone can have every capability in a user namespace of their own.
        let is_ours = fs::read(format!("/proc/{pid}/uid_map")).ok() == fs::read("/proc/self/uid_map").ok();
        Some(if is_ours { credentials } else { Credentials { capabilities: 0, ..credentials } })
    }

    pub(super) fn may_keep_set_ids(&self) -> bool {
        self.capabilities >> CAP_FSETID & 1 == 1
    }

    pub(super) fn may_see_trusted_xattrs(&self) -> bool {
        self.capabilities >> CAP_SYS_ADMIN & 1 == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ids_for_files_count_and_a_kernel_thread_has_none() {
        let text = "Uid:\t0\t0\t0\t1000\nGid:\t0\t0\t0\t100\nGroups:\t4 24 \nCapEff:\t0000000000000010\n";
        let credentials = Status(format!("{text}VmSize:\t 8 kB\n")).credentials().unwrap();
        assert_eq!((credentials.uid, &credentials.groups[..]), (1000, &[100, 4, 24][..]));
        assert!(credentials.may_keep_set_ids() && !credentials.may_see_trusted_xattrs());
        assert_eq!(Status(text.into()).credentials(), None);
    }

    #[test]
    fn timers_children_and_blocked_signals_do_not_say_stop() {
        let stops = |pending: i32, blocked: u64| {
            Status(format!("SigPnd:\t0\nShdPnd:\t{:x}\nSigBlk:\t{blocked:x}\n", 1u64 << (pending - 1)))
                .is_told_to_stop()
        };
        assert!(stops(libc::SIGINT, 0) && stops(libc::SIGKILL, 0));
        assert!(!stops(libc::SIGALRM, 0) && !stops(libc::SIGCHLD, 0) && !stops(libc::SIGINT, 2));
    }
}
