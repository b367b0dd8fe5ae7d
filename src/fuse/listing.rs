//! Offsets in a listing.
//!
//! A listing has no handle, so each offset carries both its entry's position and the directory's last position when the
//! listing began. Entries made since are left out, and so every listing ends.

use super::atime;
use super::page_cache::WHOLE;
use super::serving::Server;
use crate::fs::Result;
use crate::ids::Ino;
use crate::io::page_size;
use crate::meta::Listing;
use lru::LruCache;
use parking_lot::Mutex;
use std::num::NonZeroUsize;

/// Offsets from here on are bare positions, for a directory that has had too many entries for both numbers to fit.
const BARE: u64 = 1 << 62;
const LAST_END: u64 = 1 << 31;
/// The position of `..`.
const LEAST_END: u64 = 2;
const LISTINGS_FOLLOWED: NonZeroUsize = NonZeroUsize::new(256).unwrap();

#[derive(Clone, Copy, Debug, PartialEq)]
struct Place {
    position: u64,
    end: u64,
}

impl Place {
    /// The pairs are counted off in a triangle, so that most directories' offsets suit 32-bit programs.
    fn offset(self) -> u64 {
        if self.end > LAST_END { BARE + self.position } else { self.end * (self.end + 1) / 2 + self.position }
    }

    fn at(offset: u64) -> Place {
        if offset >= BARE {
            return Place { position: offset - BARE, end: u64::MAX };
        }
        let end = ((8 * u128::from(offset) + 1).isqrt() as u64 - 1) / 2;
        Place { position: offset - end * (end + 1) / 2, end }
    }
}

/// Follows how far each listing has filled the last page of the kernel's cache.
///
/// A reader whose offset is not in that cache is sent on to us, unless the cache ends with a full page: then the kernel
/// ends its listing short. An older listing's offsets are never there, so such a cache must not be left.
pub struct Fills(Mutex<LruCache<Ino, Vec<(u64, usize)>>>);

impl Default for Fills {
    fn default() -> Fills {
        Fills(Mutex::new(LruCache::new(LISTINGS_FOLLOWED)))
    }
}

impl Fills {
    /// Takes note of the entries after `offset`. Returns whether they may end a listing on a full page.
    fn advance(&self, directory: Ino, offset: u64, entries: &[(u64, Listing)], page: usize) -> bool {
        let mut listings = self.0.lock();
        let known = listings.pop(&directory).unwrap_or_default();
        let start = if offset == 0 { Some(0) } else { known.iter().find(|mark| mark.0 == offset).map(|mark| mark.1) };
        let Some(mut fill) = start.filter(|_| !entries.is_empty()) else {
            return entries.is_empty() && start.is_none_or(|fill| fill == page);
        };
        let first = (offset, fill);
        let marks = entries.iter().map(|(offset, entry)| {
            let len = (24 + entry.name.len()).next_multiple_of(8);
            fill = if fill + len > page { len } else { fill + len };
            (*offset, fill)
        });
        listings.put(directory, [first].into_iter().chain(marks).collect());
        false
    }
}

/// Up to `most` entries after an offset, each with its own.
pub async fn list(server: &Server, directory: Ino, offset: u64, most: usize) -> Result<Vec<(u64, Listing)>> {
    let Place { position, end } = match offset {
        0 => Place { position: 0, end: server.fs.attributes(directory).await?.inode.last_position.max(LEAST_END) },
        _ => Place::at(offset),
    };
    atime::note_read(server, directory, 0).await;
    let mut entries = if position < end { server.fs.list(directory, position, most).await? } else { Vec::new() };
    entries.retain(|(position, _)| *position <= end);
    entries.iter_mut().for_each(|(position, _)| *position = Place { position: *position, end }.offset());
    if server.fills.advance(directory, offset, &entries, page_size()) {
        Box::pin(server.cache().evict(vec![(directory, WHOLE)])).await;
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::meta::Kind;

    #[test]
    fn an_offset_gives_back_its_place_and_is_small_for_a_small_directory() {
        for end in [2, 3, 1000, 65_000, LAST_END] {
            for place in [1, end / 2, end].map(|position| Place { position, end }) {
                assert_eq!(Place::at(place.offset()), place);
                assert!(place.offset() > 0 && (end > 65_000 || place.offset() <= i32::MAX as u64));
            }
        }
        assert_eq!(Place::at(Place { position: 7, end: LAST_END + 1 }.offset()), Place { position: 7, end: u64::MAX });
    }

    #[test]
    fn a_listing_that_fills_its_last_page_or_was_not_followed_is_told_apart() {
        let entry =
            |offset| (offset, Listing { ino: Ino(2), kind: Kind::File, name: "name".into(), born: Default::default() });
        let (fills, entries) = (Fills::default(), Vec::from_iter((1..=300).map(entry)));
        let ends_full = |offset| !fills.advance(Ino(1), 0, &entries, 4096) && fills.advance(Ino(1), offset, &[], 4096);
        assert_eq!([127, 128, 129, 256, 999].map(ends_full), [false, true, false, true, true]);
    }
}
