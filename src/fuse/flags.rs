//! The options that any filesystem's mount takes.

use rustix::mount::MountFlags;

const ATIME: MountFlags = MountFlags::NOATIME.union(MountFlags::RELATIME).union(MountFlags::STRICTATIME);

/// Each flag, with the words that set and clear it.
const WORDS: [(MountFlags, &str, &str); 9] = [
    (MountFlags::RDONLY, "ro", "rw"),
    (MountFlags::NOSUID, "nosuid", "suid"),
    (MountFlags::NODEV, "nodev", "dev"),
    (MountFlags::NOEXEC, "noexec", "exec"),
    (MountFlags::SYNCHRONOUS, "sync", "async"),
    (MountFlags::DIRSYNC, "dirsync", "nodirsync"),
    (MountFlags::NOSYMFOLLOW, "nosymfollow", "symfollow"),
    (MountFlags::NODIRATIME, "nodiratime", "diratime"),
    (MountFlags::LAZYTIME, "lazytime", "nolazytime"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flags(pub MountFlags);

impl Default for Flags {
    fn default() -> Flags {
        Flags(MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME)
    }
}

impl Flags {
    /// From the words that the kernel's table of mounts shows, which has none for `strictatime`.
    pub fn shown<'a>(words: impl IntoIterator<Item = &'a str>) -> Flags {
        // The table says `rw` or `ro` both of the mount and of its filesystem, and either `ro` counts.
        let words = words.into_iter().filter(|word| *word != "rw");
        words.fold(Flags(MountFlags::STRICTATIME), |flags, word| flags.with(word).unwrap_or(flags))
    }

    /// `None` if the word is not about a flag.
    pub fn with(self, word: &str) -> Option<Flags> {
        let atime = |mode| self.0.difference(ATIME) | mode;
        let instead_of = |old, new| if self.0.contains(old) { atime(new) } else { self.0 };
        Some(Flags(match word {
            "noatime" => atime(MountFlags::NOATIME),
            "relatime" => atime(MountFlags::RELATIME),
            "strictatime" => atime(MountFlags::STRICTATIME),
            "atime" => instead_of(MountFlags::NOATIME, MountFlags::RELATIME),
            "norelatime" => instead_of(MountFlags::RELATIME, MountFlags::NOATIME),
            "nostrictatime" => instead_of(MountFlags::STRICTATIME, MountFlags::NOATIME),
            _ => match WORDS.iter().find(|(_, on, off)| [*on, *off].contains(&word))? {
                (flag, on, _) if *on == word => self.0 | *flag,
                (flag, ..) => self.0.difference(*flag),
            },
        }))
    }

    pub fn has(self, flag: MountFlags) -> bool {
        self.0.contains(flag)
    }

    pub fn is_read_only(self) -> bool {
        self.has(MountFlags::RDONLY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_of_mounts_reads_back_as_what_was_asked() {
        let asked = |words: &str| words.split(',').try_fold(Flags::default(), Flags::with);
        let shown = |words: &str| Some(Flags::shown(words.split(',')));
        assert_eq!(asked("rw"), shown("rw,nosuid,nodev,noatime,rw,user_id=0"));
        assert_eq!(asked("suid,dev,atime,sync,ro"), shown("ro,relatime,rw,sync"));
        assert_eq!(asked("relatime,strictatime,dev,noexec,exec"), shown("rw,nosuid"));
        assert_eq!(asked("degraded"), None);
    }
}
