use super::*;

const STANDINGS: [Standing; 6] =
    [Standing::Active, Standing::Recovering, Standing::Leaving, Standing::Away, Standing::Failing, Standing::Lost];

/// Unequal disks in unequal groups, flat or not.
fn odd_disks(random: &mut Rng) -> Pool {
    let capacities: Vec<_> = (0..random.usize(2..14)).map(|_| 200 << random.u32(0..4)).collect();
    let most_groups = random.u16(2..12);
    let groups: Vec<_> = capacities.iter().map(|_| random.u16(..most_groups)).collect();
    Pool::new(&capacities).groups(&groups).subclusters(random.choice([0, 0, 3, 4, 6]).unwrap())
}

/// Chunks of all sizes anywhere, on disks in any state.
fn troubled_pool(random: &mut Rng) -> Pool {
    let mut pool = odd_disks(random);
    let count = pool.0.disks.len();
    for _ in 0..random.usize(1..25) {
        let disks: BTreeSet<_> = (0..random.usize(1..4)).map(|_| DiskId(random.u16(..count as u16))).collect();
        let wanted = if random.u8(..4) == 0 { random.u8(1..4) } else { disks.len() as u8 };
        let chunks = random.u64(1..60);
        let bytes = chunks * if random.bool() { CHUNK } else { random.u64(4096..CHUNK) };
        if disks.iter().all(|disk| pool.0.disks[usize::from(disk.0)].room >= bytes) {
            pool.add(Class { disks: disks.into_iter().collect(), wanted }, Tally { chunks, bytes });
        }
    }
    for _ in 0..random.usize(..3) {
        pool = pool.standing(random.usize(..count), random.choice(STANDINGS).unwrap());
    }
    match random.u8(..8) {
        0 => pool = pool.mark(random.usize(..count), Direction::Source),
        1 => pool = pool.mark(random.usize(..count), Direction::Destination),
        2 => pool.0.dissolving.push(SubclusterId(random.u16(..2))),
        3 => pool.0.vacancies.push(SubclusterId(0)),
        _ => {}
    }
    pool
}

#[test]
fn every_plan_is_safe_and_deterministic_and_comes_to_rest() {
    for mut random in seeds(300) {
        let mut pool = troubled_pool(&mut random);
        let round = random.choice([Round::None, IDLE, RUNNING, Round::Exact, Round::Exact]).unwrap();
        assert_eq!(pool.plan(round), pool.plan(round));
        pool.converge(round);
        assert!(pool.0.disks.iter().all(|disk| disk.used <= disk.capacity), "overfilled: {pool:?}");
    }
}

#[test]
fn planning_again_midway_moves_no_more_than_the_first_plan() {
    for mut random in seeds(60) {
        let copies = random.u8(1..=3);
        let size = u16::from(copies) * random.u16(1..=3);
        let (old, new) = (usize::from(size) * random.usize(1..=3), usize::from(size));
        let groups: Vec<_> = (0..if random.bool() { copies.into() } else { size }).collect();
        let pool = Pool::new(&vec![2000; old + new]).groups(&groups).subclusters(if random.bool() { size } else { 0 });
        let mut pool = pool.write(old, copies, random.u64(200..900));
        let planned = pool.plan(Round::Exact).bytes_to_copy(&pool.0) / CHUNK;
        let mut moved = 0;
        for _ in 0..8 {
            let mut transfers = pool.plan(Round::Exact).transfers;
            transfers.retain(|_| random.u8(..4) == 0);
            moved += pool.carry_out(&transfers);
        }
        moved += pool.converge(Round::Exact);
        assert!(moved <= planned + planned / 50 + u64::from(copies), "{moved} moved, {planned} planned");
    }
}

