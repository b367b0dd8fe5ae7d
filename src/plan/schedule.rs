//! Turns a finished draft into transfers, in the order to run them.

use super::draft::{Draft, Move};
use super::gauge::{FULL, Gauge};
use super::{Inventory, Obstacle, Plan, Tally, Transfer, Uneven, Urgency};
use crate::ids::DiskId;

pub fn finish(mut draft: Draft, obstacles: Vec<Obstacle>, limit: Option<Uneven>) -> Plan {
    let (inventory, moves, ids) = (draft.inventory, std::mem::take(&mut draft.moves), draft.nodes.len());
    // In a large pool, the draft's indexes are as big as the transfers.
    drop(draft);
    let mut transfers = merge(inventory, moves);
    order(inventory, &mut transfers, ids);
    let used_after = used_after(inventory, &transfers, ids);
    Plan {
        limit: limit.and_then(|limit| limit.worth_telling(inventory, &used_after)),
        transfers,
        used_after,
        obstacles,
    }
}

fn merge(inventory: &Inventory, mut moves: Vec<Move>) -> Vec<Transfer> {
    moves.retain(|moving| moving.chunks > 0 && moving.to != inventory.classes[moving.class as usize].0.disks);
    moves.sort_unstable_by(|a, b| (a.class, &a.to, a.urgency).cmp(&(b.class, &b.to, b.urgency)));
    let transfer = |alike: &[Move]| {
        let (class, chunks) = (alike[0].class as usize, alike.iter().map(|moving| moving.chunks).sum::<u64>());
        let whole = inventory.classes[class].1;
        let bytes = (u128::from(whole.bytes) * u128::from(chunks) / u128::from(whole.chunks)) as u64;
        Transfer { class, to: alike[0].to.clone(), amount: Tally { chunks, bytes }, urgency: alike[0].urgency }
    };
    moves.chunk_by(|a, b| (a.class, &a.to) == (b.class, &b.to)).map(transfer).collect()
}

fn order(inventory: &Inventory, transfers: &mut [Transfer], ids: usize) {
    let mut usages = vec![0.0; ids];
    inventory.disks.iter().for_each(|disk| usages[usize::from(disk.id.0)] = Gauge::of(disk).usage());
    let usage = |disk: DiskId| usages[usize::from(disk.0)];
    let nearly_full = inventory.disks.iter().any(|disk| disk.standing.is_writable() && usage(disk.id) >= FULL);
    transfers.sort_by_cached_key(|transfer| {
        let rebalance = transfer.urgency == Urgency::Rebalance;
        let fullest = transfer.losses(inventory).map(usage).fold(0.0, f64::max);
        // A transfer that only drops a surplus copy gets an infinite gap and goes first, since it frees room for the
        // others.
        let gap = fullest - transfer.gains(inventory).map(usage).reduce(f64::min).unwrap_or(f64::NEG_INFINITY);
        (!(rebalance && nearly_full), transfer.urgency, (-gap * 1e9) as i32)
    });
}

fn used_after(inventory: &Inventory, transfers: &[Transfer], ids: usize) -> Vec<u64> {
    let mut change = vec![0i128; ids];
    for transfer in transfers {
        transfer.gains(inventory).for_each(|disk| change[usize::from(disk.0)] += i128::from(transfer.amount.bytes));
        transfer.losses(inventory).for_each(|disk| change[usize::from(disk.0)] -= i128::from(transfer.amount.bytes));
    }
    let after = inventory.disks.iter().map(|disk| i128::from(disk.used) + change[usize::from(disk.id.0)]);
    after.map(|used| used.clamp(0, u64::MAX.into()) as u64).collect()
}
