//! A disk that is put back from an older image of itself is noticed, and never wins.

use crate::events::has_event;
use crate::prelude::*;
use keelfs::events::Level;

/// An unmounted pool, what it holds, and an image of its second disk from before most of that was written.
fn pool_and_older_image(rig: &Rig) -> (Pool, Sample, PathBuf) {
    let (mut pool, image) = (rig.pool(2, ""), rig.root.join("image"));
    Sample::write(&pool.path, 1);
    pool.unmount();
    cmd!("cp", "-a", pool.disks[1], image).ok();
    pool.mount("");
    let sample = Sample::write(&pool.path, 4);
    pool.unmount();
    (pool, sample, image)
}

fn put_back(image: &Path, disk: &Path) {
    fs::remove_dir_all(disk).and_then(|()| fs::rename(image, disk)).unwrap();
}

#[test]
fn it_is_caught_up() {
    with_fuse(|rig| {
        let (mut pool, sample, image) = pool_and_older_image(rig);
        put_back(&image, &pool.disks[1]);
        pool.mount("");
        pool.wait_for_work();
        assert!(has_event(&pool, Level::Warning, "older image"));
        pool.unmount();
        unplug(&pool.disks[0]);
        pool.source = pool.disks[1].clone();
        pool.mount("-o ro,degraded");
        sample.verify(&pool.path);
    });
}

#[test]
fn mounting_it_alone_costs_the_good_disk_nothing() {
    with_fuse(|rig| {
        let (mut pool, sample, image) = pool_and_older_image(rig);
        put_back(&image, &pool.disks[1]);
        unplug(&pool.disks[0]);
        pool.source = pool.disks[1].clone();
        pool.mount("-o degraded");
        pool.unmount();
        plug(&pool.disks[0]);
        pool.mounting("").refused(pool.disks[0].to_str().unwrap());
        unplug(&pool.disks[1]);
        pool.source = pool.disks[0].clone();
        pool.mount("-o degraded");
        sample.verify(&pool.path);
    });
}
