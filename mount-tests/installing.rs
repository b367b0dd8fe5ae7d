//! `make install`, and what it puts in place.

use crate::prelude::*;

/// Installs the program under test, with `variable` set to `place`.
fn make_install(variable: &str, place: &Path) -> std::process::Command {
    let variables = [format!("{variable}={}", place.display()), format!("INSTALLED_PROGRAM={KEELFS}")];
    cmd!("make", "-C", env!("CARGO_MANIFEST_DIR"), "install", variables[0], variables[1])
}

#[test]
fn with_its_helper_umount_waits_for_the_daemon() {
    with_root(|rig| {
        let (pool, prefix) = (rig.create(&rig.dirs(2), CAPPED), rig.dir("prefix"));
        make_install("PREFIX", &prefix).ok();
        let script = r#"
            mount --bind prefix/sbin /sbin
            mount -t keelfs -o helper=keelfs "$0" pool
            daemon=$(pgrep -x keelfs)
            kill -STOP "$daemon"
            umount -c "$PWD/pool" &
            sleep 1
            kill -0 $!
            kill -CONT "$daemon"
            wait $!
            mount -t keelfs -o helper=keelfs "$0" pool
            cd pool
            umount --lazy "$PWD""#;
        bash(&rig.root, script).arg(&pool.source).ok();
        assert!(!is_mounted(&pool.path));
    });
}

#[test]
fn after_make_installing_needs_no_cargo() {
    // sudo's PATH has no cargo. This one finds nothing to do, as when only a test has changed.
    let script = r#"
        mkdir -p bin src target/release
        cp -r "$0/Makefile" "$0/packaging" .
        ln -s /bin/true bin/cargo
        touch -d yesterday target/release/keelfs
        touch Cargo.toml Cargo.lock src/tests.rs
        PATH=$PWD/bin:$PATH make --silent
        make --dry-run install"#;
    let steps = bash(tempfile::tempdir().unwrap().path(), script).arg(env!("CARGO_MANIFEST_DIR")).ok();
    assert!(steps.contains("mount.keelfs") && !steps.contains("cargo build"), "{steps}");
}

#[test]
fn make_install_brings_the_helper_the_unit_and_the_manual() {
    let staging = tempfile::tempdir().unwrap();
    make_install("DESTDIR", staging.path()).arg("PREFIX=/usr").ok();
    let installed = bash(staging.path(), "find . ! -type d").ok();
    for part in ["usr/bin/keelfs", "sbin/mount.keelfs", "keelfs@.service", "man1/keelfs.1", "bash-completion"] {
        assert!(installed.contains(part), "no {part} in {installed}");
    }
}
