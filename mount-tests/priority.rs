//! Background moves reach the block device in the idle class.

use crate::prelude::*;
use crate::rig::trace::Trace;

fn moves_reach_the_device_at_idle_priority(rig: &Rig, io: IoMode) {
    let disks = rig.disks(3, Kind::Ext4, 192);
    let mut pool = rig.create(&disks[..2], "--copies 1 --chunk-size 1M");
    pool.mount("");
    Sample::write(&pool.path, 96);
    pool.remount(&format!("-o io={io}"));
    let trace = Trace::start(rig, &disks);
    pool.disk("add --wait", &disks[2]).ok();
    let (requests, moved) = (trace.finish(), pool.status().moved);
    assert!(moved > 20 << 20, "{moved}");
    // The rest is the pool's metadata, a new replica included.
    assert!(requests.iter().all(|requested| requested.idle >= moved * 9 / 10), "{requests:?} for {moved}");
}

#[test]
fn moves_are_idle_on_io_uring() {
    with_root(|rig| moves_reach_the_device_at_idle_priority(rig, IoMode::Uring));
}

#[test]
fn moves_are_idle_on_plain_calls() {
    with_root(|rig| moves_reach_the_device_at_idle_priority(rig, IoMode::Sync));
}
