//! Disks as they are typed, made into what the daemon takes. A dead or hung disk holds none of this up.

use super::error::Error;
use crate::admin::Candidate;
use crate::daemon;
use crate::daemon::timeout::unless_hung;
use crate::text::Text;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// Makes a path absolute without touching any filesystem.
fn absolute(path: &Path) -> Result<PathBuf, Error> {
    Ok(without_dots(&std::path::absolute(path).map_err(daemon::Error::reaching(path))?))
}

pub fn without_dots(whole: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in whole.components() {
        match component {
            Component::ParentDir => drop(plain.pop()),
            name => plain.push(name),
        }
    }
    plain
}

/// A disk that is in the pool already. The daemon does the matching.
pub fn member(disk: &Path) -> Result<Text, Error> {
    absolute(disk).map(Text::from_path)
}

/// Reads `DISK[:DISK...]`. A path that exists as typed is one path.
pub fn source(typed: &Path) -> Result<Vec<PathBuf>, Error> {
    let bytes = typed.as_os_str().as_bytes();
    if !bytes.contains(&b':') || resolved(typed).is_some() {
        return Ok(vec![absolute(typed)?]);
    }
    let disks = bytes.split(|byte| *byte == b':').filter(|disk| !disk.is_empty());
    let disks = disks.map(|disk| absolute(OsStr::from_bytes(disk).as_ref())).collect::<Result<Vec<_>, _>>()?;
    if disks.is_empty() { Err(Error::EmptySource(Text::from_bytes(bytes))) } else { Ok(disks) }
}

/// Reads `DISK[@GROUP]`. A path that exists as typed is a path.
pub fn new_disk(typed: &Path) -> Result<Candidate, Error> {
    if let Some(path) = resolved(typed) {
        return Ok(Candidate { path: Text::from_path(path), group: None });
    }
    let bytes = typed.as_os_str().as_bytes();
    match bytes.iter().rposition(|byte| *byte == b'@').map(|at| (&bytes[..at], &bytes[at + 1..])) {
        Some(([], _) | (_, [])) => Err(Error::HalfGrouped(Text::from_bytes(bytes))),
        Some((disk, group)) if !group.contains(&b'/') => {
            let disk = Path::new(OsStr::from_bytes(disk));
            let path = resolved(disk).map_or_else(|| absolute(disk), Ok)?;
            Ok(Candidate { path: Text::from_path(path), group: Some(Text::from_bytes(group)) })
        }
        _ => Ok(Candidate { path: member(typed)?, group: None }),
    }
}

pub fn new_disks(typed: &[PathBuf]) -> Result<Vec<Candidate>, Error> {
    typed.iter().map(|disk| new_disk(disk)).collect()
}

pub fn resolved(path: &Path) -> Option<PathBuf> {
    let path = path.to_owned();
    unless_hung(move || path.canonicalize())?.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_member_is_made_absolute() {
        assert_eq!(member("/gone/./a/../d1/".as_ref()).unwrap().as_str(), "/gone/d1");
        assert_eq!(absolute("gone".as_ref()).unwrap(), std::env::current_dir().unwrap().join("gone"));
    }

    #[test]
    fn separators_count_only_where_the_path_does_not_exist() {
        let scratch = tempfile::tempdir().unwrap();
        let odd = scratch.path().canonicalize().unwrap().join("a@b:c");
        std::fs::create_dir(&odd).unwrap();
        let disk = |group: Option<&[u8]>| Candidate { path: Text::from_path(&odd), group: group.map(Text::from_bytes) };
        assert_eq!(new_disk(&odd).unwrap(), disk(None));
        assert_eq!(new_disk(&odd.with_file_name("a@b:c@shelf")).unwrap(), disk(Some(b"shelf")));
        assert_eq!(new_disk("/gone@x/d1".as_ref()).unwrap().group, None);
        assert!(matches!(new_disk("/gone@".as_ref()), Err(Error::HalfGrouped(_))));
        assert_eq!(source(&odd).unwrap(), [odd.as_path()]);
        assert_eq!(source("/gone/1:/gone/2/:".as_ref()).unwrap(), ["/gone/1", "/gone/2"].map(PathBuf::from));
    }
}
