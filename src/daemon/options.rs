//! Mount options, as `-o` and fstab give them.

use super::engine::MountPlan;
use crate::report::IoMode;
use crate::text::Text;
use std::path::PathBuf;

/// Passed on to the kernel. Within a set, the last one given counts.
const KERNEL_FLAGS: &[&[&str]] =
    &[&["dev", "nodev"], &["suid", "nosuid"], &["exec", "noexec"], &["sync", "async"], &["dirsync"]];

/// Meant for mount(8) or systemd, or true of every pool, or about access times, which a pool does not keep.
const IGNORED: &str = "defaults auto noauto nofail _netdev user users nouser owner group comment helper silent \
    loud default_permissions nonempty atime noatime diratime nodiratime relatime norelatime strictatime \
    nostrictatime lazytime nolazytime iversion noiversion nomand";

/// A mount option that was refused.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum OptionError {
    #[error("there is no mount option {0:?}; `keelfs mount --help` lists them")]
    Unknown(String),
    #[error("the mount option io cannot be {0:?}; use io=uring or io=sync")]
    Io(String),
    #[error("a pool cannot be remounted; run `keelfs unmount POOL`, and mount it again with the new options")]
    Remount,
}

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    read_only: bool,
    degraded: bool,
    io: IoMode,
    allow_other: bool,
    kernel_flags: Vec<String>,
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
            "ro" | "rw" => self.read_only = option == "ro",
            "degraded" => self.degraded = true,
            "allow_other" => self.allow_other = true,
            "remount" => return Err(OptionError::Remount),
            _ if key == "io" => self.io = value.parse().map_err(|_| OptionError::Io(value.into()))?,
            _ if let Some(set) = KERNEL_FLAGS.iter().find(|set| set.contains(&option)) => {
                self.kernel_flags.retain(|flag| !set.contains(&flag.as_str()));
                self.kernel_flags.push(option.into());
            }
            _ if key.starts_with("x-") || key.starts_with("X-") || IGNORED.split(' ').any(|word| word == key) => {}
            _ => return Err(OptionError::Unknown(option.into())),
        }
        Ok(())
    }

    /// `source` is absolute, and `mountpoint` resolved. A mount by root serves every user.
    pub fn plan(self, source: Vec<PathBuf>, mountpoint: PathBuf) -> MountPlan {
        let Options { read_only, degraded, io, allow_other, kernel_flags } = self;
        let source_name = source.iter().map(|disk| Text::from_path(disk).to_string()).collect::<Vec<_>>().join(":");
        let allow_other = allow_other || rustix::process::geteuid().is_root();
        MountPlan { source, source_name, mountpoint, read_only, degraded, io, allow_other, kernel_flags }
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
        let kernel_flags = vec!["suid".into(), "nodev".into()];
        let wanted = Options { read_only: true, degraded: true, io: IoMode::Sync, allow_other: false, kernel_flags };
        assert_eq!(options, Ok(wanted));
    }

    #[test]
    fn mistakes_are_refused_unless_sloppy() {
        assert_eq!(parse("degarded"), Err(OptionError::Unknown("degarded".into())));
        assert_eq!(parse("ro=0"), Err(OptionError::Unknown("ro=0".into())));
        assert_eq!(parse("io=fast"), Err(OptionError::Io("fast".into())));
        assert_eq!(Options::parse(&["degarded".into()], true), Ok(Options::default()));
    }
}
