//! What the daemon pays for each new chunk, and for each plan.

use criterion::{Criterion, criterion_group, criterion_main};
use keelfs::plan::simulate::{Pool, Scenario};
use keelfs::plan::{Inventory, Placer, Placing, Round, plan};

/// Disks, and the subcluster size.
const POOLS: [(usize, u16); 4] = [(4, 0), (60, 0), (60, 6), (996, 6)];

/// A pool with two copies, just after six disks were added.
fn grown(disks: usize, subcluster_size: u16) -> Inventory {
    let plain = Scenario::with_equal_disks(2, subcluster_size, 100_000, disks, disks + 6);
    let scenario = Scenario { groups: None, fill: 50.0, ..plain };
    let mut pool = Pool::filled(&scenario).unwrap();
    pool.change(&scenario.steps(), scenario.copies).unwrap();
    pool.inventory
}

fn place_and_plan(criterion: &mut Criterion) {
    for (disks, size) in POOLS {
        let inventory = grown(disks, size);
        let name = format!("{disks} disks, subcluster size {size}");
        let (mut placer, mut want) = (Placer::default(), Placing { copies: 2, bytes: 1 << 24, ..Placing::default() });
        criterion.bench_function(&format!("place/{name}"), |bencher| {
            bencher.iter(|| want.previous = placer.place(&inventory.disks[..disks], size, &want).unwrap());
        });
        criterion.bench_function(&format!("plan/{name}"), |bencher| bencher.iter(|| plan(&inventory, Round::Exact)));
    }
}

criterion_group!(benches, place_and_plan);
criterion_main!(benches);
