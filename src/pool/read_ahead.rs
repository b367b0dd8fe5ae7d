//! Noticing streams, and fetching far enough ahead of each to keep every disk busy.

use super::Pool;
use super::chunk::Chunk;
use crate::disk::{Geometry, Lane, Outcome};
use crate::ids::{ChunkKey, DiskId, Ino};
use crate::io::{BLOCK, Pieces};
use crate::units::{KIB, MIB};
use async_lock::OnceCell;
use foldhash::HashMap;
use futures_util::future::join_all;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const SEGMENT: u64 = MIB;
const STREAMS_PER_FILE: usize = 16;
/// The kernel's requests for one stream arrive a little out of order.
const LATE_REQUESTS: usize = 4;
/// Page faults come a page at a time, in whatever order `memcpy` likes.
const LEAST_SLACK: u64 = 64 * KIB;
/// A stream that has been quiet this long gives up its share of the memory.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// When memory is short, a segment whose reader began it and has stayed away this long is given up.
const SHORT_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
struct Stream {
    id: u32,
    /// Where its last read began and ended, and the furthest that any has reached.
    last: u64,
    next: u64,
    furthest: u64,
    /// Bytes read in order so far.
    run: u64,
    fetched_to: u64,
}

/// The places where one file is being read, latest last.
#[derive(Default)]
pub struct Streams(Vec<Stream>);

impl Streams {
    /// Notes a read, which continues a stream if it starts within `slack` of where that stands. `memcpy` may go through
    /// a mapping backwards, and then leap to the end of its next block.
    fn follow(&mut self, read: &Range<u64>, slack: u64) -> &mut Stream {
        let is_near = |stream: &Stream| {
            [stream.last, stream.next, stream.furthest].iter().any(|place| place.abs_diff(read.start) <= slack)
        };
        let (last, next) = (read.start, read.end);
        let stream = match self.0.iter().rposition(is_near).map(|position| self.0.remove(position)) {
            Some(known) => {
                let run = known.run + (next - last).max(slack / 4);
                Stream { last, next, furthest: known.furthest.max(next), run, ..known }
            }
            None => Stream { id: fastrand::u32(..), last, next, furthest: next, run: 0, fetched_to: 0 },
        };
        if self.0.len() == STREAMS_PER_FILE {
            self.0.remove(0);
        }
        self.0.push_mut(stream)
    }
}

/// The chunk, its count of edits before the read, and the data.
type Fetched = (Arc<Chunk>, u64, Pieces);

#[derive(Default)]
struct Segment {
    data: OnceCell<Option<Fetched>>,
}

struct Kept {
    segment: Arc<Segment>,
    asked: Instant,
    last_read: Option<Instant>,
}

/// A segment's chunk, and its number there.
type SegmentKey = (ChunkKey, usize);

#[derive(Default)]
pub struct ReadAhead {
    segments: HashMap<SegmentKey, Kept>,
    spent: VecDeque<SegmentKey>,
    active: HashMap<u32, Instant>,
    last_expiry: Option<Instant>,
    pack_streams: Streams,
}

impl ReadAhead {
    /// Forgets what nobody came for. Returns whether anything is left.
    pub fn expire(&mut self) -> bool {
        self.last_expiry = Some(Instant::now());
        self.active.retain(|_, seen| seen.elapsed() < PATIENCE);
        let patience = if self.active.is_empty() { PATIENCE } else { 5 * PATIENCE };
        self.segments.retain(|_, kept| kept.asked.elapsed() < patience || kept.segment.data.get().is_none());
        !self.segments.is_empty()
    }

    /// Expires now and then, and sooner if the memory `is_short`.
    fn tidy(&mut self, is_short: bool) {
        if self.last_expiry.is_none_or(|last| last.elapsed() > if is_short { SHORT_PATIENCE } else { PATIENCE } / 2) {
            self.expire();
            let is_abandoned = |kept: &Kept| {
                kept.last_read.is_some_and(|read| read.elapsed() > SHORT_PATIENCE) && kept.segment.data.get().is_some()
            };
            self.segments.retain(|_, kept| !(is_short && is_abandoned(kept)));
        }
    }
}

impl Pool {
    fn segment_size(&self) -> u64 {
        SEGMENT.min(self.geometry.chunk_size())
    }

