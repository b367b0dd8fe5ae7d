//! Sleeping, for tasks. One thread serves all timers, and wakes only when one is due.

use super::either;
use parking_lot::{Condvar, Mutex};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// A deadline, and a number to tell equal ones apart.
type Alarm = (Instant, u64);

struct Alarms {
    set: BTreeMap<Alarm, Waker>,
    /// When the thread will look again by itself.
    next_look: Option<Instant>,
}

static ALARMS: Mutex<Alarms> = Mutex::new(Alarms { set: BTreeMap::new(), next_look: None });
static SOONER: Condvar = Condvar::new();

fn ring_alarms() {
    loop {
        let mut alarms = ALARMS.lock();
        let later = alarms.set.split_off(&(Instant::now(), u64::MAX));
        let due = std::mem::replace(&mut alarms.set, later);
        alarms.next_look = alarms.set.keys().next().map(|alarm| alarm.0);
        match alarms.next_look {
            _ if !due.is_empty() => drop(alarms),
            Some(deadline) => drop(SOONER.wait_until(&mut alarms, deadline)),
            None => SOONER.wait(&mut alarms),
        }
        due.into_values().for_each(Waker::wake);
    }
}

struct Sleep(Alarm);

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        static THREAD: Once = Once::new();
        let deadline = self.0.0;
        if Instant::now() >= deadline {
            return Poll::Ready(());
        }
        THREAD.call_once(|| drop(std::thread::Builder::new().name("timer".into()).spawn(ring_alarms).expect("thread")));
        let mut alarms = ALARMS.lock();
        alarms.set.insert(self.0, context.waker().clone());
        if alarms.next_look.is_none_or(|look| deadline < look) {
            alarms.next_look = Some(deadline);
            SOONER.notify_one();
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let waker = ALARMS.lock().set.remove(&self.0);
        drop(waker);
    }
}

pub async fn sleep(duration: Duration) {
    static NUMBER: AtomicU64 = AtomicU64::new(0);
    Sleep((Instant::now() + duration, NUMBER.fetch_add(1, Ordering::Relaxed))).await;
}

/// The outcome of `work`, unless it takes longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    either(work, sleep(limit)).await
}
