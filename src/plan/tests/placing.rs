use super::*;

/// Writes `files` files of `chunks` chunks, a chunk of each in turn.
fn interleave(pool: &Pool, copies: u8, files: usize, chunks: usize) -> Vec<Vec<DiskSet>> {
    let (mut placer, mut files) = (Placer::default(), vec![Vec::<DiskSet>::new(); files]);
    for _ in 0..chunks {
        for file in &mut files {
            let want = Placing { copies, bytes: CHUNK, previous: file.last().cloned().unwrap_or_default() };
            file.push(placer.place(&pool.0.disks, pool.0.subcluster_size, &want).unwrap());
        }
    }
    files
}

fn stream(pool: &Pool, copies: u8, chunks: usize) -> Vec<DiskSet> {
    interleave(pool, copies, 1, chunks).remove(0)
}

fn count_on(disk: u16, chunks: &[DiskSet]) -> usize {
    chunks.iter().filter(|disks| disks.contains(&DiskId(disk))).count()
}

fn place_one(pool: &Pool, copies: u8) -> Option<DiskSet> {
    let want = Placing { copies, bytes: CHUNK, ..Placing::default() };
    Placer::default().place(&pool.0.disks, pool.0.subcluster_size, &want)
}

fn usable_chunks(pool: &Pool, copies: u8) -> u64 {
    usable(&pool.0.disks, pool.0.subcluster_size, copies, |disk| disk.room) / CHUNK
}

#[test]
fn one_stream_goes_exactly_round_equal_disks() {
    for copies in [1, 2] {
        let chunks = stream(&Pool::new(&[1000; 4]), copies, 100);
        assert!(chunks.windows(4 / usize::from(copies)).all(|lap| (0..4).all(|disk| count_on(disk, lap) == 1)));
    }
}

#[test]
fn interleaved_streams_each_spread_over_all_disks() {
    for (copies, files) in [1, 2].into_iter().flat_map(|copies| (2..=9).map(move |files| (copies, files))) {
        for file in interleave(&Pool::new(&[1000; 4]), copies, files, 200) {
            let share = 50 * usize::from(copies);
            assert!((0..4).all(|disk| count_on(disk, &file).abs_diff(share) <= share / 5), "{copies} {files} {file:?}");
            assert!(file.windows(2).all(|pair| pair[0].iter().all(|disk| !pair[1].contains(disk))), "{copies} {files}");
        }
    }
}

#[test]
fn pairs_vary_so_that_a_repair_has_many_sources() {
    assert_eq!(stream(&Pool::new(&[1000; 6]), 2, 300).into_iter().collect::<BTreeSet<_>>().len(), 15);
    assert_eq!(Pool::new(&[1000; 4]).write(4, 2, 100).layout().len(), 6);
}

#[test]
fn new_chunks_go_in_proportion_to_capacity() {
    for (copies, capacities) in [(1, [1000, 1000, 2000, 6000]), (2, [1000, 2000, 3000, 4000])] {
        let chunks = stream(&Pool::new(&capacities), copies, 1000 / usize::from(copies));
        assert!((0..).zip(capacities).all(|(disk, size)| count_on(disk, &chunks).abs_diff(size as usize / 10) <= 4));
    }
}

#[test]
fn a_file_keeps_to_one_subcluster_and_files_are_shared_out() {
    let files = interleave(&Pool::new(&[1000; 8]).groups(&[0, 1]).subclusters(4), 2, 6, 20);
    let homes = |file: &Vec<DiskSet>| file.iter().flatten().map(|disk| disk.0 / 4).collect::<BTreeSet<_>>();
    assert_eq!(files.iter().flat_map(homes).collect::<Vec<_>>(), [0, 1, 0, 1, 0, 1]);
    assert!(files.iter().flatten().all(|disks| disks[0].0 % 2 != disks[1].0 % 2));
}

#[test]
fn new_chunks_avoid_a_subcluster_that_a_disk_is_leaving() {
    let pool = Pool::new(&[1000; 6]).subclusters(3).standing(0, Standing::Leaving);
    assert_eq!(pool.write(6, 2, 30).counts()[..3], [0; 3]);
}

#[test]
fn busy_and_source_disks_are_avoided_where_others_have_room() {
    let mut pool = Pool::new(&[1000; 4]).mark(0, Direction::Source);
    pool.0.disks[1].busy = true;
    assert!(stream(&pool, 2, 20).iter().all(|disks| *disks == set(&[2, 3])));
    assert_eq!(place_one(&pool.foreign(2, 1000).foreign(3, 1000), 2), Some(set(&[0, 1])));
}

#[test]
fn failures_degrade_a_placement_and_full_disks_refuse_it() {
    assert_eq!(place_one(&Pool::new(&[10; 2]).standing(0, Standing::Lost), 2), Some(set(&[1])));
    assert_eq!(place_one(&Pool::new(&[10; 2]).foreign(0, 10), 2), None);
    assert_eq!(place_one(&Pool::new(&[10]).standing(0, Standing::Away), 1), None);
}

#[test]
fn copies_span_subclusters_sooner_than_be_fewer() {
    let pool = Pool::new(&[10; 4]).subclusters(2).standing(0, Standing::Lost).standing(2, Standing::Lost);
    assert_eq!((place_one(&pool, 2), usable_chunks(&pool, 2)), (Some(set(&[1, 3])), 10));
}

#[test]
fn usable_space_heeds_unequal_disks_groups_subclusters_and_failures() {
    assert_eq!(usable_chunks(&Pool::new(&[100; 3]), 2), 150);
    assert_eq!(usable_chunks(&Pool::new(&[100, 100, 900]), 2), 200);
    assert_eq!(usable_chunks(&Pool::new(&[100; 4]).groups(&[0, 1, 1, 1]), 2), 100);
    assert_eq!(usable_chunks(&Pool::new(&[100, 300, 100, 300, 500]).subclusters(2), 2), 200);
    assert_eq!(usable_chunks(&Pool::new(&[100, 300]).standing(0, Standing::Failing), 2), 300);
    assert_eq!(usable_chunks(&Pool::new(&[]), 2), 0);
}
