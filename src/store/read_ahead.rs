//! Fetching far enough ahead of each stream to keep every disk busy.

use super::cache::ChunkCache;
use super::chunk::Chunk;
use super::context::Context;
use super::read::ChunkReader;
use super::streams::{LATE_REQUESTS, LEAST_SLACK, Stream, Streams};
use crate::disk::{Geometry, Lane, Outcome};
use crate::ids::{ChunkKey, DiskId};
use crate::io::{BLOCK, Bell, Pieces};
use crate::units::{KIB, MIB};
use async_lock::OnceCell;
use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const SEGMENT: u64 = MIB;
/// A stream that has been quiet this long gives up its share of the memory.
const PATIENCE: Duration = Duration::from_secs(2);
/// When memory is short, a segment whose reader began it and has stayed away this long is given up.
const SHORT_PATIENCE: Duration = Duration::from_millis(200);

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
struct Segments {
    segments: HashMap<SegmentKey, Kept>,
    spent: VecDeque<SegmentKey>,
    active: HashMap<u32, Instant>,
    last_expiry: Option<Instant>,
    pack_streams: Streams,
}

impl Segments {
    /// Forgets what nobody came for. Returns whether anything is left.
    fn expire(&mut self) -> bool {
        self.last_expiry = Some(Instant::now());
        self.active.retain(|_, seen| seen.elapsed() < PATIENCE);
        let patience = if self.active.is_empty() { PATIENCE } else { 5 * PATIENCE };
        self.segments.retain(|_, kept| kept.asked.elapsed() < patience || kept.segment.data.get().is_none());
        !self.segments.is_empty()
    }

