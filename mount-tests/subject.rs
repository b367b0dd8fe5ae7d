//! The filesystem that the tests of semantics run on.
//!
//! With `KEELFS_TEST_ON=ext4` that is a bare ext4 disk, which tells a wrong test from a wrong pool.

use crate::prelude::*;

pub enum Subject {
    Pool(Pool),
    Ext4(Disk),
}

impl Subject {
    pub fn new(rig: &Rig) -> Subject {
        match std::env::var("KEELFS_TEST_ON").as_deref() {
            Ok("ext4") => Subject::Ext4(rig.disk("ext4", Kind::Ext4, 512)),
            _ => Subject::Pool(rig.pool(3, "")),
        }
    }

    pub fn path(&self) -> PathBuf {
        match self {
            Subject::Pool(pool) => pool.path.clone(),
            Subject::Ext4(disk) => disk.path.clone(),
        }
    }

    pub fn remount(&mut self) {
        match self {
            Subject::Pool(pool) => pool.remount(""),
            Subject::Ext4(disk) => disk.remount(),
        }
    }

    /// Adds a disk and removes it again.
    pub fn move_chunks(&self, rig: &Rig) {
        if let Subject::Pool(pool) = self {
            pool.disk("add --wait", rig.dir("spare")).words(CAPPED).ok();
            pool.disk("remove --wait", rig.dir("spare")).ok();
        }
    }
}

/// Runs `body` in the root of a fresh filesystem, which must be sound afterwards.
pub fn on_subject(body: impl FnOnce(&Path)) {
    with_subject(|_, subject| body(&subject.path()));
}

/// The same, while disks come and go.
pub fn while_chunks_move(body: impl FnOnce(&Rig, &Path)) {
    with_subject(|rig, subject| {
        let churn = || {
            subject.move_chunks(rig);
            sleep(0.2);
        };
        under_load(churn, || body(rig, &subject.path()));
    });
}

pub fn with_subject(body: impl FnOnce(&Rig, &mut Subject)) {
    with_root(|rig| {
        let mut subject = Subject::new(rig);
        body(rig, &mut subject);
        if let Subject::Pool(pool) = &mut subject {
            pool.assert_sound();
        }
    });
}
