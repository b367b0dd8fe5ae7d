//! The PATH of `snapshot restore`. It usually no longer exists, so it is worked out from its spelling.

use super::error::Error;
use super::paths::{resolved, without_dots};
use super::pool::Pool;
use crate::daemon::{self, mounts};
use crate::text::Text;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The path from the root of `pool`, which the user called `named`.
pub fn resolve(pool: &Pool, named: &Path, path: Option<&Path>) -> Result<PathBuf, Error> {
    let root = pool.root().ok_or_else(|| Error::PartOfPool(pool.name()))?;
    match path {
        Some(path) if path.is_absolute() => within(root, root, path),
        Some(path) => within(root, &current_directory()?, path),
        None if mounts::resolve(named)? == root => Ok(PathBuf::new()),
        // Whoever names a folder hardly means to take back everything else too.
        None => Err(Error::RestoreWhat { path: Text::from_path(named), pool: pool.name() }),
    }
}

fn within(root: &Path, current: &Path, path: &Path) -> Result<PathBuf, Error> {
    let whole = without_dots(&if current.starts_with(root) { current } else { root }.join(path));
    // Links are followed only on the way into the pool. One inside it may be the very thing to restore.
    let entered = |above| Some(resolved(above)?.strip_prefix(root).ok()?.join(whole.strip_prefix(above).ok()?));
    let found = match whole.strip_prefix(root) {
        Ok(below) => Some(below.into()),
        Err(_) => whole.ancestors().collect::<Vec<_>>().into_iter().rev().find_map(entered),
    };
    found.ok_or_else(|| Error::OutsidePool { path: Text::from_path(path), pool: Text::from_path(root) })
}

/// Even if it is what was just deleted.
fn current_directory() -> Result<PathBuf, Error> {
    let deleted = || {
        let link = std::fs::read_link("/proc/self/cwd").ok()?;
        link.as_os_str().as_bytes().strip_suffix(b" (deleted)").map(|path| OsStr::from_bytes(path).into())
    };
    Ok(std::env::current_dir()
        .or_else(|error| deleted().ok_or(error))
        .map_err(daemon::Error::reaching(".".as_ref()))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from(current: &str, path: &str) -> Option<PathBuf> {
        within("/gone/pool".as_ref(), current.as_ref(), path.as_ref()).ok()
    }

    #[test]
    fn a_relative_path_starts_at_the_root_unless_the_user_is_in_the_pool() {
        assert_eq!(from("/gone/pool/a", "b/./c/"), Some("a/b/c".into()));
        assert_eq!(from("/gone/pool/a", "../b"), Some("b".into()));
        assert_eq!(from("/gone/pool2", "b"), Some("b".into()));
        assert_eq!(from("/gone/pool/a", "/gone/pool"), Some("".into()));
    }

    #[test]
    fn a_path_outside_the_pool_is_refused() {
        for path in ["/gone/pool2/a", "/", "..", "/gone/pool/../a"] {
            assert_eq!(from("/gone/pool", path), None, "{path}");
        }
    }

    #[test]
    fn a_link_is_followed_into_the_pool_and_no_further() {
        let scratch = tempfile::tempdir().unwrap();
        let (root, door) = (scratch.path().canonicalize().unwrap().join("pool"), scratch.path().join("door"));
        std::fs::create_dir_all(root.join("a")).unwrap();
        std::os::unix::fs::symlink(root.join("a"), &door).unwrap();
        std::os::unix::fs::symlink("..", root.join("a/link")).unwrap();
        assert_eq!(within(&root, &root, &door.join("link")).unwrap(), Path::new("a/link"));
    }
}
