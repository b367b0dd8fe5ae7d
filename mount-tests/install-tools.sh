#!/bin/bash
# Installs what the tests and benchmarks run. Without root, it names the packages that are missing.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin

# PROGRAM:DEBIAN_PACKAGE
needs=(cc:build-essential fio:fio fusermount3:fuse3 getfattr:attr git:git ip:iproute2 losetup:mount make:make
    mkfs.btrfs:btrfs-progs mkfs.ext4:e2fsprogs mkfs.xfs:xfsprogs rsync:rsync script:bsdutils setfacl:acl
    shellcheck:shellcheck sqlite3:sqlite3 unshare:util-linux)
missing=()
for need in "${needs[@]}"; do
    command -v "${need%:*}" >/dev/null || missing+=("${need#*:}")
done

if ((${#missing[@]})); then
    if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
        echo "Some programs are missing. On Debian: sudo apt-get install ${missing[*]}" >&2
        exit 1
    fi
    apt-get update -q
    DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
fi

# Unoptimised, since they spend their time in system calls and this builds far sooner.
for crate in pjdfstest@0.2.2 fsx@0.3.2; do
    grep -qs "^\"${crate/@/ } " target/tools/.crates.toml ||
        cargo install --locked --debug --root target/tools --target-dir target/tools/build "$crate"
done
