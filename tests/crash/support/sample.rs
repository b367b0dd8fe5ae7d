//! Files with every kind of body. The format's fixture holds them, so they must not change.

use super::{CHUNK, Check, Rig, pattern};

pub fn sample_files() -> Vec<(&'static str, Vec<u8>)> {
    let sizes = [("empty", 0), ("inline", 700), ("packed", 5000), ("neighbour", 9000), ("chunked", 2 * CHUNK + 777)];
    (1..).zip(sizes).map(|(tag, (name, len))| (name, pattern(tag, len))).collect()
}

pub fn store_sample(rig: &Rig) -> Check {
    for (name, bytes) in sample_files() {
        rig.make_file(name, &bytes)?;
    }
    Ok(rig.run(rig.pool.files.publisher.sync_all())?)
}
