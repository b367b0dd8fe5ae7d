//! Seeded file contents: writing them, checking them and spoiling them.

use super::command::{Run, bash, cmd};
use super::{KIB, MIB};
use rustix::fs::{Advice, fadvise};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn open(path: &Path) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
}

pub fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    File::open(path.parent().unwrap())?.sync_all()
}

/// Reads past the kernel's page cache.
pub fn read_cold(path: &Path) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    fadvise(&file, 0, None, Advice::DontNeed)?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads one range from a pool, with no read-ahead by the kernel.
pub fn read_direct(path: &Path, offset: usize, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?.read_exact_at(&mut bytes, offset as u64)?;
    Ok(bytes)
}

#[track_caller]
pub fn assert_holds(path: &Path, expected: &[u8]) {
    let found = read_cold(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
        panic!("{} differs at byte {at}; it has {} bytes, for {}", path.display(), found.len(), expected.len());
    }
}

#[track_caller]
pub fn assert_errno<T, E: Into<io::Error>>(result: Result<T, E>, errno: i32) {
    assert_eq!(result.err().map(|error| error.into().raw_os_error()), Some(Some(errno)));
}

/// Inverts `len` bytes in place.
pub fn rot(path: &Path, offset: usize, len: usize) {
    let (file, mut bytes) = (File::options().read(true).write(true).open(path).unwrap(), vec![0; len]);
    file.read_exact_at(&mut bytes, offset as u64).unwrap();
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
    file.write_all_at(&bytes, offset as u64).and_then(|()| file.sync_all()).unwrap();
}

/// The name, time and checksum of every file under `dirs`, to show that nothing changed.
pub fn fingerprint(dirs: &[impl AsRef<Path>]) -> String {
    let script = r"find . -printf '%p %T@\n' -type f -exec cksum {} \;";
    dirs.iter().map(|dir| bash(dir.as_ref(), script).ok()).collect()
}

/// One round of random writes that fio reads back and checks.
#[track_caller]
pub fn fio_verify(dir: &Path, options: &str) {
    let job = "--name=verify --rw=randwrite --size=4m --bsrange=4k-128k --verify=crc32c --verify_fatal=1";
    let fresh = format!("--verify_state_save=0 --end_fsync=1 --randseed={}", fastrand::u32(..));
    cmd!("fio").words(job).words(&fresh).words(options).arg("--directory").arg(dir).ok();
}

/// Synced files of each kind that the pool stores differently: `big`, `odd`, `sub/packed*`, `sub/tiny` and `empty`.
pub struct Sample(Vec<(String, Vec<u8>)>);

impl Sample {
    pub fn write(dir: &Path, big_mib: usize) -> Sample {
        let sizes = [("big", big_mib * MIB), ("odd", 300 * KIB + 7), ("sub/tiny", 100), ("empty", 0)];
        let packed = (1..=4).map(|n| (format!("sub/packed{n}"), n * 5000));
        let files = sizes.into_iter().map(|(name, len)| (name.to_owned(), len)).chain(packed);
        let sample = Sample(files.map(|(name, len)| (name, bytes(fastrand::u64(..), len))).collect());
        fs::create_dir_all(dir.join("sub")).unwrap();
        for (name, bytes) in &sample.0 {
            write_synced(&dir.join(name), bytes).unwrap();
        }
        sample
    }

    pub fn big(&self) -> &[u8] {
        &self.0[0].1
    }

    #[track_caller]
    pub fn verify(&self, dir: &Path) {
        for (name, bytes) in &self.0 {
            assert_holds(&dir.join(name), bytes);
        }
    }
}
