//! A store as of one commit, and the way past its damaged pages.

use super::Key;
use super::overlay::{BEYOND_ALL_KEYS, LONGEST_KEY, Slice};
use super::pages::{BadPage, catch_read_errors};
use crate::units::MIB;
use bytes::Bytes;
use redb::{ReadOnlyTable, ReadableTable, TableDefinition};

pub const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
const SLICE_BYTES: usize = 2 * MIB as usize;

type Result<T> = std::result::Result<T, redb::Error>;

pub struct View(ReadOnlyTable<&'static [u8], &'static [u8]>);

impl View {
    pub fn new(rows: ReadOnlyTable<&'static [u8], &'static [u8]>) -> View {
        View(rows)
    }

    pub fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        Ok(self.0.get(key.as_slice())?.map(|value| Bytes::copy_from_slice(value.value())))
    }

    /// Stops short before a page that cannot be read, so that another replica can go on from there. It fails only if
    /// it gets no row at all.
    pub fn slice(&self, prefix: &Key, from: &Key, most: usize) -> Result<Slice> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        let cut_short = catch_read_errors(|| {
            for row in self.0.range(from.as_slice()..&[BEYOND_ALL_KEYS][..])? {
                let (key, value) = row?;
                if !key.value().starts_with(prefix.as_slice()) {
                    break;
                }
                bytes += value.value().len();
                rows.push((Key::default().bytes(key.value()), Some(Bytes::copy_from_slice(value.value()))));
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

    /// The last key that is out of reach for the same bad checksum as `from`, or `None` if `from` is within reach.
    /// A disk's error is no such damage, since the disk may answer another time.
    pub fn end_of_damage(&self, from: &Key) -> Result<Option<Key>> {
        let bad_page_at = |key: &Key| match self.slice(&Key::default(), key, 1) {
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
