//! Why work that the operator asked for could not be done.

use crate::disk::Fault;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the pool is mounted read-only; mount it again without `-o ro` to change it")]
    ReadOnly,
    #[error("the pool's disks failed: {0}; `keelfs status` shows which")]
    Fault(Fault),
    #[error("the scrub was cut short because the pool is being unmounted; run it again after the next mount")]
    Interrupted,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Error {
        if fault == Fault::ReadOnly { Error::ReadOnly } else { Error::Fault(fault) }
    }
}