    /// Keeps a segment only until a few more have been passed, for requests that come late.
    fn pass(&mut self, key: SegmentKey) {
        if self.segments.contains_key(&key) {
            self.spent.push_back(key);
        }
        while self.spent.len() > LATE_REQUESTS + self.active.len() / 2
            && let Some(oldest) = self.spent.pop_front()
        {
            self.segments.remove(&oldest);
        }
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

pub struct ReadAhead {
    cx: Arc<Context>,
    chunks: Arc<ChunkCache>,
    reader: Arc<ChunkReader>,
    ahead: Mutex<Segments>,
    expiry_due: Bell,
}

impl ReadAhead {
    pub fn new(cx: &Arc<Context>, chunks: &Arc<ChunkCache>, reader: &Arc<ChunkReader>) -> Arc<Self> {
        Arc::new(Self {
            cx: cx.clone(),
            chunks: chunks.clone(),
            reader: reader.clone(),
            ahead: Default::default(),
            expiry_due: Default::default(),
        })
    }

    pub(super) fn start(self: &Arc<Self>) {
        let expire = |read_ahead: Arc<Self>| async move {
            if read_ahead.ahead.lock().expire() {
                read_ahead.expiry_due.ring();
            }
        };
        self.cx.repeat(self, |read_ahead| &read_ahead.expiry_due, PATIENCE, expire);
    }

    fn segment_size(&self) -> u64 {
        SEGMENT.min(self.cx.geometry.chunk_size())
    }

    /// Notes a read of something that is `size` bytes long. Returns the bytes to fetch ahead, if it belongs to a stream.
    pub fn notice_read(&self, streams: &mut Streams, read: &Range<u64>, size: u64) -> Range<u64> {
        let len = read.end - read.start;
        self.advance(streams.follow(read, (len * LATE_REQUESTS as u64).max(LEAST_SLACK)), read.start, size)
    }

    /// Notes a read of a small file, and fetches ahead. Its neighbours in the pack were written with it, and are often read with it.
    pub fn notice_pack_read(self: &Arc<Self>, key: ChunkKey, bytes: &Range<usize>) {
        // Serials are far below this in their changing bits, and a clash costs only a wasted read.
        let base = (key.index % (1 << 32)) * self.cx.geometry.chunk_size();
        let read = base + bytes.start as u64..base + bytes.end as u64;
        let mut stream = *self.ahead.lock().pack_streams.follow(&read, 2 * self.cx.geometry.small_file() as u64);
        let wanted = self.advance(&mut stream, read.start, base + self.cx.geometry.chunk_size());

        self.fetch_segments(key, (wanted.start.max(base) - base) as usize..(wanted.end.max(base) - base) as usize);
    }

    /// What to fetch next. The window grows with the square of the run: a glance costs little, and a real stream has
    /// all the disks at once.
    fn advance(&self, stream: &mut Stream, from: u64, size: u64) -> Range<u64> {
        let (segment, earned) = (self.segment_size(), stream.run.saturating_mul(stream.run) / (128 * KIB));
        if earned < segment / 2 || stream.fetched_to >= size {
            return 0..0;
        }
        let budget = self.cx.members.shared.settings().read_ahead;
        let useful = (self.cx.members.roster().members.len() as u64 * 2) * self.cx.geometry.chunk_size();
        let ahead = &mut *self.ahead.lock();
        ahead.active.insert(stream.id, Instant::now());
        ahead.tidy((ahead.segments.len() as u64 + 1) * segment > budget);
        let window = earned.min(useful).min(budget / ahead.active.len().max(1) as u64);
        let start = stream.fetched_to.max(from) / segment * segment;
        let free = budget.saturating_sub(ahead.segments.len() as u64 * segment) / segment * segment;
        let end = (stream.next + window).next_multiple_of(segment).min(start + free);
        // Where the window allows, it grows by whole chunks, which a drive reads with one seek each.
        let step = if window >= 2 * self.cx.geometry.chunk_size() { self.cx.geometry.chunk_size() } else { segment };
        let end = (end / step * step).min(size);
        stream.fetched_to = stream.fetched_to.max(end);
        start..end.max(start)
    }

    pub fn fetch_segments(self: &Arc<Self>, key: ChunkKey, bytes: Range<usize>) {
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
        self.expiry_due.ring();
        let this = self.clone();
        self.cx.workers.spawn(async move {
            let chunk = this.chunks.get(key).await.ok();
            let source = chunk.as_ref().and_then(|chunk| choose_source(chunk));
            let disk = source.map(|source| this.cx.members.disk(source));
            disk.iter().for_each(|disk| _ = disk.reading_ahead.fetch_add(new.len(), Relaxed));
            let _turn = match &disk {
                Some(disk) if bytes.len() as u64 == this.cx.geometry.chunk_size() && size < bytes.len() => {
                    Some(disk.read_stream.lock().await)
                }
                _ => None,
            };
            let (this, chunk, disk) = (&this, &chunk, &disk);
            let fill = new.into_iter().map(|(run, segment)| async move {
                let read = async {
                    let chunk = chunk.clone()?;
                    let edits = chunk.state.lock().edits;
                    let data = this.reader.read_blocks(&chunk, run, Lane::Foreground, source).await.ok()?;
                    Some((chunk, edits, data))
                };
                segment.data.get_or_init(|| read).await;
                disk.iter().for_each(|disk| _ = disk.reading_ahead.fetch_sub(1, Relaxed));
            });
            join_all(fill.collect::<Vec<_>>()).await;
        });
    }

    /// Reads from a chunk, through what was fetched ahead where that is still good. `is_last` ends a stream.
    pub async fn read_span(self: &Arc<Self>, key: ChunkKey, bytes: Range<usize>, is_last: bool) -> Outcome<Pieces> {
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
            data.append(self.reader.read_bytes(&self.chunks.get(key).await?, next..bytes.end).await?);
        }
        Ok(data)
    }

    /// A reader has got to byte `end` of a slot, whose last part came from another chunk than this one.
    pub fn pass_by(&self, key: ChunkKey, end: usize) {
        let size = self.segment_size() as usize;
        if end.is_multiple_of(size) {
            self.ahead.lock().pass((key, end / size - 1));
        }
    }

    fn segment(&self, key: SegmentKey, is_spent: bool) -> Option<Arc<Segment>> {
        let ahead = &mut *self.ahead.lock();
        let kept = ahead.segments.get_mut(&key)?;
        kept.last_read = Some(Instant::now());
        let segment = kept.segment.clone();
        if is_spent {
            ahead.pass(key);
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
        .find(|copy| Some(copy.disk.id) == state.read_from && copy.disk.reading_ahead.load(Relaxed) > 0);
    state.read_from = kept.or(least_busy).map(|copy| copy.disk.id);
    state.read_from
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shortage_drops_a_segment_that_its_reader_left_half_read() {
        let kept_after = |is_short, last_read| {
            let (mut ahead, segment) = (Segments::default(), Arc::new(Segment { data: None.into() }));
            let asked = Instant::now() + Duration::from_secs(3600);
            ahead.segments.insert((ChunkKey::default(), 0), Kept { segment, asked, last_read });
            ahead.tidy(is_short);
            ahead.segments.len()
        };
        let left = Some(Instant::now() - 2 * SHORT_PATIENCE);
        assert_eq!([kept_after(true, left), kept_after(false, left), kept_after(true, None)], [0, 1, 1]);
    }
}
