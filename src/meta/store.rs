//! One replica's store: the table as of its last checkpoint, in redb. Every call here may block.

use super::overlay::Changes;
use super::pages::{Backend, Pages, catch_read_errors};
use super::records::decode;
use super::step::{Change, Step};
use super::tables::APPLIED;
use super::view::View;
use crate::disk::Disk;
use crate::io::{self, Access, Volume};
use crate::units::KIB;
use parking_lot::{Mutex, RwLock};
use redb::{Database, ReadableDatabase};
use serde::{Deserialize, Serialize};
use std::io::{ErrorKind, Result};
use std::iter::Peekable;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub const FILE: &str = "meta.redb";
/// A store that is being built, and takes the other's name once it is whole.
pub const SUCCESSOR: &str = "meta.new";
/// A store that fell out of use while no other was sound. Gaps are filled from it.
pub const KEPT: &str = "meta.kept";
const LEAST_STEP: u64 = 256 * KIB;

/// The last frame that a store holds, and the salt of those that follow it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub frame: u64,
    pub salt: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opening {
    Create,
    Write,
    Read,
}

pub struct Store {
    pub pages: Arc<Pages>,
    pub disk: Arc<Disk>,
    view: RwLock<Option<Arc<View>>>,
    database: Option<Database>,
    cache: usize,
    /// What it has been given in this session, and has made durable.
    applied: Mutex<Option<Applied>>,
    is_stuck: AtomicBool,
    is_diverting: AtomicBool,
}

impl Store {
    /// With `corrects`, it puts single flipped bits right from the start.
    pub fn open(
        folder: &dyn Volume,
        name: &str,
        disk: Arc<Disk>,
        opening: Opening,
        cache: usize,
        corrects: bool,
    ) -> Result<Store> {
        let access = Access { write: opening != Opening::Read, create: opening == Opening::Create, direct: false };
        let file = disk.retry_on_shortage(|| folder.open(name, access))?;
        // A killed daemon's last commit may be only in the page cache, and the next one builds on it.
        if opening == Opening::Write {
            file.sync()?;
        }
        // The cache hides damage, and keeps pages whose sync has failed as if they were written.
        file.uncache();
        let pages = Pages::new(file, disk.clone(), opening == Opening::Read)?;
        if (pages.size() == 0) != (opening == Opening::Create) {
            return Err(ErrorKind::InvalidData.into());
        }
        if corrects {
            pages.start_correcting();
        }
        let backend = Backend(pages.clone());
        let database =
            catch_read_errors(|| Ok(Database::builder().set_cache_size(cache).create_with_backend(backend)?))?;
        let (view, applied, is_stuck, is_diverting) = Default::default();
        let store = Store { pages, disk, view, database: Some(database), cache, applied, is_stuck, is_diverting };
        if opening == Opening::Create { store.apply(&Changes::new(), None) } else { store.renew_view() }.map(|()| store)
    }

    fn database(&self) -> &Database {
        self.database.as_ref().expect("taken only on drop")
    }

    pub fn view(&self) -> Arc<View> {
        self.view.read().clone().expect("made on opening")
    }

    fn renew_view(&self) -> Result<()> {
        let view = catch_read_errors(|| View::of(&self.database().begin_read()?))?;
        self.is_diverting.fetch_or(view.has_diverted(), SeqCst);
        *self.view.write() = Some(Arc::new(view));
        Ok(())
    }

    /// `None` if that row is damaged.
    pub fn read_applied(&self) -> Result<Option<Applied>> {
        match catch_read_errors(|| self.view().get(&APPLIED.key(&()))) {
            Err(error) if error.kind() == ErrorKind::InvalidData => Ok(None),
            row => Ok(row?.and_then(|row| decode(&row).ok())),
        }
    }

    /// A change has met a page that cannot be read. It still answers reads, and takes no more changes until it is
    /// opened anew: after another commit, redb could open it only by reading every page.
    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(SeqCst)
    }

    /// Has all changes from now on, in later mounts too, go to a table of their own. The rows stay as they are, so a
    /// bad page among them stops no checkpoint.
    pub fn start_diverting(&self) {
        self.is_diverting.store(true, SeqCst);
    }

    pub fn is_diverting(&self) -> bool {
        self.is_diverting.load(SeqCst)
    }

    /// Commits changes durably, and with `applied`, records that it has every frame up to there.
    ///
    /// redb reuses a page only after the commit that replaced it, so where room is short this takes many commits. A
    /// crash between them does no harm, since the frames are replayed from the start.
    pub fn apply(&self, changes: &Changes, applied: Option<Applied>) -> Result<()> {
        if self.applied.lock().zip(applied).is_some_and(|(held, given)| held.frame >= given.frame) {
            return Ok(());
        }
        let mut rest = changes.iter().map(|(key, value)| (key.as_slice(), value.as_deref())).peekable();
        loop {
            self.pages.file.resume()?;
            if self.is_stuck() {
                return Err(ErrorKind::InvalidData.into());
            }
            match io::contain(|| self.commit_some(&mut rest, applied)) {
                Ok(Ok(())) => self.renew_view()?,
                Ok(Err(redb::Error::Io(error))) => return Err(error),
                _ => self.is_stuck.store(true, SeqCst),
            }
            if rest.peek().is_none() && !self.is_stuck() {
                self.pages.file.resume()?;
                *self.applied.lock() = applied;
                return Ok(());
            }
        }
    }

    fn commit_some<'a>(
        &self,
        rest: &mut Peekable<impl Iterator<Item = Change<'a>>>,
        applied: Option<Applied>,
    ) -> std::result::Result<(), redb::Error> {
        let room = (self.disk.ledger.lock().usage().free / 8).max(LEAST_STEP);
        let step = Step::new(rest, &self.pages, room, self.cache);
        let applied = applied.map(|applied| APPLIED.row(&(), &applied));
        let applied = applied.as_ref().map(|(key, value)| (key.as_slice(), &value[..]));
        let mut transaction = self.database().begin_write()?;
        transaction.set_quick_repair(true);
        if self.is_diverting() { step.divert(&transaction, applied) } else { step.write(&transaction, applied) }?;
        Ok(transaction.commit()?)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.pages.retire();
        let parts = (self.view.get_mut().take(), self.database.take());
        let _ = io::contain(|| drop(parts));
    }
}
