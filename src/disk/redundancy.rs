//! Asking several disks for the same thing, so that a dead or hung one holds nobody up.

use super::{Condition, Disk, Fault, Outcome};
use crate::io::either;
use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::sync::Arc;

/// Does each disk's work at once. Gives up on hung disks once another has succeeded; if none has, it waits for them,
/// since they then hold the only copy.
pub async fn on_all<T, F: Future<Output = Outcome<T>>>(work: Vec<(&Arc<Disk>, F)>) -> Vec<Outcome<T>> {
    let (disks, work): (Vec<_>, Vec<_>) = work.into_iter().unzip();
    let mut running: FuturesUnordered<_> = work.into_iter().enumerate().map(numbered).collect();
    let mut outcomes: Vec<Option<Outcome<T>>> = disks.iter().map(|_| None).collect();
    while !running.is_empty() {
        let ended = if outcomes.iter().any(|outcome| matches!(outcome, Some(Ok(_)))) {
            let waiting: Vec<usize> = (0..disks.len()).filter(|number| outcomes[*number].is_none()).collect();
            either(running.next(), all_stall(&disks, &waiting, true)).await.flatten()
        } else {
            running.next().await
        };
        let Some((number, outcome)) = ended else { break };
        outcomes[number] = Some(outcome);
    }
    outcomes.into_iter().map(|outcome| outcome.unwrap_or(Err(Fault::Hung))).collect()
}

/// Asks the disks in order, and goes on to the next when those before it have failed or stalled. Returns the first
/// success, or the first fault. `failed` gets the position of each disk that answered with a fault.
pub async fn on_any<T, F: Future<Output = Outcome<T>>>(
    disks: &[&Arc<Disk>],
    ask: impl Fn(usize) -> F,
    failed: &mut Vec<(usize, Fault)>,
) -> Outcome<T> {
    let mut untried = (0..disks.len()).filter(|number| disks[*number].condition() != Condition::Absent).peekable();
    let (mut running, mut waiting) = (FuturesUnordered::new(), Vec::new());
    loop {
        if let Some(number) = untried.next() {
            running.push(numbered((number, ask(number))));
            waiting.push(number);
        }
        if waiting.is_empty() {
            return Err(failed.first().map_or(Fault::Absent, |(_, fault)| *fault));
        }
        let is_last = untried.peek().is_none();
        match either(running.next(), all_stall(disks, &waiting, is_last)).await.flatten() {
            Some((_, Ok(answer))) => return Ok(answer),
            Some((number, Err(fault))) => {
                waiting.retain(|other| *other != number);
                failed.push((number, fault));
            }
            None if is_last => return Err(Fault::Hung),
            None => {}
        }
    }
}

async fn numbered<F: Future>((number, work): (usize, F)) -> (usize, F::Output) {
    (number, work.await)
}

async fn all_stall(disks: &[&Arc<Disk>], which: &[usize], for_good: bool) {
    match which {
        [only] => disks[*only].stalls(for_good).await,
        _ => drop(join_all(which.iter().map(|number| disks[*number].stalls(for_good))).await),
    }
}