#[test]
fn plans_come_to_rest_though_real_chunks_differ_from_their_average() {
    for mut random in seeds(40) {
        let (empty, copies) = (odd_disks(&mut random), random.u8(1..=2));
        let (mut placer, old) = (Placer::default(), &empty.0.disks[..empty.0.disks.len() - 1]);
        let place = |_| {
            let bytes = if random.bool() { CHUNK } else { random.u64(1..CHUNK) };
            let disks = placer.place(old, empty.0.subcluster_size, &Placing { copies, bytes, ..Placing::default() })?;
            Some((Class { disks, wanted: copies }, bytes))
        };
        let mut chunks: Vec<_> = (0..150).filter_map(place).collect();
        let rests = (0..100).any(|_| {
            let mut pool = empty.clone();
            chunks.iter().for_each(|(class, bytes)| pool.add(class.clone(), Tally { chunks: 1, bytes: *bytes }));
            let transfers = pool.plan(Round::Exact).transfers;
            for Transfer { class, to, amount, urgency } in &transfers {
                let mut left = if *urgency == Urgency::Rebalance { amount.bytes } else { u64::MAX };
                for (chunk, bytes) in chunks.iter_mut().filter(|(chunk, _)| *chunk == pool.0.classes[*class].0) {
                    if let Some(rest) = left.checked_sub(*bytes) {
                        (chunk.disks, left) = (to.clone(), rest);
                    }
                }
            }
            transfers.is_empty()
        });
        assert!(rests);
    }
}

#[test]
fn all_that_usable_promises_can_be_written() {
    for mut random in seeds(60) {
        let (mut pool, copies) = (odd_disks(&mut random), random.u8(1..=3));
        for disk in 0..pool.0.disks.len() {
            let chunks = pool.0.disks[disk].capacity / CHUNK;
            pool = pool.foreign(disk, random.u64(..chunks) * random.u64(..2));
            pool.0.disks[disk].busy = random.u8(..8) == 0;
        }
        let promised = usable(&pool.0.disks, pool.0.subcluster_size, copies, |disk| disk.room) / CHUNK;
        let (mut placer, mut written) = (Placer::default(), 0u64);
        let mut want = Placing { copies, bytes: CHUNK, ..Placing::default() };
        while let Some(disks) = placer.place(&pool.0.disks, pool.0.subcluster_size, &want) {
            disks.iter().for_each(|disk| pool.0.disks[usize::from(disk.0)].room -= CHUNK);
            (want.previous, written) = (disks, written + 1);
        }
        assert!(written.abs_diff(promised) <= promised / 100 + 1, "{written} written, {promised} promised");
    }
}

#[test]
fn nonsense_gives_a_well_formed_plan() {
    for mut random in seeds(400) {
        let mut inventory = troubled_pool(&mut random).0;
        let mut picker = random.fork();
        let mut extreme = || picker.choice([0, 1, 1 << 40, u64::MAX]).unwrap();
        for _ in 0..random.usize(1..6) {
            let (disk, class) = (random.usize(..inventory.disks.len()), random.usize(..inventory.classes.len()));
            let (disk, (class, tally)) = (&mut inventory.disks[disk], &mut inventory.classes[class]);
            match random.u8(..10) {
                0 => disk.capacity = extreme(),
                1 => disk.used = extreme(),
                2 => disk.room = extreme(),
                3 => disk.replaces = Some(DiskId(random.u16(..20))),
                4 => disk.id = DiskId(random.u16(..20)),
                5 => class.disks = (0..random.usize(..4)).map(|_| DiskId(random.u16(..20))).collect(),
                6 => class.wanted = random.choice([0, 255]).unwrap(),
                7 => tally.bytes = extreme(),
                8 => tally.chunks = extreme(),
                _ => inventory.subcluster_size = random.choice([1, u16::MAX]).unwrap(),
            }
        }
        let plan = plan(&inventory, Round::Exact);
        assert_eq!(plan.used_after.len(), inventory.disks.len());
        assert!(plan.transfers.iter().all(|moving| moving.amount.chunks <= inventory.classes[moving.class].1.chunks));
        let want = Placing { copies: random.u8(..4), bytes: extreme(), ..Placing::default() };
        let placed = Placer::default().place(&inventory.disks, inventory.subcluster_size, &want);
        assert!(placed.is_none_or(|disks| !disks.is_empty()));
    }
    assert_eq!(plan(&Inventory::default(), Round::Exact), Plan::default());
}
