use super::*;
use crate::plan::simulate::{DiskList, Scenario, SimulateError, run};
use crate::units::GIB;

fn scenario(copies: u8, subcluster_size: u16, chunks: u64, from: u64, to: u64) -> Scenario {
    let plain = Scenario::with_equal_disks(copies, subcluster_size, chunks, from as usize, to as usize);
    Scenario { fill: 10.0, placements: true, ..plain }
}

/// Checks skew and moves against arithmetic, both at once and one disk at a time.
fn assert_meets_targets(copies: u8, size: u16, chunks: u64, from: u64, to: u64) {
    for one_at_a_time in [false, true] {
        let scenario = Scenario { one_at_a_time, ..scenario(copies, size, chunks, from, to) };
        let outcome = run(&scenario).unwrap();
        let (few, many) = (from.min(to) / u64::from(size), from.max(to) / u64::from(size));
        let stepwise = (few + 1..=many).map(|subclusters| 1.0 / subclusters as f64).sum();
        let share = if one_at_a_time { stepwise } else { (many - few) as f64 / many as f64 };
        let allowed = (chunks as f64 * share * 1.02 + (many - few) as f64) * f64::from(copies);
        assert!(outcome.moves as f64 <= allowed, "{} moves, {allowed} allowed: {scenario:?}", outcome.moves);
        for (placements, disks) in [(outcome.before.unwrap(), from), (outcome.after.unwrap(), to)] {
            let mut counts = vec![0; disks as usize];
            for chunk in &placements {
                chunk.iter().for_each(|disk| counts[usize::from(disk.0)] += 1);
                assert_eq!(
                    chunk.iter().map(|disk| disk.0 % u16::from(copies)).collect::<BTreeSet<_>>().len(),
                    usize::from(copies)
                );
                assert!(chunk.iter().all(|disk| disk.0 / size == chunk[0].0 / size), "{scenario:?}");
            }
            assert!(skew(&counts) <= 1 && placements.len() as u64 == chunks, "{counts:?}: {scenario:?}");
        }
    }
}

#[test]
fn the_scenarios_of_m3_end_level_in_nearly_the_fewest_moves() {
    let unchanged = [(2, 6, 64, 12, 12), (3, 9, 1024, 27, 27), (1, 4, 16, 4, 4), (4, 8, 512, 16, 16), (1, 3, 6, 6, 6)];
    let growing = [(3, 6, 128, 6, 18), (3, 9, 128, 9, 36), (4, 8, 128, 8, 24), (2, 8, 128, 8, 24)];
    let larger = [(3, 6, 256, 12, 18), (3, 6, 256, 6, 24), (3, 9, 256, 9, 18)];
    let shrinking = [(3, 6, 128, 24, 18), (3, 9, 1024, 90, 45), (4, 8, 1024, 80, 48)];
    for (copies, size, chunks, from, to) in [&unchanged[..], &growing, &larger, &shrinking].concat() {
        assert_meets_targets(copies, size, chunks, from, to);
    }
}

#[test]
fn random_scenarios_end_level_in_nearly_the_fewest_moves() {
    for mut random in seeds(40) {
        let copies = random.u8(1..=4);
        let size = u16::from(copies) * random.u16(1..=4);
        let [from, to] = [(); 2].map(|()| random.u64(1..=5) * u64::from(size));
        assert_meets_targets(copies, size, random.u64(30..1500), from, to);
    }
}

#[test]
fn with_a_group_for_each_disk_the_skew_is_the_least_that_whole_chunks_allow() {
    for mut random in seeds(30) {
        let (copies, chunks) = (random.u64(1..=4), random.u64(200..2000));
        let size = copies + random.u64(..6);
        let (from, to) = (random.u64(1..=5), random.u64(1..=5));
        let scenario = scenario(copies as u8, size as u16, chunks, from * size, to * size);
        let outcome = run(&Scenario { groups: None, one_at_a_time: random.bool(), ..scenario }).unwrap();
        let least = (chunks.div_ceil(to) * copies).div_ceil(size) - chunks / to * copies / size;
        assert_eq!((outcome.layout_after.skew, outcome.layout_after.chunks_spanning), (least, 0));
    }
}

