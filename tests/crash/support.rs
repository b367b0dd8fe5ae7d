//! What the tests share.

mod edit;
mod emptying;
mod mangle;
mod rig;
mod sample;
mod snapshots;

pub use edit::{Copying, Edit, pattern};
pub use mangle::mangle;
pub use rig::{CHUNK, Rig, candidate, disk_name, real_host};
pub use sample::{sample_files, store_sample};

/// Checks return their failures, since some tests require one.
pub type Check<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Contents by name.
pub type Files = std::collections::BTreeMap<String, Vec<u8>>;

macro_rules! require {
    ($holds:expr, $($complaint:tt)+) => {
        match $holds {
            true => {}
            false => return Err(format!($($complaint)+).into()),
        }
    };
}
pub(crate) use require;

pub fn is_soak() -> bool {
    std::env::var_os("KEELFS_SOAK").is_some()
}

pub fn chosen_seed() -> Option<u64> {
    std::env::var("KEELFS_SEED").ok().map(|seed| seed.parse().expect("KEELFS_SEED is a number"))
}

/// Says what was being done when a check failed.
pub fn during<T>(what: impl std::fmt::Display, outcome: Check<T>) -> Check<T> {
    outcome.map_err(|error| format!("{what}: {error}").into())
}

/// Tries them all before it fails, since the spread of failures tells most.
pub fn for_seeds(seeds: impl Iterator<Item = u64>, check: impl Fn(u64) -> Check) {
    let seeds: Vec<_> = chosen_seed().map_or_else(|| seeds.collect(), |seed| vec![seed]);
    let failure = |seed| Some(format!("KEELFS_SEED={seed}: {}", check(seed).err()?));
    let failures: Vec<_> = seeds.into_iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
