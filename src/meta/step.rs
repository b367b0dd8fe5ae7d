//! Writing changes into a store, as many in one commit as its disk has room for.

use super::pages::Pages;
use super::view::{DIVERTED, ROWS};
use crate::io::BLOCK;
use redb::{CursorError, Table, WriteTransaction};
use std::iter::Peekable;
use std::ops::Bound;

/// A key, and its new value unless the row is deleted.
pub type Change<'a> = (&'a [u8], Option<&'a [u8]>);

type Result<T = ()> = std::result::Result<T, redb::Error>;

/// Takes changes, in rising order of their keys, until the commit may have grown to its limit.
pub struct Step<'a, I: Iterator> {
    changes: &'a mut Peekable<I>,
    pages: &'a Pages,
    /// For [`Pages::written`].
    limit: u64,
    /// The most that redb may have changed and not yet written, and the size of its buffer for that.
    buffered: u64,
    buffer: u64,
}

impl<'a, 'c, I: Iterator<Item = Change<'c>>> Step<'a, I> {
    /// It may write about `room` bytes. `cache` is the size of redb's cache.
    pub fn new(changes: &'a mut Peekable<I>, pages: &'a Pages, room: u64, cache: usize) -> Self {
        Step { changes, pages, limit: pages.written() + room, buffered: 0, buffer: cache as u64 / 2 }
    }

    fn next_if(&mut self, is_wanted: impl FnOnce(&Change<'c>) -> bool) -> Option<Change<'c>> {
        let has_room = self.pages.written() + self.buffered.min(self.buffer) < self.limit;
        let (key, value) = self.changes.next_if(|it| has_room && !self.pages.file.is_deferring() && is_wanted(it))?;
        self.buffered += 2 * (BLOCK + value.map_or(0, <[u8]>::len)) as u64;
        Some((key, value))
    }

    /// Changes the rows in place. `last` is written too if no change is left.
    pub fn write(mut self, transaction: &WriteTransaction, last: Option<(&[u8], &[u8])>) -> Result {
        let mut rows = transaction.open_table(ROWS)?;
        while let Some((key, value)) = self.next_if(|_| true) {
            match value {
                None => drop(rows.remove(key)?),
                Some(value) if rows.insert(key, value)?.is_none() => self.insert_run_after(&mut rows, key)?,
                Some(_) => {}
            }
        }
        if let (None, Some((key, value))) = (self.changes.peek(), last) {
            rows.insert(key, value)?;
        }
        Ok(())
    }

    /// Inserts the new rows that lie between `key` and the next stored row. A cursor packs them into full pages, where
    /// single inserts in rising order would leave every page half empty.
    fn insert_run_after(&mut self, rows: &mut Table<'_, &[u8], &[u8]>, key: &[u8]) -> Result {
        let mut cursor = rows.upper_bound_mut(Bound::Included(key))?;
        let end = cursor.peek_next()?.map(|(key, _)| key.value().to_vec());
        while let Some((key, value)) = self.next_if(|(key, _)| end.as_deref().is_none_or(|end| *key < end)) {
            // A deletion here is of a row that the store never had.
            let Some(value) = value else { continue };
            cursor.insert_before(key, value).map_err(|error| match error {
                CursorError::Storage(error) => error.into(),
                other => redb::Error::Corrupted(other.to_string()),
            })?;
        }
        Ok(cursor.close()?)
    }

    /// Like [`Step::write`], but it goes to the table of diverted changes, and reads no page of the rows.
    pub fn divert(mut self, transaction: &WriteTransaction, last: Option<(&[u8], &[u8])>) -> Result {
        let mut diverted = transaction.open_table(DIVERTED)?;
        while let Some((key, value)) = self.next_if(|_| true) {
            diverted.insert(key, value)?;
        }
        if let (None, Some((key, value))) = (self.changes.peek(), last) {
            diverted.insert(key, Some(value))?;
        }
        Ok(())
    }
}