    /// Notes a read of a file in chunks, and fetches ahead if it belongs to a stream.
    pub(super) fn notice_read(self: &Arc<Self>, ino: Ino, streams: &mut Streams, read: &Range<u64>, size: u64) {
        let len = read.end - read.start;
        let stream = streams.follow(read, (len * LATE_REQUESTS as u64).max(LEAST_SLACK));
        for (index, bytes) in self.geometry.spans(self.advance(stream, read.start, size)) {
            self.fetch_segments(ChunkKey { ino, index }, bytes);
        }
    }

    /// The same for a small file. Its neighbours in the pack were written with it, and are often read with it.
    pub(super) fn notice_pack_read(self: &Arc<Self>, pack: u64, bytes: &Range<usize>) {
        // Serials are far below this in their changing bits, and a clash costs only a wasted read.
        let base = (pack % (1 << 32)) * self.geometry.chunk_size();
        let read = base + bytes.start as u64..base + bytes.end as u64;
        let mut stream = *self.ahead.lock().pack_streams.follow(&read, 2 * self.geometry.small_file() as u64);
        let wanted = self.advance(&mut stream, read.start, base + self.geometry.chunk_size());
        let key = ChunkKey { ino: Ino::PACKS, index: pack };
        self.fetch_segments(key, (wanted.start.max(base) - base) as usize..(wanted.end.max(base) - base) as usize);
    }

    /// What to fetch next. The window grows with the square of the run: a glance costs little, and a real stream has
    /// all the disks at once.
    fn advance(&self, stream: &mut Stream, from: u64, size: u64) -> Range<u64> {
        let (segment, earned) = (self.segment_size(), stream.run.saturating_mul(stream.run) / (128 * KIB));
        if earned < segment / 2 || stream.fetched_to >= size {
            return 0..0;
        }
        let budget = self.members.shared.settings().read_ahead;
        let useful = (self.members.roster().members.len() as u64 * 2) * self.geometry.chunk_size();
        let ahead = &mut *self.ahead.lock();
        ahead.active.insert(stream.id, Instant::now());
        ahead.tidy((ahead.segments.len() as u64 + 1) * segment > budget);
        let window = earned.min(useful).min(budget / ahead.active.len().max(1) as u64);
        let start = stream.fetched_to.max(from) / segment * segment;
        let free = budget.saturating_sub(ahead.segments.len() as u64 * segment) / segment * segment;
        let end = (stream.next + window).next_multiple_of(segment).min(start + free);
        // Where the window allows, it grows by whole chunks, which a drive reads with one seek each.
        let step = if window >= 2 * self.geometry.chunk_size() { self.geometry.chunk_size() } else { segment };
        let end = (end / step * step).min(size);
        stream.fetched_to = stream.fetched_to.max(end);
        start..end.max(start)
    }

    fn fetch_segments(self: &Arc<Self>, key: ChunkKey, bytes: Range<usize>) {
        let size = self.segment_size() as usize;
        let mut new = Vec::new();
        let ahead = &mut *self.ahead.lock();
        for number in bytes.start / size..bytes.end.div_ceil(size) {
            ahead.segments.entry((key, number)).or_insert_with(|| {
                let segment = Arc::<Segment>::default();
                new.push((Geometry::covering(&(number * size..(number + 1) * size)), segment.clone()));
                Kept { segment, asked: Instant::now(), last_read: None }
            });
        }
        if new.is_empty() {
            return;
        }
        self.chores.read_ahead.ring();
        let pool = self.clone();
        self.workers.spawn(async move {
            let chunk = pool.chunk(key).await.ok();
            let source = chunk.as_ref().and_then(|chunk| choose_source(chunk));
            let disk = source.map(|source| pool.members.disk(source));
            disk.iter().for_each(|disk| _ = disk.reading_ahead.fetch_add(new.len(), Relaxed));
            let _turn = match &disk {
                Some(disk) if bytes.len() as u64 == pool.geometry.chunk_size() && size < bytes.len() => {
                    Some(disk.read_stream.lock().await)
                }
                _ => None,
            };
            let (pool, chunk, disk) = (&pool, &chunk, &disk);
            let fill = new.into_iter().map(|(run, segment)| async move {
                let read = async {
                    let chunk = chunk.clone()?;
                    let edits = chunk.state.lock().edits;
                    let data = pool.read_blocks(&chunk, run, Lane::Foreground, source).await.ok()?;
                    Some((chunk, edits, data))
                };
                segment.data.get_or_init(|| read).await;
                disk.iter().for_each(|disk| _ = disk.reading_ahead.fetch_sub(1, Relaxed));
            });
            join_all(fill.collect::<Vec<_>>()).await;
        });
    }

