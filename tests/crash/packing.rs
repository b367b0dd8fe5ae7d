//! How much room rows take in a store.

use crate::sim::{Machine, Part};
use crate::support::{Check, Rig};
use keelfs::ids::Ino;
use keelfs::io::BLOCK;
use keelfs::meta::XATTRS;

#[test]
fn a_run_of_new_rows_fills_its_pages_wherever_it_lies() -> Check {
    let machine = Machine::default();
    let rig = Rig::create(&machine, 1, 1)?;
    let (meta, value) = (&rig.pool.meta, [0xa5; 100]);
    let key = |number: u64| (Ino(number), b"user.a"[..].into());
    XATTRS.put_slice(&mut meta.begin(), key(9000), b"after the run");
    rig.run(meta.checkpoint())?;
    (1000..3000).for_each(|number| XATTRS.put_slice(&mut meta.begin(), key(number), &value));
    (1000..3000).step_by(10).for_each(|number| XATTRS.delete(&mut meta.begin(), key(number)));
    XATTRS.put_slice(&mut meta.begin(), key(9000), b"replaced");
    rig.run(meta.checkpoint())?;

    let rows = rig.run(XATTRS.scan(meta).all())?;
    assert!(rows.iter().map(|((ino, _), _)| ino.0).eq((1000..3000).filter(|number| number % 10 > 0).chain([9000])));
    assert_eq!(rows[1800].1, "replaced");
    let mut pages = 0;
    machine.state().mangle(0, Part::Store, |bytes| {
        pages += bytes.chunks(BLOCK).filter(|page| page.windows(value.len()).any(|bytes| bytes == value)).count();
    });
    // Full pages hold 33 rows each, and ones that were split 17.
    assert!(pages < 1800 / 27, "the rows take {pages} pages");
    Ok(())
}
