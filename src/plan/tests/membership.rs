use super::*;

fn disks(groups: &[u16]) -> Vec<DiskView> {
    Pool::new(&vec![100; groups.len()]).groups(groups).0.disks
}

/// Subclusters of four, in two groups.
fn arranged(count: usize) -> Vec<DiskView> {
    Pool::new(&vec![100; count]).groups(&[0, 1]).subclusters(4).0.disks
}

fn subclusters(disks: &[DiskView]) -> Vec<u16> {
    disks.iter().map(|disk| disk.subcluster.0).collect()
}

#[test]
fn disks_fill_subclusters_in_order_and_size_zero_is_flat() {
    let mut disks = disks(&[0, 1, 2, 0, 1, 2, 0]);
    arrange(&mut disks, 3, 3).unwrap();
    assert_eq!(subclusters(&disks), [0, 0, 0, 1, 1, 1, 2]);
    arrange(&mut disks, 0, 3).unwrap();
    assert_eq!(subclusters(&disks), [0; 7]);
}

#[test]
fn disks_listed_group_by_group_are_mixed() {
    let mut even = disks(&[0, 0, 0, 0, 1, 1, 1, 1]);
    arrange(&mut even, 4, 2).unwrap();
    assert_eq!(subclusters(&even), [0, 0, 1, 1, 0, 0, 1, 1]);
    let mut scarce = disks(&[0, 0, 0, 0, 0, 0, 1, 1]);
    arrange(&mut scarce, 4, 2).unwrap();
    assert_ne!(scarce[6].subcluster, scarce[7].subcluster);
}

#[test]
fn a_size_or_grouping_that_cannot_hold_the_copies_is_refused() {
    assert_eq!(arrange(&mut disks(&[0, 1, 0]), 0, 3), Err(LayoutError::TooFewGroups { groups: 2, copies: 3 }));
    assert_eq!(arrange(&mut disks(&[0, 1, 2]), 2, 3), Err(LayoutError::SubclusterTooSmall { size: 2, copies: 3 }));
    let mut lopsided = disks(&[0, 1, 0, 0]);
    let refusal = LayoutError::SubclusterLacksGroups { subcluster: SubclusterId(1), groups: 1, copies: 2 };
    assert_eq!(arrange(&mut lopsided, 2, 2), Err(refusal));
    assert_eq!(subclusters(&lopsided), [0; 4]);
}

#[test]
fn newcomers_fill_vacancies_then_the_partial_subcluster_then_a_new_one() {
    let mut disks = arranged(11);
    disks.remove(1);
    let mut vacancies = vec![SubclusterId(0)];
    admit(&mut disks, 4, &mut vacancies, 4, 2).unwrap();
    assert_eq!((subclusters(&disks[6..]), vacancies), (vec![0, 2, 1, 2], vec![]));
}

#[test]
fn a_newcomer_takes_the_vacancy_that_lacks_its_group() {
    let mut disks = arranged(9);
    disks.retain(|disk| ![1, 4].contains(&disk.id.0));
    let mut vacancies = vec![SubclusterId(0), SubclusterId(1)];
    admit(&mut disks, 1, &mut vacancies, 4, 2).unwrap();
    assert_eq!((disks[6].subcluster, vacancies), (SubclusterId(1), vec![SubclusterId(0)]));
}

#[test]
fn a_replacement_takes_the_old_slot_and_dissolves_nothing() {
    let (mut disks, mut vacancies) = (arranged(9), Vec::new());
    disks[8].replaces = Some(DiskId(2));
    admit(&mut disks, 1, &mut vacancies, 4, 2).unwrap();
    assert_eq!(disks[8].subcluster, SubclusterId(0));
    assert_eq!((release(&disks, &[DiskId(2)], &mut vacancies, 4, 2), vacancies), (Ok(vec![]), vec![]));
}

#[test]
fn removing_a_healthy_disk_dissolves_its_subcluster_unless_it_is_the_last() {
    assert_eq!(release(&arranged(8), &[DiskId(5)], &mut Vec::new(), 4, 2), Ok(vec![SubclusterId(1)]));
    assert_eq!(release(&arranged(4), &[DiskId(1)], &mut Vec::new(), 4, 2), Ok(vec![]));
}

#[test]
fn removing_a_dead_disk_leaves_a_vacancy_that_never_counts_as_partial() {
    let (mut disks, mut vacancies) = (arranged(12), Vec::new());
    disks[0].standing = Standing::Lost;
    assert_eq!(release(&disks, &[DiskId(0)], &mut vacancies, 4, 2), Ok(vec![]));
    assert_eq!(vacancies, [SubclusterId(0)]);
    assert_eq!(release(&disks[1..], &[DiskId(11)], &mut vacancies, 4, 2), Ok(vec![SubclusterId(2)]));
}

#[test]
fn a_change_that_would_make_two_partial_subclusters_is_refused() {
    let refusal = Err(LayoutError::TwoPartial { first: SubclusterId(0), second: SubclusterId(2) });
    assert_eq!(release(&arranged(10), &[DiskId(0)], &mut Vec::new(), 4, 2), refusal);
    assert_eq!(release(&arranged(12), &set(&[0, 8]), &mut Vec::new(), 4, 2), refusal);
    assert_eq!(release(&arranged(10), &set(&[0, 1, 2, 3]), &mut Vec::new(), 4, 2), Ok(vec![SubclusterId(0)]));
}

#[test]
fn a_removal_that_would_leave_too_few_groups_is_refused() {
    let refusal = Err(LayoutError::TooFewGroups { groups: 1, copies: 2 });
    assert_eq!(release(&disks(&[0, 1, 1]), &[DiskId(0)], &mut Vec::new(), 0, 2), refusal);
}
