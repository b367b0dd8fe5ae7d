//! What an operator sees: help, settings, status, metrics and recordings.

use crate::prelude::*;

#[test]
fn every_help_has_an_example() {
    assert!(keelfs("--version").ok().contains(env!("CARGO_PKG_VERSION")));
    let plain = "create mount unmount status pause resume rebalance wait set get locate scrub check extract top metrics \
        record simulate";
    let of_disks = "add remove replace mark offline online group".split(' ').map(|verb| format!("disk {verb}"));
    for command in plain.split(' ').map(String::from).chain(of_disks) {
        let help = keelfs(&command).arg("--help").ok();
        assert!(help.to_lowercase().contains("example"), "{help}");
    }
}

#[test]
fn the_journal_gets_priorities_and_other_readers_get_the_name() {
    let scratch = tempfile::tempdir().unwrap();
    let script = r#"
        touch journal
        export JOURNAL_STREAM=$(stat -c %d:%i journal)
        "$0" status . 2> journal || "$0" status . 2> other || cut -c-11 journal other"#;
    assert_eq!(bash(scratch.path(), script).arg(KEELFS).ok(), "<3>no keelf\nkeelfs: no \n");
}

#[test]
fn settings_are_explained_stored_and_read_as_people_type_them() {
    with_fuse(|rig| {
        let mut pool = rig.pool(2, "");
        for setting in pool.run("get").json::<Vec<SettingValue>>() {
            // The rig makes its pools with small chunks.
            assert!(
                (setting.value == setting.default) != (setting.key == "chunk_size") && !setting.meaning.is_empty(),
                "{setting:?}"
            );
        }
        let shown_after = |size| {
            pool.run("set").arg(format!("cache.write={size}")).ok();
            pool.get("cache.write")
        };
        assert_eq!(shown_after("4G"), shown_after("4GiB"));
        assert!(shown_after("4 gb").starts_with(['3', '4']));
        pool.set("repair.grace=90s");
        pool.remount("");
        assert_eq!(keelfs::units::parse_duration(&pool.get("repair.grace")).unwrap().as_secs(), 90);
    });
}

#[test]
fn status_of_sixty_disks_fits_eighty_columns_without_colour() {
    with_fuse(|rig| {
        let pool = rig.pool(60, "");
        let screen = pool.run("status --check").env("COLUMNS", "80").ok();
        assert!(!screen.contains('\x1b') && screen.lines().all(|line| line.chars().count() <= 80), "{screen}");
        assert!(screen.to_lowercase().contains("healthy"), "{screen}");
        assert_eq!(pool.status().disks.len(), 60);
    });
}

#[test]
fn top_draws_each_disk_and_quits() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        let top = format!("stty cols 120 rows 30; {KEELFS} top {}", pool.path.display());
        let screen = bash(&rig.root, r#"(sleep 3; echo q) | script -qec "$0" /dev/null"#).arg(top).ok();
        assert!(screen.contains("d0") && screen.contains("d1"), "{screen}");
    });
}

#[test]
fn metrics_are_prometheus_text_and_no_port_is_open() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        let before = pool.run("metrics").ok();
        Sample::write(&pool.path, 1);
        let (metrics, mut series) = (pool.run("metrics").ok(), BTreeSet::new());
        for line in metrics.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (name, value) = line.rsplit_once(' ').unwrap();
            assert!(name.starts_with("keelfs_") && value.parse::<f64>().is_ok() && series.insert(name), "{line}");
        }
        assert!(metrics != before && metrics.contains("# TYPE keelfs_") && metrics.contains("/d1"), "{metrics}");
        for protocol in ["tcp", "udp"] {
            assert_eq!(fs::read_to_string(pool.process().join("net").join(protocol)).unwrap().lines().count(), 1);
        }
    });
}

#[test]
fn an_idle_pool_touches_no_disk() {
    with_root(|rig| {
        let disks = rig.disks(2, Kind::Ext4, 128);
        let pool = rig.pool_on(&disks, SMALL_CHUNKS);
        Sample::write(&pool.path, 1);
        let traffic = || {
            cmd!("sync", "--file-system", disks[0].path, disks[1].path).ok();
            disks.iter().map(Disk::traffic).collect::<Vec<_>>()
        };
        wait_until("the disks rest for longer than any periodic flush", || {
            let before = traffic();
            sleep(7.0);
            pool.status();
            traffic() == before
        });
    });
}

#[test]
fn record_samples_the_pool_while_a_command_runs() {
    with_fuse(|rig| {
        let (pool, page) = (rig.pool(2, ""), rig.root.join("page.html"));
        Sample::write(&pool.path, 8);
        let script =
            format!("sleep 1; {KEELFS} disk add pool {} {CAPPED} --wait; sleep 1", rig.dir("newcomer").display());
        pool.run("record").current_dir(&rig.root).arg("--out").arg(&page).args(["--", "sh", "-ec", &script]).ok();
        let html = fs::read_to_string(&page).unwrap();
        assert!(html.contains("<svg") && html.contains("newcomer"));
        assert!(!html.contains("src=\"http") && !html.contains("href=\"http"));
        assert!(
            pool.run("record").words("--csv -- sleep 2").ok().lines().filter(|line| line.contains(',')).count() > 2
        );
        pool.run("record").arg("--out").arg(&page).words("-- false").outcome().failed();
    });
}

#[test]
fn a_recorded_command_does_not_print_into_the_recording() {
    with_fuse(|rig| {
        let pool = rig.pool(2, "");
        for (form, start) in [("--json", "{"), ("--csv", "seconds,"), ("--out -", "<!DOCTYPE")] {
            let outcome = pool.run("record").words(form).words("-- echo chatter").outcome();
            assert!(outcome.stdout.starts_with(start) && outcome.stderr == "chatter\n", "{outcome:?}");
        }
        assert_eq!(pool.run("record").words("--out /dev/null -- echo chatter").ok(), "chatter\n");
    });
}

#[test]
fn odd_names_stay_harmless_in_every_report() {
    with_fuse(|rig| {
        let odd = "<i>\x1b[2J\n\"x";
        let mut pool = rig.pool_on(&[rig.dir("plain"), rig.dir(odd)], &format!("{SMALL_CHUNKS} {CAPPED}"));
        write_synced(&pool.join(odd), &bytes(1, CHUNK)).unwrap();
        pool.remount("");
        let chunk = pool.locate(odd).chunks.remove(0);
        (0..2).for_each(|copy| rot_block(&chunk, copy, 0));
        let verdict: Verdict = pool.run("scrub --json").outcome().failed().report();
        assert!(lists(&verdict.damaged_files, odd), "{verdict:?}");

        let page = rig.root.join("page.html");
        pool.run("record").arg("--out").arg(&page).words("-- sleep 1").ok();
        let html = fs::read_to_string(page).unwrap();
        assert!(!html.contains("<i>\\") && !html.contains('\x1b'));
        let mut locate = keelfs("locate");
        locate.arg(pool.join(odd));
        for mut report in [pool.run("status"), pool.run("scrub"), pool.run("metrics"), locate] {
            let text = report.outcome().text();
            assert!(text.contains("x1b") && !text.contains('\x1b') && !text.contains("\n\"x"), "{text:?}");
        }
    });
}
