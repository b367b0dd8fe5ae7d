#!/bin/bash
# Adds one disk and removes another while fio reads POOL/data. It suits `keelfs record`, on any pool.
# Each step leaves STEP.fio, STEP.status and STEP.nanoseconds in the current directory.
# Usage: add-and-remove.sh KEELFS POOL NEW_DISK OLD_DISK
set -euo pipefail
keelfs=$1 pool=$2 new=$3 old=$4

step() {
    local name=$1 start reader
    shift
    fio --directory="$pool" --output-format=json --output="$name.fio" "$(dirname "$0")/light-reader.fio" &
    reader=$!
    trap 'kill "$reader"' ERR
    start=$(date +%s%N)
    "$@"
    echo $(($(date +%s%N) - start)) >"$name.nanoseconds"
    "$keelfs" status "$pool" --json >"$name.status"
    # fio needs a moment before it has anything to report, and counts being stopped as a failure.
    sleep 1
    kill "$reader"
    wait "$reader" || true
}

set -o errtrace
step quiet sleep 4
if "$keelfs" get "$pool" rebalance.mode --json | grep -q '"value": *"off"'; then
    step add "$keelfs" disk add "$pool" "$new"
else
    step add "$keelfs" disk add "$pool" "$new" --wait
fi
step remove "$keelfs" disk remove "$pool" "$old" --wait
