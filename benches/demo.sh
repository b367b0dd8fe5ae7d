#!/bin/bash
# Makes a pool from scratch directories, fills it, adds a disk, removes one and checks the data. Needs no root.
# Usage: demo.sh PATH_TO_KEELFS
set -euo pipefail
PATH=$(dirname "$(realpath "$1")"):$PATH

if [[ ! -w /dev/fuse ]] || ! command -v fusermount3 >/dev/null; then
    echo "The demo needs fusermount3 (Debian's package fuse3) and the right to open /dev/fuse." >&2
    exit 1
fi

scratch=$(mktemp -d -p /var/tmp keelfs-demo.XXXXXX)
export KEELFS_STATE_DIR=$scratch/state
clean_up() {
    cd /
    keelfs unmount "$scratch/pool" &>/dev/null || fusermount3 -uzq "$scratch/pool" 2>/dev/null || true
    rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT
cd "$scratch"
mkdir state pool disk{1..4}

heading() { printf '\n== %s\n' "$*"; }
show() {
    echo "\$ $*"
    "$@"
}

heading "Pool three disks, with two copies of everything"
show keelfs create --size 512M --chunk-size 2M disk1 disk2 disk3
show keelfs mount disk1 pool

heading "Fill it with one big file and many small ones"
mkdir pool/small
head -c 300M /dev/urandom >pool/big
head -c 4M /dev/urandom | split -b 8K - pool/small/
(cd pool && cksum big small/*) >before
sync pool/big
show keelfs status pool

heading "Add a disk: chunks move until all four are level"
show keelfs disk add pool disk4 --size 512M --wait
show keelfs status pool

heading "Remove the first disk"
show keelfs disk remove pool disk1 --wait
show keelfs status pool

heading "Mount again, and compare every file"
show keelfs unmount pool
show keelfs mount disk4 pool
(cd pool && cksum big small/*) | cmp - before
echo "All $(wc -l <before) files are intact."
