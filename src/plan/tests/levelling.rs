use super::*;

/// One copy of each chunk, on disks of 1,000 chunks, so that ten chunks are a point.
fn single(counts: &[u64]) -> Pool {
    (0..).zip(counts).fold(Pool::new(&vec![1000; counts.len()]), |pool, (disk, &chunks)| pool.hold(&[disk], chunks))
}

fn rests(pool: &Pool, round: Round) -> bool {
    pool.plan(round).transfers.is_empty()
}

#[test]
fn a_level_pool_gives_an_empty_plan() {
    let plan = single(&[300, 300, 300]).plan(Round::Exact);
    assert_eq!(plan, Plan { used_after: vec![300 * CHUNK; 3], ..Plan::default() });
}

#[test]
fn no_round_means_no_levelling() {
    assert!(rests(&single(&[900, 0]), Round::None));
}

#[test]
fn a_round_starts_beyond_one_point_from_the_average() {
    assert!(rests(&single(&[509, 500, 491]), IDLE));
    assert_eq!(single(&[511, 500, 489]).converged(IDLE), [500; 3]);
}

#[test]
fn a_running_round_goes_on_until_within_half_a_point() {
    assert_eq!(single(&[506, 500, 494]).converged(RUNNING), [500; 3]);
    assert!(rests(&single(&[504, 500, 496]), RUNNING));
}

#[test]
fn one_outlier_still_gets_a_partner() {
    assert_eq!(single(&[515, 495, 495, 495]).converged(IDLE), [500; 4]);
    assert_eq!(single(&[485, 505, 505, 505]).converged(IDLE), [500; 4]);
}

#[test]
fn an_operators_round_ignores_the_thresholds() {
    assert_eq!(single(&[502, 498]).converged(Round::Exact), [500; 2]);
}

#[test]
fn a_disk_needs_over_a_hundred_chunks_to_count_unless_the_operator_asks() {
    assert!(rests(&single(&[100, 0]), IDLE));
    assert!(!rests(&single(&[101, 0]), IDLE));
    assert_eq!(single(&[100, 0]).converged(Round::Exact), [50; 2]);
}

#[test]
fn a_disk_needs_a_gigabyte_to_take_part_unless_the_operator_asks() {
    let pool = Pool::new(&[1000, 50]).hold(&[0], 420);
    assert!(rests(&pool, IDLE));
    assert_eq!(pool.converged(Round::Exact), [400, 20]);
}

#[test]
fn damaged_leaving_absent_and_recovering_disks_take_no_part() {
    for standing in [Standing::Failing, Standing::Leaving, Standing::Away, Standing::Lost, Standing::Recovering] {
        assert_eq!(single(&[400, 200, 0]).standing(2, standing).converged(Round::Exact), [300, 300, 0]);
    }
    assert!(rests(&single(&[400, 0]).standing(0, Standing::Recovering), Round::Exact));
}

#[test]
fn a_disk_at_99_percent_is_never_a_destination() {
    assert!(rests(&single(&[1000, 990]), Round::Exact));
    assert_eq!(single(&[500, 980]).mark(1, Direction::Destination).converged(Round::Exact), [490, 990]);
}

#[test]
fn the_target_is_weighted_by_capacity() {
    assert_eq!(Pool::new(&[1000, 3000]).hold(&[0], 800).converged(Round::Exact), [200, 600]);
}

#[test]
fn other_files_count_as_usage() {
    assert_eq!(single(&[300, 300]).foreign(0, 200).converged(Round::Exact), [200, 400]);
    let crowded = single(&[100, 100]).foreign(0, 800);
    assert_eq!(crowded.plan(Round::Exact).limit, Some(Uneven::Immovable { disk: DiskId(0) }));
    assert_eq!(crowded.converged(Round::Exact), [0, 200]);
}

#[test]
fn other_files_are_given_as_the_reason_however_full_the_pool_is_unless_it_is_empty() {
    let limit = |pool: Pool| pool.foreign(0, 200).plan(IDLE).limit;
    assert_eq!(limit(Pool::new(&[1000; 2])), None);
    assert_eq!(limit(Pool::new(&[1000; 2]).hold(&[0, 1], 3)), None);
    for chunks in [20, 100, 199, 201, 700] {
        assert_eq!(limit(Pool::new(&[1000; 2]).hold(&[0, 1], chunks)), Some(Uneven::Immovable { disk: DiskId(0) }));
    }
}

#[test]
fn a_move_that_would_not_narrow_the_gap_is_not_made() {
    assert!(rests(&Pool::new(&[4, 4]).hold(&[0], 2).hold(&[1], 1), Round::Exact));
}

#[test]
fn a_new_disk_gets_its_share_and_nothing_else_moves() {
    let mut pool = Pool::new(&[1000; 4]).write(3, 2, 600);
    assert_eq!(pool.plan(IDLE).bytes_to_copy(&pool.0), 300 * CHUNK);
    assert_eq!((pool.converge(IDLE), pool.counts()), (300, vec![300; 4]));
    let partners: BTreeSet<_> = pool.layout().into_keys().filter(|disks| disks[1] == 3).collect();
    assert_eq!(partners.len(), 3, "its repair should have every source");
}

#[test]
fn groups_that_forbid_equal_usage_get_the_best_layout_and_a_reason() {
    let mut pool = Pool::new(&[1000; 4]).groups(&[0, 1, 1, 1]).hold(&[0, 1], 600);
    assert!(matches!(pool.plan(Round::Exact).limit, Some(Uneven::Groups { disk }) if disk != DiskId(0)));
    assert_eq!((pool.converge(Round::Exact), pool.counts()), (400, vec![600, 200, 200, 200]));
    assert!(rests(&pool.hold(&[0, 1], 6), IDLE), "an average out of reach should not start rounds");
}

#[test]
fn levelling_goes_through_a_third_disk_where_groups_bar_the_way() {
    // All that disk 0 holds has a copy in the group of disk 2 already.
    let pool = Pool::new(&[100; 5]).groups(&[0, 1, 1, 2, 3]).hold(&[0, 1], 4).hold(&[0, 2], 2).hold(&[3, 4], 4);
    assert_eq!(pool.converged(Round::Exact), [4; 5]);
}

#[test]
fn a_source_drains_evenly_in_any_round() {
    let pool = single(&[100, 400, 400]).mark(0, Direction::Source);
    assert_eq!(pool.plan(Round::None).limit, Some(Uneven::Marked { disk: DiskId(0) }));
    assert_eq!(pool.clone().converged(Round::None), [0, 450, 450]);
    assert_eq!(pool.converged(Round::Exact), [0, 450, 450]);
}

#[test]
fn a_destination_pulls_from_all_others() {
    assert_eq!(single(&[300, 300, 790]).mark(2, Direction::Destination).converged(Round::None), [200, 200, 990]);
}

#[test]
fn a_source_and_a_destination_pair_only_with_each_other() {
    let pool = single(&[100, 50, 400]).mark(0, Direction::Source).mark(2, Direction::Destination);
    assert_eq!(pool.converged(Round::Exact), [0, 50, 500]);
}

#[test]
fn the_widest_gap_goes_first() {
    let pool = single(&[500, 800, 300, 0]);
    let first = &pool.plan(Round::Exact).transfers[0];
    assert_eq!((first.class, &first.to), (1, &set(&[3])));
}
