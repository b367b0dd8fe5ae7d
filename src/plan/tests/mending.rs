use super::*;
use Standing::{Away, Failing, Leaving, Lost, Recovering};

fn urgencies(pool: &Pool, round: Round) -> Vec<Urgency> {
    let mut urgencies: Vec<_> = pool.plan(round).transfers.iter().map(|transfer| transfer.urgency).collect();
    urgencies.dedup();
    urgencies
}

fn mended(mut pool: Pool) -> Vec<(Vec<u16>, u64)> {
    pool.converge(Round::None);
    pool.layout().into_iter().collect()
}

fn causes(pool: &Pool) -> Vec<Cause> {
    pool.plan(Round::None).obstacles.iter().map(|obstacle| obstacle.cause).collect()
}

fn with_all_kinds_of_work(last_disk: u64) -> Pool {
    let pool = Pool::new(&[1000; 8]).hold(&[7], last_disk).hold(&[2, 3], 9).hold(&[0, 4, 5], 9).hold(&[0, 1, 4], 9);
    pool.standing(0, Lost).standing(1, Lost).standing(2, Leaving)
}

#[test]
fn repair_of_the_fewest_copies_comes_before_removal_and_removal_before_rebalance() {
    let repair = |copies_left| Urgency::Repair { copies_left };
    let order = [repair(1), repair(2), Urgency::Removal, Urgency::Rebalance];
    assert_eq!(urgencies(&with_all_kinds_of_work(900), Round::Exact), order);
}

#[test]
fn rebalance_goes_first_when_a_disk_has_one_percent_free() {
    assert_eq!(
        urgencies(&with_all_kinds_of_work(990), IDLE)[..2],
        [Urgency::Rebalance, Urgency::Repair { copies_left: 1 }]
    );
}

#[test]
fn repair_and_removal_leave_the_disks_level_without_a_round() {
    for standing in [Lost, Failing, Leaving] {
        let mut pool = Pool::new(&[1000; 5]).write(5, 2, 1000).standing(4, standing);
        assert_eq!((pool.converge(Round::None), pool.counts()), (400, vec![500, 500, 500, 500, 0]));
    }
}

#[test]
fn a_disk_absent_from_the_inventory_is_lost() {
    let transfers = Pool::new(&[100; 2]).hold(&[0, 9], 5).plan(Round::None).transfers;
    let amount = Tally { chunks: 5, bytes: 5 * CHUNK };
    assert_eq!(
        transfers,
        [Transfer { class: 0, to: set(&[0, 1]), amount, urgency: Urgency::Repair { copies_left: 1 } }]
    );
}

#[test]
fn a_recovering_disk_takes_repairs() {
    assert_eq!(
        mended(Pool::new(&[100; 3]).hold(&[0, 1], 5).standing(1, Lost).standing(2, Recovering)),
        [(vec![0, 2], 5)]
    );
}

#[test]
fn a_copy_that_is_away_counts_and_is_kept() {
    let pool = Pool::new(&[100; 3]).hold(&[0, 1], 5).standing(0, Away);
    assert_eq!(pool.plan(Round::None), Plan { used_after: vec![5 * CHUNK, 5 * CHUNK, 0], ..Plan::default() });
    assert_eq!(mended(pool.standing(1, Leaving)), [(vec![0, 2], 5)]);
}

#[test]
fn a_copy_that_is_away_never_displaces_the_one_at_hand() {
    assert_eq!(mended(Pool::new(&[100; 2]).hold_wanting(&[0, 1], 1, 5).standing(0, Away)), [(vec![0, 1], 5)]);
    let leaving = Pool::new(&[100; 3]).hold_wanting(&[0, 1], 1, 5).standing(0, Away).standing(1, Leaving);
    assert_eq!(mended(leaving), [(vec![0, 2], 5)]);
}

#[test]
fn a_failing_disk_is_read_where_there_is_no_other() {
    let pool = Pool::new(&[100; 2]).hold(&[0], 5).standing(0, Failing);
    assert_eq!(urgencies(&pool, Round::None), [Urgency::Repair { copies_left: 0 }]);
    assert_eq!(mended(pool), [(vec![1], 5)]);
}

#[test]
fn a_failing_or_leaving_copy_stays_until_it_is_replaced() {
    for standing in [Failing, Leaving] {
        let pool = Pool::new(&[100; 4]).hold(&[0, 1, 2], 5).standing(1, standing).standing(2, Lost);
        assert_eq!(mended(pool), [(vec![0, 1, 3], 5)]);
    }
}

#[test]
fn chunks_with_no_readable_copy_are_an_obstacle() {
    assert_eq!(
        causes(&Pool::new(&[100; 4]).hold(&[0, 1], 5).standing(0, Lost).standing(1, Away)),
        [Cause::NoCopyAtHand]
    );
}

#[test]
fn a_removal_that_cannot_fit_names_the_shortfall() {
    let pool = Pool::new(&[200, 100]).hold(&[0], 164).standing(0, Leaving);
    assert_eq!(causes(&pool), [Cause::NoRoom { shortfall: 64 * CHUNK }]);
    assert!(pool.plan(Round::None).obstacles[0].to_string().contains("1.0 GiB short"));
}

#[test]
fn a_removal_may_fill_the_disks_past_99_percent() {
    let pool = Pool::new(&[1000; 5]).write(5, 2, 1996).standing(4, Leaving);
    assert_eq!(causes(&pool), []);
    assert_eq!(pool.converged(Round::None), [998, 998, 998, 998, 0]);
}

#[test]
fn a_removal_that_leaves_too_few_groups_is_an_obstacle() {
    let pool = Pool::new(&[100; 3]).groups(&[0, 1, 1]).hold(&[0, 1], 5).standing(0, Leaving);
    assert_eq!(causes(&pool), [Cause::TooFewGroups { groups: 1, wanted: 2 }]);
    assert_eq!(mended(pool), [(vec![0, 1], 5)]);
}

#[test]
fn two_copies_in_one_group_are_repaired() {
    let pool = Pool::new(&[100; 3]).groups(&[0, 0, 1]).hold(&[0, 1], 10);
    assert_eq!(urgencies(&pool, Round::None), [Urgency::Repair { copies_left: 1 }]);
    assert_eq!(pool.converged(Round::None), [5, 5, 10]);
}

#[test]
fn fewer_wanted_copies_are_dropped_from_the_fullest_and_nothing_is_copied() {
    let mut pool = Pool::new(&[100; 2]).hold_wanting(&[0, 1], 1, 40).foreign(0, 10);
    assert_eq!((pool.converge(Round::None), pool.counts()), (0, vec![15, 25]));
}

#[test]
fn more_wanted_copies_are_added() {
    assert_eq!(Pool::new(&[100; 3]).hold_wanting(&[0], 2, 40).converged(Round::None), [40, 20, 20]);
}

#[test]
fn a_replacement_copies_straight_from_old_to_new() {
    let pool = Pool::new(&[1000; 4]).hold(&[0, 1], 300).standing(0, Leaving).replacing(3, 0);
    assert_eq!(urgencies(&pool, Round::None), [Urgency::Removal]);
    assert_eq!(mended(pool.clone()), [(vec![1, 3], 300)]);
    assert_eq!(mended(pool.standing(0, Failing)), [(vec![1, 3], 300)]);
}

#[test]
fn a_smaller_replacement_spills_to_the_others() {
    let mut pool = Pool::new(&[1000, 1000, 200]).hold(&[0], 300).hold(&[1], 300).standing(0, Leaving).replacing(2, 0);
    assert_eq!((pool.converge(Round::Exact), pool.counts()), (300, vec![0, 500, 100]));
}