#[test]
fn subclusters_confine_a_failure() {
    let exposure = |size| run(&scenario(2, size, 4000, 12, 12)).unwrap().layout_after;
    let (flat, confined) = (exposure(0), exposure(4));
    assert_eq!((flat.failure_involves, flat.double_failure_loss), (6, 36.0 / 66.0));
    assert_eq!((confined.failure_involves, confined.double_failure_loss), (2, 12.0 / 66.0));
}

#[test]
fn the_report_lists_each_chunks_disks_as_numbers() {
    let outcome = run(&scenario(2, 0, 4, 2, 4)).unwrap();
    let json = serde_json::to_value(&outcome).unwrap();
    assert_eq!(json["before"], serde_json::json!([[0, 1], [0, 1], [0, 1], [0, 1]]));
    assert_eq!((json["moves"].as_u64(), outcome.least_moves), (Some(4), 4));
}

#[test]
fn any_disk_can_be_removed_or_replaced() {
    let last_disks = |from: &str, to: &str, remove: &[usize], subcluster_size| {
        let outcomes = [false, true].map(|one_at_a_time| {
            let (from, to, remove) = (from.parse().unwrap(), to.parse().unwrap(), remove.to_vec());
            let plain = scenario(2, subcluster_size, 600, 1, 1);
            let outcome = run(&Scenario { from, to, remove, one_at_a_time, groups: None, ..plain }).unwrap();
            let (layout, placements) = (outcome.layout_after, outcome.after.unwrap());
            assert!(layout.skew <= 2 && layout.chunks_spanning == 0, "{layout:?}");
            assert!(placements.iter().flatten().all(|id| layout.disks.iter().any(|disk| disk.id == *id)));
            layout.disks.iter().map(|disk| disk.id.0).collect::<Vec<_>>()
        });
        assert_eq!(outcomes[0], outcomes[1]);
        outcomes[0].clone()
    };
    assert_eq!(last_disks("2x1T,3x2T", "3x2T", &[], 0), [2, 3, 4]);
    assert_eq!(last_disks("4x1T", "3x1T", &[1], 0), [0, 2, 3]);
    assert_eq!(last_disks("4x1T", "3x1T,2T", &[], 0), [0, 1, 2, 4]);
    assert_eq!(last_disks("4x1T", "4x2T", &[], 0), [4, 5, 6, 7]);
    assert_eq!(last_disks("8x1T", "7x1T,2T", &[0], 4), [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(last_disks("6x1T", "3x1T", &[0, 1, 2], 3), [3, 4, 5]);
}

#[test]
fn lists_mix_sizes() {
    assert_eq!("2x1G, 3G".parse::<DiskList>().unwrap().sizes(), [GIB, GIB, 3 * GIB]);
    for text in ["", "x1T", "0x1T", "2x0", "6x", "-1x1T", "1x1T,", "99999999999x1T", "1x9000P"] {
        assert!(text.parse::<DiskList>().is_err(), "{text}");
    }
}

#[test]
fn impossible_scenarios_are_refused() {
    let refusal = |scenario| run(&scenario).unwrap_err();
    let valid = || scenario(2, 0, 100, 4, 2);
    assert!(matches!(refusal(Scenario { chunks: u64::MAX, ..valid() }), SimulateError::OutOfRange { .. }));
    assert!(matches!(refusal(Scenario { copies: 0, ..valid() }), SimulateError::OutOfRange { .. }));
    assert!(matches!(refusal(Scenario { copies: 3, ..valid() }), SimulateError::Layout(_)));
    assert!(matches!(refusal(Scenario { fill: 80.0, ..valid() }), SimulateError::Stuck(_)));
    assert_eq!(refusal(Scenario { fill: f64::NAN, ..valid() }), SimulateError::Fill);
    assert_eq!(refusal(Scenario { remove: vec![4], ..valid() }), SimulateError::NoSuchDisk(4, 3));
    assert_eq!(refusal(Scenario { chunks: 1, fill: 90.0, ..valid() }), SimulateError::DoesNotFit);
}
