//! A store as of one commit, and the way past its damaged pages.

use super::Key;
use super::overlay::{BEYOND_ALL_KEYS, LONGEST_KEY, Slice};
use super::pages::{BadPage, catch_read_errors};
use crate::units::MIB;
use bytes::Bytes;
use redb::{ReadOnlyTable, ReadTransaction, ReadableTable, TableDefinition, TableError, Value};

pub const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
/// Changes that take precedence over [`ROWS`], in a store that could not make them in place. `None` is a deletion.
pub const DIVERTED: TableDefinition<&[u8], Option<&[u8]>> = TableDefinition::new("diverted");
const SLICE_BYTES: usize = 2 * MIB as usize;

type Result<T> = std::result::Result<T, redb::Error>;
type Rows<V> = ReadOnlyTable<&'static [u8], V>;

pub struct View {
    rows: Rows<&'static [u8]>,
    diverted: Option<Rows<Option<&'static [u8]>>>,
}

/// The rows of one of redb's tables, from `from` on. It stops short before a page that cannot be read, and fails only
/// if it gets no row at all.
fn slice_of<V: Value + 'static>(
    table: &Rows<V>,
    (prefix, from, most): (&Key, &Key, usize),
    copy: impl Fn(V::SelfType<'_>) -> Option<Bytes>,
) -> Result<Slice> {
    let (mut rows, mut bytes) = (Vec::new(), 0);
    let cut_short = catch_read_errors(|| {
        for row in table.range(from.as_slice()..&[BEYOND_ALL_KEYS][..])? {
            let (key, value) = row?;
            if !key.value().starts_with(prefix.as_slice()) {
                break;
            }
            let value = copy(value.value());
            bytes += value.as_ref().map_or(0, Bytes::len);
            rows.push((Key::default().bytes(key.value()), value));
            if rows.len() == most || bytes > SLICE_BYTES {
                return Ok(true);
            }
        }
        Ok(false)
    });
    match cut_short {
        Err(error) if rows.is_empty() => Err(redb::Error::Io(error)),
        cut_short => Ok(Slice { rows, cut_short: cut_short.unwrap_or(true) }),
    }
}

impl View {
    pub fn of(transaction: &ReadTransaction) -> Result<View> {
        let diverted = match transaction.open_table(DIVERTED) {
            Err(TableError::TableDoesNotExist(_)) => None,
            table => Some(table?),
        };
        Ok(View { rows: transaction.open_table(ROWS)?, diverted })
    }

    pub fn has_diverted(&self) -> bool {
        self.diverted.is_some()
    }

    pub fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        if let Some(diverted) = &self.diverted
            && let Some(change) = diverted.get(key.as_slice())?
        {
            return Ok(change.value().map(Bytes::copy_from_slice));
        }
        Ok(self.rows.get(key.as_slice())?.map(|value| Bytes::copy_from_slice(value.value())))
    }

    /// Stops short before a page that cannot be read, so that another replica can go on from there. It fails only if
    /// that page is the first. Deletions that were diverted are in it too.
    pub fn slice(&self, prefix: &Key, from: &Key, most: usize) -> Result<Slice> {
        let rows = self.rows_in_place(prefix, from, most)?;
        if !self.has_diverted() {
            return Ok(rows);
        }
        Ok(Slice::layered(vec![self.diverted_changes(prefix, from, most)?, rows]))
    }

    fn rows_in_place(&self, prefix: &Key, from: &Key, most: usize) -> Result<Slice> {
        slice_of(&self.rows, (prefix, from, most), |value| Some(Bytes::copy_from_slice(value)))
    }

    pub fn diverted_changes(&self, prefix: &Key, from: &Key, most: usize) -> Result<Slice> {
        match &self.diverted {
            Some(diverted) => slice_of(diverted, (prefix, from, most), |value| value.map(Bytes::copy_from_slice)),
            None => Ok(Slice { rows: Vec::new(), cut_short: false }),
        }
    }

    /// The last key that is out of reach for the same bad checksum as `from`, or `None` if `from` is within reach.
    /// A disk's error is no such damage, since the disk may answer another time.
    pub fn end_of_damage(&self, from: &Key) -> Result<Option<Key>> {
        let bad_page_at = |key: &Key| match self.rows_in_place(&Key::default(), key, 1) {
            Ok(_) => Ok(None),
            Err(redb::Error::Io(error)) if let Some(page) = BadPage::behind(&error) => Ok(Some(page)),
            Err(error) => Err(error),
        };
        let Some(page) = bad_page_at(from)? else { return Ok(None) };
        greatest_key(|key| Ok(key <= from || bad_page_at(key)? == Some(page))).map(Some)
    }
}

/// The greatest key that `is_within` a range which starts at the least. It is found a byte at a time, by bisection.
fn greatest_key(is_within: impl Fn(&Key) -> Result<bool>) -> Result<Key> {
    let mut key = Key::default();
    while key.as_slice().len() < LONGEST_KEY && is_within(&key.clone().bytes(&[0]))? {
        let mut byte = 0;
        for bit in (0..8).rev() {
            let longer = key.clone().bytes(&[byte | 1 << bit]);
            byte |= u8::from(longer.as_slice() != [BEYOND_ALL_KEYS] && is_within(&longer)?) << bit;
        }
        key = key.bytes(&[byte]);
    }
    Ok(key)
}

#[cfg(test)]
mod tests {
    use super::super::overlay::key_after;
    use super::*;

    #[test]
    fn the_key_after_a_range_is_found_whether_or_not_the_range_includes_its_bound() {
        let bound = Key::default().bytes(b"I\0\0\x01\xffname");
        let after = |is_within: &dyn Fn(&Key) -> bool| key_after(greatest_key(|key| Ok(is_within(key))).unwrap());
        assert_eq!(after(&|key| *key < bound), bound);
        assert_eq!(after(&|key| *key <= bound), bound.clone().successor());
        assert_eq!(after(&|_| true).as_slice(), [BEYOND_ALL_KEYS]);
    }
}
