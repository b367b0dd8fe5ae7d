//! Data is never hostage: `check`, `extract` and `status --if-lost`.

use crate::prelude::*;

#[test]
fn check_changes_nothing_unless_asked_to_repair() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        Sample::write(&pool.path, 2);
        let chunks = pool.locate("big").chunks;
        pool.assert_sound();
        rot_block(&chunks[1], 0, 3);
        let before = fingerprint(&pool.disks);
        let found: Verdict = pool.offline("check --json").outcome().report();
        assert_eq!((found.blocks_bad, found.mended, found.damaged_files.count), (1, false, 0));
        assert_eq!(fingerprint(&pool.disks), before);

        assert!(pool.offline("check --repair").json::<Verdict>().mended);
        assert_eq!(pool.offline("check").json::<Verdict>().blocks_bad, 0);
        (0..2).for_each(|copy| rot_block(&chunks[2], copy, 0));
        pool.offline("check --repair").refused("big");
    });
}

#[test]
fn extract_copies_the_whole_tree_from_half_a_crashed_mirror() {
    with_fuse(|rig| {
        let (mut pool, original, out) = (rig.pool(2, ""), rig.dir("original"), rig.root.join("out"));
        Sample::write(&original, 2);
        bash(&original, "ln big hard; ln -s big soft; chmod 640 odd; truncate -s 5M sparse; cp -a . ../pool").ok();
        bash(&pool.path, "sync * sub/* .").ok();
        pool.kill();
        unplug(&pool.disks[1]);
        let before = fingerprint(&pool.disks);
        let extraction: Extraction = pool.offline("extract").arg(&out).json();
        assert_eq!((extraction.incomplete.count, extraction.by_inode), (0, false));
        assert_eq!(
            bash(&rig.root, "rsync -rlptH --omit-dir-times --omit-link-times -cin --delete original/ out").ok(),
            ""
        );
        assert_eq!(fingerprint(&pool.disks), before);
    });
}

#[test]
fn if_lost_foretells_what_extract_finds_incomplete() {
    with_fuse(|rig| {
        let (mut pool, out) = (rig.pool(3, "--copies 1"), rig.root.join("out"));
        let mut expected = Sample::write(&pool.path, 4).big().to_vec();
        let doomed = pool.disks[2].clone();
        for chunk in pool.locate("big").chunks.iter().filter(|chunk| holders(chunk).contains(&doomed)) {
            expected[chunk.offset as usize..][..CHUNK].fill(0);
        }
        let loss: Loss = pool.run("status").arg("--if-lost").arg(&doomed).json();
        assert!(lists(&loss.files, "big") && !lists(&loss.files, "tiny"), "{loss:#?}");
        assert_eq!((loss.chunks_lost, loss.metadata_replicas_left), (pool.member(&doomed).unwrap().chunks, 2));

        pool.unmount();
        unplug(&doomed);
        let extraction: Extraction = pool.offline("extract --json").arg(&out).outcome().report();
        assert!(lists(&extraction.incomplete, "big"));
        assert_eq!(extraction.incomplete.count, loss.files.count);
        assert_holds(&out.join("big"), &expected);
    });
}

#[test]
fn with_two_copies_a_lost_disk_costs_only_a_repair() {
    with_fuse(|rig| {
        let pool = rig.pool(3, "");
        Sample::write(&pool.path, 2);
        let loss: Loss = pool.run("status").arg("--if-lost").arg(&pool.source).json();
        assert!(loss.chunks_lost == 0 && loss.files.count == 0 && loss.bytes_to_repair > 0, "{loss:#?}");
    });
}

#[test]
fn extract_reassembles_by_inode_when_all_metadata_is_gone() {
    with_fuse(|rig| {
        let (mut pool, out) = (rig.pool(3, "--copies 1"), rig.root.join("out"));
        let sample = Sample::write(&pool.path, 4);
        let inode = fs::metadata(pool.join("big")).unwrap().ino();
        pool.unmount();
        bash(&rig.root, "rm d?/.keelfs/{meta.redb,log.?}").ok();
        pool.mounting("").refused("extract");
        assert!(pool.offline("extract --json").arg(&out).outcome().report::<Extraction>().by_inode);
        assert_holds(&out.join(inode.to_string()), sample.big());
    });
}

#[test]
fn extract_goes_on_past_what_the_destination_cannot_hold_and_names_it() {
    with_fuse(|rig| {
        let (mut pool, small) = (rig.pool(2, ""), rig.dir("small"));
        let inode = |name| fs::metadata(pool.join(name)).unwrap().ino().to_string();
        bash(&pool.path, "head -c 6M /dev/urandom > large; ln large link; echo x | dd of=far bs=1M seek=99").ok();
        let sample = Sample::write(&pool.path, 1);
        let [large, far, big] = ["large", "far", "big"].map(inode);
        pool.unmount();
        cmd!("mount", "-t", "tmpfs", "-o", "size=4m", "small", small).ok();
        let extract = |into: &Path| -> Extraction {
            let mut limited = cmd!("prlimit", "--fsize=50000000", KEELFS, "extract", "--json", pool.source, into);
            limited.outcome().failed().report()
        };
        let skipped = |report: &Extraction| -> BTreeSet<_> {
            report.skipped.paths.iter().map(|path| path.as_str()[1..].to_owned()).collect()
        };

        let tree = extract(&small.join("tree"));
        assert_eq!(skipped(&tree), ["large", "link", "far"].map(String::from).into());
        assert!(["No space left", "too large"].iter().all(|cause| tree.notes.concat().contains(cause)), "{tree:#?}");
        assert!(!small.join("tree/large").exists() && tree.bytes < 2 * MIB as u64);
        sample.verify(&small.join("tree"));

        bash(&rig.root, "rm -r small/tree d?/.keelfs/{meta.redb,log.?}").ok();
        assert_eq!(skipped(&extract(&small.join("inodes"))), [large, far].into());
        assert_holds(&small.join("inodes").join(big), sample.big());
    });
}