    /// Reads from a chunk, through what was fetched ahead where that is still good. `is_last` ends a stream.
    pub(super) async fn read_span(
        self: &Arc<Self>,
        key: ChunkKey,
        bytes: Range<usize>,
        is_last: bool,
    ) -> Outcome<Pieces> {
        let (size, mut data, mut next) = (self.segment_size() as usize, Pieces::default(), bytes.start);
        while next < bytes.end {
            let (base, end) = (next / size * size, bytes.end.min((next / size + 1) * size));
            let is_spent = is_last || end.next_multiple_of(BLOCK) == base + size;
            let Some(segment) = self.segment((key, next / size), is_spent) else { break };
            match segment.data.wait().await {
                Some((chunk, edits, fetched)) if chunk.state.lock().edits == *edits => {
                    data.append(fetched.slice(next - base..end - base))
                }
                _ => {
                    self.ahead.lock().segments.remove(&(key, next / size));
                    break;
                }
            }
            next = end;
        }
        if next < bytes.end {
            data.append(self.read_bytes(&self.chunk(key).await?, next..bytes.end).await?);
        }
        Ok(data)
    }

    fn segment(&self, key: SegmentKey, is_spent: bool) -> Option<Arc<Segment>> {
        let ahead = &mut *self.ahead.lock();
        let kept = ahead.segments.get_mut(&key)?;
        kept.last_read = Some(Instant::now());
        let segment = kept.segment.clone();
        if is_spent {
            ahead.spent.push_back(key);
            while ahead.spent.len() > LATE_REQUESTS + ahead.active.len() / 2
                && let Some(oldest) = ahead.spent.pop_front()
            {
                ahead.segments.remove(&oldest);
            }
        }
        Some(segment)
    }
}

/// One copy serves a whole chunk, which spares the arms: the one whose disk has least to read.
fn choose_source(chunk: &Chunk) -> Option<DiskId> {
    let state = &mut *chunk.state.lock();
    let least_busy = state.complete().min_by_key(|copy| (copy.disk.condition(), copy.disk.reading_ahead.load(Relaxed)));
    let kept = state
        .complete()
        .find(|copy| Some(copy.disk.id) == state.favourite && copy.disk.reading_ahead.load(Relaxed) > 0);
    state.favourite = kept.or(least_busy).map(|copy| copy.disk.id);
    state.favourite
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_that_is_copied_backwards_a_block_at_a_time_is_one_stream() {
        let (mut streams, page) = (Streams::default(), BLOCK as u64);
        for end in (1..=8).map(|blocks| blocks * 256) {
            // The kernel reads ahead of the first fault. The others have only their own page to fetch.
            streams.follow(&((end - 1) * page..(end + 63) * page), MIB);
            (end - 193..end - 1)
                .rev()
                .for_each(|fault| _ = streams.follow(&(fault * page..(fault + 1) * page), LEAST_SLACK));
        }
        assert_eq!(streams.0.len(), 1);
    }

    #[test]
    fn only_a_shortage_drops_a_segment_that_its_reader_left_half_read() {
        let kept_after = |is_short, last_read| {
            let (mut ahead, segment) = (ReadAhead::default(), Arc::new(Segment { data: None.into() }));
            let asked = Instant::now() + Duration::from_secs(3600);
            ahead.segments.insert((ChunkKey { ino: Ino::ROOT, index: 0 }, 0), Kept { segment, asked, last_read });
            ahead.tidy(is_short);
            ahead.segments.len()
        };
        let left = Some(Instant::now() - 2 * SHORT_PATIENCE);
        assert_eq!([kept_after(true, left), kept_after(false, left), kept_after(true, None)], [0, 1, 1]);
    }
}
