use super::*;
use std::time::Duration;

/// Subclusters of four disks in two groups, with two copies written to the first `written` disks.
fn pool(disks: usize, written: usize, chunks: u64) -> Pool {
    Pool::new(&vec![1000; disks]).groups(&[0, 1]).subclusters(4).write(written, 2, chunks)
}

fn dissolving(mut pool: Pool, disk: usize) -> Pool {
    pool.0.dissolving = vec![pool.0.disks[disk].subcluster];
    pool.standing(disk, Standing::Leaving)
}

#[test]
fn a_donor_is_left_level_with_no_corrective_pass() {
    let mut pool = pool(12, 8, 1200);
    let transfers = pool.plan(IDLE).transfers;
    assert!(transfers.iter().all(|transfer| transfer.to.iter().all(|disk| disk.0 >= 8)));
    assert_eq!((pool.carry_out(&transfers), pool.counts()), (800, vec![200; 12]));
    assert_eq!(pool.layout().keys().filter(|disks| disks[0] >= 8).count(), 4, "every pair should be in use");
}

#[test]
fn subclusters_act_on_any_gap_and_come_to_rest() {
    let mut pool = pool(8, 8, 800).hold(&[0, 1], 5);
    assert_eq!(pool.converge(IDLE), 4);
}

#[test]
fn the_floors_hold_between_subclusters_too() {
    assert_eq!(pool(8, 4, 40).converge(IDLE), 0);
    assert_eq!(pool(8, 4, 40).converged(Round::Exact), [10; 8]);
}

#[test]
fn a_subcluster_is_weighed_by_the_capacity_that_its_groups_can_use() {
    let pool = Pool::new(&[1000, 1000, 1000, 9000]).subclusters(2).hold(&[0, 1], 800);
    assert_eq!(pool.converged(Round::Exact), [400; 4]);
}

#[test]
fn repair_stays_inside_the_subcluster_and_a_vacancy_sheds_nothing() {
    let mut pool = pool(8, 8, 800).standing(0, Standing::Lost);
    assert_eq!(pool.converge(Round::Exact), 200);
    assert_eq!(pool.counts(), [0, 200, 400, 200, 200, 200, 200, 200]);
    assert_eq!(pool.plan(IDLE).limit, Some(Uneven::Vacancy { subcluster: SubclusterId(0) }));
}

#[test]
fn a_subcluster_with_a_vacancy_sheds_chunks_to_relieve_a_full_disk() {
    let pool = pool(8, 8, 0).hold(&[2, 1], 495).hold(&[2, 3], 500).standing(0, Standing::Lost);
    assert!(pool.converged(IDLE)[2] < 990);
}

#[test]
fn repair_leaves_the_subcluster_where_it_must_and_the_other_copy_follows() {
    let mut pool = Pool::new(&[1000; 4]).subclusters(2).hold(&[0, 1], 50).standing(0, Standing::Lost);
    assert_eq!(pool.converge(Round::None), 50);
    assert_eq!((pool.converge(IDLE), pool.counts()), (50, vec![0, 0, 50, 50]));
}

#[test]
fn a_newcomer_takes_only_its_share_of_the_finished_subcluster() {
    let mut pool = pool(5, 4, 800);
    assert_eq!((pool.converge(Round::Exact), pool.counts()[4]), (200, 200));
    assert_eq!(pool.plan(IDLE).limit, Some(Uneven::Forming { subcluster: SubclusterId(1) }));
}

#[test]
fn a_dissolving_subclusters_chunks_go_whole_to_their_final_place() {
    let mut pool = dissolving(pool(12, 12, 1200), 11);
    assert_eq!(pool.converge(Round::Exact), 400);
    assert_eq!(pool.counts()[..8], [250; 8]);
    assert!(!pool.spans_subclusters());
    assert_eq!(pool.plan(IDLE).limit, Some(Uneven::Dissolving { subcluster: SubclusterId(2) }));
}

#[test]
fn a_sibling_takes_what_no_other_subcluster_has_room_for() {
    let pool = dissolving(pool(8, 8, 0).hold(&[0, 1], 1000).hold(&[2, 3], 1000).hold(&[6, 7], 50), 7);
    assert_eq!(pool.converged(Round::None)[4..], [0, 50, 50, 0]);
}

#[test]
fn a_converted_pool_is_gathered_in_any_round() {
    let mut pool = Pool::new(&[1000; 8]).write(8, 2, 800).subclusters(4);
    let spanning: u64 = pool.layout().iter().filter(|(disks, _)| disks[0] / 4 != disks[1] / 4).map(|(_, n)| n).sum();
    assert!(pool.plan(Round::None).transfers.is_empty());
    assert!(pool.plan(IDLE).transfers.iter().all(|transfer| transfer.urgency == Urgency::Rebalance));
    let moves = pool.converge(Round::Exact);
    assert!(moves <= spanning * 102 / 100, "{moves} moves for {spanning} chunks");
    assert!(!pool.spans_subclusters() && skew(&pool.counts()) <= 1);
}

#[test]
fn a_pool_converted_with_a_partial_subcluster_gives_it_only_its_share() {
    let counts = Pool::new(&[1000; 11]).write(11, 2, 3000).subclusters(6).converged(Round::Exact);
    assert!(counts[6..].iter().all(|count| count.abs_diff(500) <= 10), "{counts:?}");
}

#[test]
fn a_source_whose_siblings_cannot_help_drains_to_another_subcluster() {
    let pool = Pool::new(&[1000; 4]).subclusters(2).hold(&[0, 1], 50).mark(0, Direction::Source);
    assert_eq!(pool.converged(Round::Exact), [0, 0, 50, 50]);
}

fn crossing(gap_in_chunks: u64, to: &[u16], urgency: Urgency) -> Option<Crossing> {
    let pool = Pool::new(&[10_000; 4]).subclusters(2).hold(&[0], 1000 + 2 * gap_in_chunks).hold(&[2], 1000);
    Crossing::of(&pool.0, &Transfer { class: 0, to: set(to), amount: Tally::default(), urgency }, 1.0)
}

#[test]
fn only_a_rebalance_between_subclusters_is_paced() {
    assert_eq!(crossing(50, &[1], Urgency::Rebalance), None);
    assert_eq!(crossing(50, &[2], Urgency::Removal), None);
    let crossing = crossing(50, &[2], Urgency::Rebalance).unwrap();
    assert_eq!((crossing.from, crossing.to), (SubclusterId(0), SubclusterId(1)));
}

#[test]
fn pairs_over_one_and_a_half_times_the_acceptable_difference_are_far() {
    assert_eq!([149, 151].map(|gap| crossing(gap, &[2], Urgency::Rebalance).unwrap().far), [false, true]);
}

#[test]
fn below_the_acceptable_difference_the_pace_slows_with_the_gap() {
    let rest = |gap| crossing(gap, &[2], Urgency::Rebalance).unwrap().rest + Duration::from_micros(1);
    assert_eq!([101, 50, 20, 1, 0].map(|gap| rest(gap).as_millis()), [0, 2000, 5000, 10_000, 10_000]);
}
