//! Mount options, as `-o` and fstab give them.

use super::engine::MountPlan;
use crate::fuse::{Flags, MountOptions};
use crate::report::IoMode;
use crate::text::Text;
use std::path::{Path, PathBuf};

/// Meant for mount(8) or systemd, or true of every pool.
const IGNORED: &str = "defaults auto noauto nofail _netdev user nouser comment helper silent \
    loud default_permissions nonempty iversion noiversion nomand acl user_xattr seclabel user_id group_id blksize";
/// Passed on to the kernel's security module.
const SECURITY: [&str; 4] = ["context", "fscontext", "defcontext", "rootcontext"];

/// A mount option that was refused.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum OptionError {
    #[error("there is no mount option {0:?}; `keelfs mount --help` lists them")]
    Unknown(String),
    #[error("the mount option io cannot be {0:?}; use io=uring or io=sync")]
    Io(String),
}

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    degraded: bool,
    io: IoMode,
    allow_other: bool,
    /// The words for flags, in order.
    flags: Vec<String>,
    pub remount: bool,
    security: Vec<String>,
}

impl Options {
    /// Reads comma-separated lists. If `sloppy`, unknown options are skipped, as `mount -s` asks.
    pub fn parse(lists: &[String], sloppy: bool) -> Result<Options, OptionError> {
        let mut options = Options::default();
        for option in lists.iter().flat_map(|list| split(list)) {
            match options.apply(option) {
                Err(OptionError::Unknown(_)) if sloppy => {}
                result => result?,
            }
        }
        Ok(options)
    }

    fn apply(&mut self, option: &str) -> Result<(), OptionError> {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        match option {
            "degraded" => self.degraded = true,
            "allow_other" => self.allow_other = true,
            "remount" => self.remount = true,
            // As in mount(8), these imply the flags, unless a later word says otherwise.
            "user" | "users" | "owner" | "group" => self.flags.extend(["nosuid".into(), "nodev".into()]),
            _ if key == "io" => self.io = value.parse().map_err(|_| OptionError::Io(value.into()))?,
            _ if Flags::default().with(option).is_some() => self.flags.push(option.into()),
            _ if SECURITY.contains(&key) => self.security.push(option.into()),
            _ if key.starts_with("x-") || key.starts_with("X-") || IGNORED.split(' ').any(|word| word == key) => {}
            _ => return Err(OptionError::Unknown(option.into())),
        }
        Ok(())
    }

    /// What the options make of the flags `before`.
    pub fn flags(&self, before: Flags) -> Flags {
        self.flags.iter().fold(before, |flags, word| flags.with(word).unwrap_or(flags))
    }

    /// `source` is absolute, and `mountpoint` resolved. A mount by root serves every user.
    ///
    /// `mount -a` knows that a pool is mounted by finding its source in the table of mounts, spelled as in fstab.
    pub fn plan(self, source: Vec<PathBuf>, spelling: Option<&Path>, mountpoint: PathBuf) -> MountPlan {
        let flags = self.flags(Flags::default());
        let Options { degraded, io, allow_other, security, .. } = self;
        let name = match spelling.and_then(Path::to_str).map(|spelling| spelling.trim_end_matches('/')) {
            Some(spelling) if !spelling.is_empty() => spelling.into(),
            _ => source.iter().map(|disk| Text::from_path(disk).to_string()).collect::<Vec<_>>().join(":"),
        };
        let allow_other = allow_other || rustix::process::geteuid().is_root();
        MountPlan { source, mountpoint, degraded, io, options: MountOptions { name, allow_other, flags, security } }
    }
}

/// Splits at commas, except those within quotes.
fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let separates = move |letter| {
        quoted ^= letter == '"';
        letter == ',' && !quoted
    };
    list.split(separates).filter(|option| !option.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(list: &str) -> Result<Options, OptionError> {
        Options::parse(&[list.into()], false)
    }

    #[test]
    fn an_fstab_line_is_understood_and_the_last_word_counts() {
        let options = parse(r#"rw,defaults,nofail,x-note="a,b",user=ann,dev,suid,,nodev,noatime,io=sync,degraded,ro"#);
        let options = options.unwrap();
        assert_eq!((options.degraded, options.io, options.allow_other), (true, IoMode::Sync, false));
        assert_eq!(options.flags(Flags::default()), Flags::shown(["ro", "nodev", "noatime"]));
    }

    #[test]
    fn security_contexts_keep_their_commas() {
        let context = r#"context="system_u:object_r:tmp_t:s0:c1,c2""#;
        assert_eq!(parse(&format!("acl,{context},user_xattr")).unwrap().security, [context]);
    }

    #[test]
    fn mistakes_are_refused_unless_sloppy() {
        assert_eq!(parse("degarded"), Err(OptionError::Unknown("degarded".into())));
        assert_eq!(parse("ro=0"), Err(OptionError::Unknown("ro=0".into())));
        assert_eq!(parse("io=fast"), Err(OptionError::Io("fast".into())));
        assert_eq!(Options::parse(&["degarded".into()], true), Ok(Options::default()));
    }
}
